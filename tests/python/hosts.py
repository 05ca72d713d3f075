"""A cluster on three hosts, which are network namespaces behind slow links. The network fails during a load.

usage: hosts.py DDLAKE SCRATCH UNSHARE
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from live import eventually
from readers import assert_reads

HOSTS = range(3)
ROWS = 200_000
DELAY_MS, JITTER_MS = 10, 3
SECRET = {"DDLAKE_CLUSTER_SECRET": "a secret for this test alone"}


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def daemon(command: str) -> Iterator[None]:
    """These programs end when their standard input does."""
    with subprocess.Popen(command.split(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def make_network(daemons: ExitStack) -> None:
    """Each host reaches the switch through `wirefilter`, which delays frames even on a kernel without netem."""
    run("mount -t tmpfs tmpfs /run")
    run("ip link add name switch up type bridge")
    for host in HOSTS:
        run(f"ip netns add host{host}")
        run(f"ip link add name near{host} up type bridge")
        run(f"ip link add name link{host} up master near{host} type veth peer name eth0 netns host{host}")
        run(f"ip -n host{host} address add 10.9.0.{host + 1}/24 dev eth0")
        run(f"ip -n host{host} link set eth0 up")
        for tap, bridge in ((f"tap{host}", f"near{host}"), (f"port{host}", "switch")):
            run(f"ip tuntap add {tap} mode tap")
            run(f"ip link set {tap} up master {bridge}")
        socket = Path(f"/run/wire{host}")
        daemons.enter_context(daemon(f"vde_switch --hub --tap tap{host} --sock {socket}"))
        eventually("the hub listens", (socket / "ctl").exists)
        daemons.enter_context(daemon(f"wirefilter -v {socket}:tap://port{host} -d {DELAY_MS}+{JITTER_MS}"))


def check_delay() -> None:
    """A round trip crosses two links in both directions."""
    ping = "ip netns exec host0 ping -q -c 3 -w 20 10.9.0.2".split()
    summary = subprocess.run(ping, check=True, capture_output=True, text=True).stdout
    if float(summary.rsplit("= ", 1)[1].split("/")[0]) < 4 * (DELAY_MS - JITTER_MS):
        sys.exit(f"the links have no delay: {summary}")


def main(ddlake: str, scratch: str, unshare: str) -> None:
    if unshare:
        inside = [unshare, "--map-root-user", "--net", "--mount", sys.executable, "-m", "hosts", ddlake, scratch, ""]
        sys.exit(subprocess.run(inside).returncode)
    with ExitStack() as daemons:
        make_network(daemons)
        check_delay()
        load_through_partitions(ddlake, scratch)


def load_through_partitions(ddlake: str, scratch: str) -> None:
    rows, table, hosts = Path(scratch, "rows.csv"), Path(scratch, "table"), Path(scratch, "hosts")
    rows.write_text("t,k,v\n" + "".join(f"{row // 1000},{row % 2500},{row}\n" for row in range(ROWS)))
    hosts.write_text("".join(f"10.9.0.{host + 1}:2101\n" for host in HOSTS))
    load = f"{ddlake} load {rows} --table {table} --epoch-column t --set merge_keys=k --set memory_limit=1MiB"
    load += f" --processes {len(HOSTS)} --hostfile {hosts} --peer-timeout 5s"

    def start(secret: dict[str, str]) -> list[subprocess.Popen[str]]:
        commands = [f"ip netns exec host{host} {load} --process {host}".split() for host in HOSTS]
        return [
            subprocess.Popen(words, env=os.environ | secret, stderr=subprocess.PIPE, text=True) for words in commands
        ]

    def expect(processes: list[subprocess.Popen[str]], code: int, words: str) -> None:
        try:
            for process in processes:
                said = process.communicate(timeout=240)[1]
                if process.returncode != code or words not in said:
                    sys.exit(f"expected {code} and {words!r}, and got {process.returncode}: {said}")
        finally:
            for process in processes:
                process.kill()

    def versions() -> int:
        return len(list(table.glob("_delta_log/*.json")))

    expect(start({"DDLAKE_CLUSTER_SECRET": ""}), 2, "needs a secret")
    # Frames vanish in silence once a port has left the switch.
    for host in (0, 2):
        commit, processes = table / "_delta_log" / f"{versions() + 4:020}.json", start(SECRET)
        eventually("the load commits", commit.exists)
        run(f"ip link set port{host} nomaster")
        expect(processes, 1, "nothing more is committed")
        run(f"ip link set port{host} master switch")
    expect(start(SECRET), 0, "")
    assert_reads(str(table), f"SELECT range % 2500 AS k, range AS v FROM range({ROWS - 2500}, {ROWS})")


if __name__ == "__main__":
    main(*sys.argv[1:])
