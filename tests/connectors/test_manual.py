"""The manual's pages that need a server, run from top to bottom."""

import os
import re
from pathlib import Path

import manual
import pytest
from broker import Broker
from database import PASSWORD, Postgres

TOOLS = {"kafka-topics.sh": "TopicCommand", "kafka-console-producer.sh": "ConsoleProducer"}


@pytest.mark.parametrize("page", sorted(manual.NEED_SERVERS))
def test_the_page_prints_what_it_shows(
    page: str, postgres: Postgres, broker: Broker, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for script, name in TOOLS.items():
        java = f"java -cp '{os.environ['DDLAKE_KAFKA']}/*' org.apache.kafka.tools.{name}"
        (tmp_path / script).write_text(f'#!/bin/sh\nexec {java} "$@"\n')
        (tmp_path / script).chmod(0o755)
    programs = [tmp_path, Path(os.environ["DDLAKE"]).parent, postgres.programs, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, programs)))
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    monkeypatch.setattr(manual, "with_free_ports", str)
    text = (manual.ROOT / page).read_text().replace("localhost:9092", broker.address)
    text = text.replace("//postgres@", "//test@").replace("localhost:5432", f"127.0.0.1:{postgres.port}")
    folder = tmp_path / "page"
    folder.mkdir()
    for language, block in manual.BLOCK.findall(text):
        (manual.succeed if language == "sh" else manual.check_console)(block, folder)
        for name, value in re.findall(r"(\w+)=(\S+)", "".join(re.findall("^export .*", block, re.MULTILINE))):
            monkeypatch.setenv(name, value)
