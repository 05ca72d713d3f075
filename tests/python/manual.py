"""Checks the manual: its links resolve, its Rust is real, and its commands run and print what it shows.

usage: manual.py DDLAKE SCRATCH

Each page runs from top to bottom in a folder of its own. The language of a block says what is done with it:

- `sh`: its commands must succeed.
- `console`: each `$` line must print the text below it, where `...` matches any text. It fails if that shows an error.
- `python`: it must succeed, unless it needs Spark.
- `rust`: it must be an excerpt of an example or of a doc comment, which the Rust tests run.
"""

import contextlib
import gzip
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A here-document, or a line with its continuations.
COMMAND = re.compile(r"^[^\n]*<<'END'\n.*?\nEND$|^(?:[^\n]*\\\n)*[^\n]+", re.MULTILINE | re.DOTALL)
# Builds, test suites and benchmarks are too slow to run from a test, and the Collector needs Azure.
NOT_RUN = re.compile(r"(\w+=\S+ )*(?P<program>cargo|otelcol-contrib|(tests|benches|\.ci|target)/\S+)( |$)")
# These need a cloud or a fixed port, so only their flags are parsed.
ONLY_PARSED = re.compile(r"(s3|az|gs)://|^ddlake monitor")

# The tables that a page takes to exist already.
ORDERS = "ddlake load orders.csv --table lake/orders --epoch-column t"
BEFORE = {
    "docs/how-to/change-a-schema.md": ORDERS,
    "docs/how-to/copy-a-table.md": ORDERS,
    "docs/how-to/maintain.md": ORDERS,
    "docs/how-to/tune.md": ORDERS,
    "docs/reference/command-line.md": "ddlake load flights.csv --table lake/flights --epoch-column t",
    "docs/reference/sql.md": "ddlake load customers.csv --table lake/customers",
}
# tests/connectors runs these.
NEED_SERVERS = {"docs/how-to/replicate-postgresql.md", "docs/how-to/load-a-topic.md"}
# A newcomer follows these in an empty folder, so they get no input files.
SELF_CONTAINED = {"README.md", "docs/tutorial.md"}


