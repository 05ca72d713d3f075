"""Followers go on after their store and their input have been away, alone and as two processes.

usage: outages.py DDLAKE SCRATCH
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from live import Process, eventually, get
from stores import HOST, Relay, free_ports, serve, status


class Gate:
    """A proxy that can be shut. It then drops every request, or only the reply to each commit."""

    def __init__(self, port: int) -> None:
        self.drops = ""
        gate = self

        class Gated(Relay):
            def forward(self, body: bytes) -> None:
                reply = None if gate.drops == "all" else self.fetch(port, body)
                if gate.drops == "after a commit" and self.command == "PUT" and "_delta_log" in unquote(self.path):
                    gate.drops, reply = "all", None
                if reply:
                    self.reply(*reply)
                else:
                    self.close_connection = True

        self.port = serve(Gated)


def settings(port: int, prefix: str = "") -> list[str]:
    key = {"gcs_base_url": f"http://{HOST}:{port}", "disable_oauth": True}
    key |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    options = [f"google_service_account_key={json.dumps(key)}", "allow_http=true", "max_retries=0"]
    return [f"--set={prefix}storage.{option}" for option in options]


def ride_out(ddlake: str, port: int, processes: int) -> None:
    store, source, table = Gate(port), Gate(port), f"gs://lake/table{processes}"
    sent: list[int] = []

    def send() -> None:
        sent.append(len(sent))
        assert status(port, "PUT", f"/lake/in{processes}/{sent[-1]}.csv", {}, b"id\n%d\n" % sent[-1]) == 200

    def has_all() -> bool:
        assert all(own.child.poll() is None for own in followers), "a follower has ended"
        read = subprocess.run([ddlake, "read", table, "--format=csv", *settings(port)], capture_output=True, text=True)
        rows = sorted(map(int, read.stdout.split()[1:]))
        assert len(rows) == len(set(rows)), rows
        return rows == sent

    def has_restarted(before: int) -> bool:
        return restarts(followers[0]) > before

    def health() -> int:
        return status(int(followers[0].address().rpartition(":")[2]), "GET", "/health", {})

    Path("hosts").write_text("".join(f"{HOST}:{own}\n" for own in free_ports(processes)))
    load = [ddlake, "load", f"gs://lake/in{processes}", "--table", table, "--follow", f"--metrics-addr={HOST}:0"]
    load += [*settings(store.port), *settings(source.port, "source."), f"--processes={processes}", "--hostfile=hosts"]
    send()
    with ExitStack() as running:
        followers = [running.enter_context(Process(*load, f"--process={nth}")) for nth in range(processes)]
        eventually("the first file is loaded", has_all)
        for gate, drops in [(store, "all"), (source, "all"), (store, "after a commit")]:
            before = restarts(followers[0])
            gate.drops = drops
            send()
            eventually(f"it starts again ({drops})", partial(has_restarted, before))
            assert health() == 200
            send()
            gate.drops = ""
            eventually(f"it has caught up ({drops})", has_all)
        followers[0].child.send_signal(signal.SIGINT)
        assert [own.child.wait(120) for own in followers] == [0] * processes


def restarts(follower: Process) -> int:
    text = get(f"http://{follower.address()}/metrics").decode()
    return max(int(line.split()[-1]) for line in text.splitlines() if line.startswith("ddlake_restarts_total"))


def main(ddlake: str) -> None:
    (port,) = free_ports(1)
    with Process(sys.executable, "-m", "gcs_mock", port):
        eventually("the store is up", lambda: status(port, "GET", "/lake/absent", {}) == 404)
        for processes in (1, 2):
            ride_out(ddlake, port, processes)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    main(sys.argv[1])
