"""Prometheus scrapes a live load, answers the dashboard's and the rules' queries, and sees the store stall.

usage: scrape.py DDLAKE SCRATCH FOLDER, where the folder holds prometheus and promtool
"""

import json
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from live import Process, arriving, eventually, get
from stores import HOST, free_ports, status

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "examples/monitoring"
DASHBOARD = json.loads((CONFIGS / "dashboard.json").read_text())
NAME = 'odd "name"} 1\nforged_total \\x'


def check_names(tools: Path, text: bytes) -> None:
    """The series are named as Prometheus has it, and are all that the docs and the configurations speak of."""
    subprocess.run([tools / "promtool", "check", "metrics"], input=text, check=True)
    served = set(re.findall(r"^# TYPE (\w+)", text.decode(), re.MULTILINE))
    for file in CONFIGS.iterdir():
        used = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"ddlake_\w+", file.read_text())}
        assert used <= served, (file, used - served)
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    assert not [name for name in served if f"`{name.removeprefix('ddlake_')}`" not in manual]


def main(ddlake: str, scratch: Path, tools: Path) -> None:
    subprocess.run([tools / "promtool", "test", "rules", ROOT / "tests/alerts.yml"], check=True)
    store_port, port = free_ports(2)

    def ask(route: str, **query: str) -> Any:
        return json.loads(get(f"http://{HOST}:{port}/api/v1/{route}?{urlencode(query)}"))["data"]

    def has_data(query: str) -> bool:
        query = query.replace("$table", DASHBOARD["templating"]["list"][1]["allValue"]).replace(
            "$__rate_interval", "10s"
        )
        return any(series["value"][1] != "NaN" for series in ask("query", query=query)["result"])

    def firing() -> list[tuple[str, str]]:
        alerts = [alert["labels"] for alert in ask("alerts")["alerts"] if alert["state"] == "firing"]
        return [(labels["alertname"], labels["table"]) for labels in alerts]

    # promtool's tests hold the real thresholds. Here the alert's patience is seconds.
    rules = (CONFIGS / "alerts.yml").read_text().replace("seconds > 300\n        for: 1m", "seconds > 5")
    (scratch / "rules.yml").write_text(rules)
    key = {"gcs_base_url": f"http://{HOST}:{store_port}", "disable_oauth": True}
    key |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    settings = [f"storage.google_service_account_key={json.dumps(key)}", "storage.allow_http=true"]
    load = [ddlake, "load", scratch / "in", "--table", "gs://lake/t", "--follow", "--settle=10ms", "--workers=2"]
    load += [f"--set={setting}" for setting in [*settings, "merge_keys=id", f"table_name={NAME}"]]
    with Process(sys.executable, "-m", "gcs_mock", store_port) as store, arriving(scratch / "in"):
        eventually("the store is up", lambda: status(store_port, "GET", "/lake/absent", {}) == 404)
        with Process(*load, f"--metrics-addr={HOST}:0") as run:
            config = {
                "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
                "rule_files": ["rules.yml"],
                "scrape_configs": [{"job_name": "ddlake", "static_configs": [{"targets": [run.address()]}]}],
            }
            (scratch / "config.yml").write_text(json.dumps(config))
            flags = [f"--config.file={scratch}/config.yml", f"--storage.tsdb.path={scratch}/tsdb"]
            with Process(tools / "prometheus", *flags, f"--web.listen-address={HOST}:{port}"):
                eventually("Prometheus is up", lambda: status(port, "GET", "/-/ready", {}) == 200)
                eventually("it has scraped", lambda: has_data("rate(ddlake_commits_total[10s]) > 0"))
                check_names(tools, get(f"http://{run.address()}/metrics"))
                assert ask("label/table/values") == [NAME]

                queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
                assert len(queries) > 30
                for query in queries:
                    eventually(f"there is data for {query}", partial(has_data, query))
                loaded = ask("rules")["groups"][0]["rules"]
                assert len(loaded) == rules.count("- alert:")
                for rule in loaded:
                    assert ask("query", query=rule["query"])["resultType"] == "vector", rule

                eventually("no alert fires", lambda: not firing())
                store.child.send_signal(signal.SIGSTOP)
                eventually("the alert fires", lambda: firing() == [("DdlakeFrontierStalled", NAME)])
                store.child.send_signal(signal.SIGCONT)
                eventually("the alert clears", lambda: not firing())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
