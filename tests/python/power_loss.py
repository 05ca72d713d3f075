"""Cuts the power, in effect, at each commit of a load, on a disk that keeps only what was synced.

usage: power_loss.py DDLAKE SCRATCH STRACE

The load's system calls are traced, and replayed into a model of a file system. A file's bytes are durable once it has
been synced, and its name once its folder has. Each image of the disk must be a sound table, from which the same load
ends with the right rows.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from readers import assert_reads

EPOCHS = 6
CALLS = "openat,mkdir,mkdirat,linkat,rename,renameat,renameat2,write,fsync,fdatasync"


@dataclass
class Disk:
    # For each name, the name under which its bytes were written, and the line of the trace at which it was made.
    names: dict[Path, tuple[Path, int]] = field(default_factory=dict)
    durable_names: set[Path] = field(default_factory=set)
    durable_bytes: set[Path] = field(default_factory=set)

    def sync(self, path: Path, began: int) -> None:
        self.durable_bytes.add(path)
        self.durable_names |= {name for name, (_, made) in self.names.items() if name.parent == path and made < began}

    def copy(self, table: Path, to: Path, also: Path | None) -> None:
        """Writes the image. The system may have stored any name by itself, and is taken to have stored `also`."""
        for name in sorted(self.durable_names | ({also} if also else set())):
            copy = to / name.relative_to(table)
            if name.exists() and copy.parent.is_dir() and name.is_dir():
                copy.mkdir()
            elif name.exists() and copy.parent.is_dir():
                copy.write_bytes(name.read_bytes() if self.names[name][0] in self.durable_bytes else b"")


def calls(trace: Path) -> Iterator[tuple[int, int, str]]:
    """The calls that succeeded, as they ended, each with the lines at which it began and ended."""
    unfinished: dict[str, tuple[int, str]] = {}
    for line, text in enumerate(trace.read_text().splitlines()):
        thread, call = text.split(maxsplit=1)
        began = line
        if call.endswith("<unfinished ...>"):
            unfinished[thread] = (line, call)
            continue
        if call.startswith("<..."):
            began, start = unfinished.pop(thread)
            call = start + call
        if re.search(r"= \d+(<.*>)?$", call):
            yield began, line, call


def moments(trace: Path, table: Path, syncs: str) -> Iterator[tuple[Disk, int, Path | None]]:
    """The disk whenever a commit gets its name or is reported, with the version that must be there, and that name."""
    disk = Disk()
    for began, ended, call in calls(trace):
        paths = [Path(path) for path in re.findall(r'"(/[^"]*)"', call) if Path(path).is_relative_to(table)]
        opened = Path(found[1]) if (found := re.match(r"\w+\(\d+<(/[^>]*)>", call)) else None
        if reported := re.match(r'write\(2<.*(?:committed|claimed).*version\\":(\d+)', call):
            yield disk, int(reported[1]), None
        elif call.startswith("write") and opened:
            disk.durable_bytes.discard(opened)
        elif call.startswith("fsync") and opened and re.search(syncs, str(opened)):
            disk.sync(opened, began)
        elif paths and (call.startswith("mkdir") or "O_CREAT" in call):
            disk.names[paths[0]] = (paths[0], ended)
        elif paths and call.startswith(("link", "rename")):
            disk.names[paths[1]] = (paths[0], ended)
            if re.fullmatch(r"\d{20}\.json", paths[1].name):
                yield disk, int(paths[1].stem), paths[1]


def main(ddlake: str, scratch: str, strace: str) -> None:
    folder = Path(scratch).resolve()
    changes, table, trace = folder / "changes.csv", folder / "table", folder / "trace"
    lines = (f"{n // 400},{n * 7 % 900},{n % 3},{n},{1 if n % 5 else -1}\n" for n in range(400 * EPOCHS))
    changes.write_text("t,k,p,s,d\n" + "".join(lines))
    expected = f"SELECT k, p, s FROM (SELECT DISTINCT ON (k) * FROM '{changes}' ORDER BY k, s DESC) WHERE d > 0"
    options = "merge_keys=k sequence_column=s partition_columns=p change_data_feed=true checkpoint_interval=4"
    load = [ddlake, "load", str(changes), "--epoch-column", "t", "--diff-column", "d", "--workers", "2"]
    load += [f"--set={option}" for option in [*options.split(), "memory_limit=64KiB"]]
    traced = [strace, "-f", "-y", "-qq", "-s", "400", "-e", f"trace={CALLS}", "-e", "signal=none", "-o", str(trace)]
    subprocess.run([*traced, *load, "--table", table, "--log-format", "json"], check=True, capture_output=True)

    def is_sound(disk: Disk, version: int, also: Path | None, image: Path) -> bool:
        disk.copy(table, image, also)
        has_version = (image / "_delta_log" / f"{version:020}.json").exists()
        return has_version and subprocess.run([ddlake, "verify", image], capture_output=True).returncode == 0

    count = 0
    for count, moment in enumerate(moments(trace, table, ""), 1):
        image = folder / f"image-{count}"
        if not is_sound(*moment, image):
            sys.exit(f"{image} lacks version {moment[1]}, or is damaged")
        subprocess.run([*load, "--table", image], check=True, capture_output=True)
        assert_reads(str(image), expected)
    if count < 2 * EPOCHS:
        sys.exit(f"the trace shows only {count} moments")
    # The check can fail: a disk that ignores some of the syncs loses something.
    for nth, syncs in enumerate([r"(?<!\.parquet)$", r"(?<!_delta_log)$"]):
        images = enumerate(moments(trace, table, syncs))
        if all(is_sound(*moment, folder / f"lossy-{nth}-{count}") for count, moment in images):
            sys.exit(f"nothing was lost with only the syncs of {syncs}")


if __name__ == "__main__":
    main(*sys.argv[1:])