def blocks(text: str, language: str) -> list[str]:
    return [body for found, body in BLOCK.findall(text) if found == language]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_links() -> None:
    broken, linked = [], set()
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for link in re.findall(r"\]\((?!https?://)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path if path else page).resolve()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
            if page == ROOT / "docs/README.md":
                linked.add(target)
    assert not broken, "these links lead nowhere:\n" + "\n".join(broken)
    unlisted = [page for page in PAGES if page.name != "README.md" and page.resolve() not in linked]
    assert not unlisted, f"docs/README.md does not list {unlisted}"


def is_excerpt(code: str, source: str) -> bool:
    wanted, lines = code.splitlines(), source.splitlines()
    starts = (at for at, line in enumerate(lines) if line.strip() == wanted[0].strip())
    return any(textwrap.dedent("\n".join(lines[at : at + len(wanted)])).splitlines() == wanted for at in starts)


def check_rust() -> None:
    sources = [path.read_text() for path in ROOT.glob("examples/*.rs")]
    for path in ROOT.glob("operators/**/*.rs"):
        sources.append("\n".join(re.findall(r"^ *//[/!] ?(.*)", path.read_text(), re.MULTILINE)))
    for page in PAGES:
        for code in blocks(page.read_text(), "rust"):
            assert not re.search(r"^\s*#( |$)", code, re.MULTILINE), f"{page}: GitHub shows the hidden lines of\n{code}"
            assert any(is_excerpt(code, source) for source in sources), f"{page}: this is no excerpt:\n{code}"


def write_inputs(folder: Path, page: str) -> None:
    files = {
        "revenue.sql": "".join(blocks(page, "sql")),
        "customers.csv": "id,city,region\n1,Oslo,north\n",
        "prices.csv": "price\n1.50\n",
        "events/1.csv": "id,day\n1,2026-03-03\n",
        "march-3-corrected.csv": "id,day\n2,2026-03-03\n",
        "orders/1.csv": "customer_id,day,amount\n1,2026-03-03,5\n",
        "orders.csv": "customer,day,t\n" + "".join(f"{t},{t},{t}\n" for t in range(50)),
        "flights.csv": "origin,month,carrier,dest,t\n" + "".join(f"JFK,7,B6,BOS,{t}\n" for t in range(50)),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "changes.csv.gz").write_bytes(gzip.compress(b"id,updated_at\n1,2026-03-03 10:00:00\n"))
    pq.write_table(pa.table({"id": [1], "t": [0], "diff": [1]}), folder / "view.parquet")
    pq.write_table(pa.table({"id": [1], "year": [2026]}), folder / "orders-v2.parquet")


def with_free_ports(command: str) -> str:
    with contextlib.ExitStack() as held:

        def free(_: re.Match[str]) -> str:
            return f"127.0.0.1:{held.enter_context(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"

        return re.sub(r"127\.0\.0\.1:\d+", free, command)


def runnable(command: str) -> str:
    """The command as the test runs it. For one that is not run, this checks that the files it names exist."""
    command = re.sub(r" +# .*", "", command)
    if not_run := NOT_RUN.match(command):
        paths = [f"examples/{name}.rs" for name in re.findall(r"(?:--example |/examples/)(\w+)", command)]
        paths += re.findall(r"--config (\S+)", command)
        paths += re.findall(r"^(?:tests|benches|\.ci)/.*", not_run["program"])
        assert all((ROOT / path).exists() for path in paths), f"{command} names a file that does not exist"
        return ""
    if ONLY_PARSED.search(command):
        return f"{command} --help"
    # A command in the foreground has to end. The page itself stops one that it puts in the background.
    return with_free_ports(command if command.endswith("&") else command.replace(" --follow", ""))


def run(script: str, folder: Path) -> tuple[int, str]:
    """The exit code, and both outputs as a terminal would show them."""
    script += "\nfor job in $(jobs -p); do wait $job; done"
    output = folder.with_suffix(".out")
    with output.open("w") as file:
        arguments = ["bash", "-eo", "pipefail", "-c", script]
        shell = subprocess.Popen(arguments, cwd=folder, stdout=file, stderr=file, start_new_session=True)
    try:
        return shell.wait(timeout=300), output.read_text().replace(f"{folder}/", "")
    finally:
        # A script that failed may have left a command in the background.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def succeed(script: str, folder: Path) -> None:
    code, output = run(script, folder)
    assert code == 0, f"in {folder}, this exited with {code}:\n{script}\n{output}"


def comparable(command: str, output: str) -> str:
    """Leaves out what differs from run to run or is only layout: times, the order of rows, and line breaks."""
    output = re.sub(r"\(\d+\.\d s\)|\d{4}-\d\d-\d\dT[\d:.]+Z", "TIME", output)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    return " ".join(sorted(lines) if re.match("ddlake (read|changes) ", command) else lines)


def check_console(block: str, folder: Path) -> None:
    before, *steps = re.split(r"^\$ ", block, flags=re.MULTILINE)
    assert not before, f"a console block must begin with a command:\n{block}"
    for step in steps:
        command = COMMAND.findall(step)[0]
        shown = step.removeprefix(command).strip("\n")
        code, output = run(runnable(command), folder)
        pattern = ".*".join(re.escape(part.strip()) for part in comparable(command, shown).split("..."))
        is_same = re.fullmatch(pattern, comparable(command, output)) is not None
        fails = re.search("^error: ", shown, re.MULTILINE) is not None
        assert is_same and fails == (code != 0), (
            f"in {folder}, `{command}` exited with {code} and printed\n{output}\nbut the manual shows\n{shown}"
        )


def run_page(page: Path, scratch: Path) -> int:
    """Returns the number of blocks that it ran."""
    name, text = str(page.relative_to(ROOT)), page.read_text()
    folder = scratch / name.removesuffix(".md").replace("/", "-")
    folder.mkdir(parents=True)
    if name not in SELF_CONTAINED:
        write_inputs(folder, text)
    succeed(BEFORE.get(name, ""), folder)
    count = 0
    for language, block in BLOCK.findall(text):
        if language == "sh":
            succeed("\n".join(map(runnable, COMMAND.findall(block))), folder)
        elif language == "console":
            check_console(block, folder)
        elif language == "python" and not block.startswith("spark."):
            subprocess.run([sys.executable, "-c", block], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        else:
            assert language in {"python", "rust", "sql", "json", "text", "toml"}, f"{name} has a {language!r} block"
            continue
        count += 1
    return count


def main(ddlake: str, scratch: str) -> None:
    os.environ["PATH"] = f"{Path(ddlake).absolute().parent}:{os.environ['PATH']}"
    check_links()
    check_rust()
    count = sum(
        run_page(page, Path(scratch).resolve()) for page in PAGES if str(page.relative_to(ROOT)) not in NEED_SERVERS
    )
    assert count >= 50, f"only {count} blocks ran"


if __name__ == "__main__":
    main(*sys.argv[1:3])
