"""What the scenarios with live processes share."""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener


def eventually(what: str, happened: Callable[[], object]) -> None:
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 120
    while not happened():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)


def get(url: str) -> bytes:
    return bytes(build_opener(ProxyHandler({})).open(url, timeout=30).read())


class Process:
    """It is killed when its `with` ends."""

    def __init__(self, *command: object) -> None:
        self.log = tempfile.NamedTemporaryFile("a")
        self.child = subprocess.Popen([str(word) for word in command], stderr=self.log)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.child.kill()
        self.child.wait()
        if failure:
            print(Path(self.log.name).read_text()[-2000:])

    def address(self) -> str:
        """The HOST:PORT of the first URL that it prints."""

        def found() -> list[str]:
            return re.findall(r"http://([^/]+)/", Path(self.log.name).read_text())

        eventually("it listens", found)
        return found()[0]


@contextmanager
def arriving(folder: Path) -> Iterator[None]:
    """Puts a file of updates into the folder ten times a second."""
    folder.mkdir(exist_ok=True)
    stop = threading.Event()

    def write() -> None:
        while not stop.wait(0.1):
            now = time.time_ns() // 1_000_000
            ids = ((now + 7919 * nth) % 50_000 for nth in range(200 + abs(now // 20 % 800 - 400)))
            (folder / ".next").write_text("id,cents\n" + "".join(f"{id},{now % 9973}\n" for id in ids))
            os.rename(folder / ".next", folder / f"{now}.csv")

    thread = threading.Thread(target=write)
    thread.start()
    try:
        eventually("a file is there", lambda: any(folder.glob("*.csv")))
        yield
    finally:
        stop.set()
        thread.join()
