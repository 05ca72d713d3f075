"""Opens `ddlake monitor` in Chromium, on every kind of run, on names that are HTML, and on 10,000 versions.

usage: page.py DDLAKE SCRATCH CHROMIUM [SCREENSHOT]
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from live import Process, arriving
from playwright.sync_api import FloatRect, Page, expect, sync_playwright

HTML = '<img src=x onerror="document.title=1"><b>&amp;'
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

expect.set_options(timeout=120_000)


@contextmanager
def browsing(chromium: str, address: str) -> Iterator[Page]:
    """Fails if the page asks any other server, or has an error."""
    asked: list[str] = []
    errors: list[str] = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda line: errors.extend([line.text] * ("Content Security" in line.text)))
        page.goto(f"http://{address}/")
        yield page
        browser.close()
    assert not errors, errors
    assert all(url.startswith(f"http://{address}/") for url in asked), asked


def check_refreshes(page: Page) -> None:
    """The page stays live, and keeps what its reader is doing."""
    row = page.locator("#runs tbody:has(.running)")
    commits, state = (
        row.locator("[data-label=Commits]"),
        "[getSelection().toString(), document.activeElement.href, scrollY]",
    )
    page.locator("#runs summary").click()
    row.get_by_role("link").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#runs .error')); scrollTo(0, 150)")
    before = page.evaluate(state)
    assert "No sign of life" in before[0] and "run=" in before[1] and before[2] == 150, before
    for _ in range(2):
        expect(commits).not_to_have_text(commits.inner_text())
    assert page.evaluate(state) == before
    expect(page.locator("#runs dl")).to_contain_text(
        "The first epoch that is not in the table yet.", use_inner_text=True
    )
    page.locator("#runs summary").click()
    page.evaluate("getSelection().empty()")


def check_narrow(page: Page) -> None:
    """Nothing is cut off at a phone's width."""
    page.set_viewport_size({"width": 390, "height": 800})
    beyond = "all => all.filter(own => own.getBoundingClientRect().right > innerWidth).map(own => own.outerHTML)"
    assert page.locator("main *").evaluate_all(beyond) == []
    expect(page.locator("#runs .error").first).to_be_visible()
    page.set_viewport_size({"width": 1280, "height": 1000})


def main(ddlake: str, chromium: str, screenshot: str | None) -> None:
    def load(file: str, content: str, table: str, *flags: str) -> int:
        Path(file).write_text(content)
        return subprocess.run([ddlake, "load", file, "--table", table, *flags]).returncode

    keyed = ["--set=merge_keys=id", "--set=heartbeat=2s"]
    assert load("first.csv", "id,cents\n" + "".join(f"{id},1\n" for id in range(50_000)), "lake/orders", *keyed) == 0
    assert load("refunds.csv", "id,cents\n7,12\n8,twelve\n", "lake/orders", *keyed) == 3
    odd = [f"--set=table_name={HTML}", f"--set=app_id={HTML}"]
    assert load("good.csv", "id\n1\n", "lake/odd", *odd) == 0
    assert load("bad.csv", "id\n<script>alert(1)</script>\n", "lake/odd", *odd) == 3
    epochs = "id,t\n" + "".join(f"{epoch},{epoch}\n" for epoch in range(10_000))
    assert load("long.csv", epochs, "lake/long", "--epoch-column=t", "--set=checkpoint_interval=2000") == 0

    follow = [ddlake, "load", "in", "--table", "lake/orders", "--follow", "--settle=10ms", *keyed]
    monitoring = Process(ddlake, "monitor", "lake/orders", "lake/odd", "lake/long", "--listen=127.0.0.1:0")
    with monitoring as monitor, browsing(chromium, monitor.address()) as page, arriving(Path("in")):
        badges = page.locator("#runs .badge")
        # The page is not loaded again while these come and go.
        with Process(*follow):
            expect(badges).to_have_text(["running", "failed", "finished"])
            expect(page.locator("#runs tr:has(.running) [data-label=Commits]")).not_to_have_text("0")
        expect(badges).to_have_text(["lost", "failed", "finished"])
        with Process(*follow):
            expect(badges).to_have_text(["running", "lost", "failed", "finished"])
            expect(page.locator("#matrix b")).to_have_text(["running", "lost", "failed", "finished"])
            expect(page.locator("#runs tbody:has(.failed)")).to_contain_text("twelve")
            expect(page.locator("#matrix tr").last).to_contain_text("50,000 rows")
            expect(page.locator("#charts svg")).to_have_count(4)
            expect(page.locator("#inputs tbody")).to_contain_text("file")
            check_refreshes(page)
            check_narrow(page)
            if screenshot:
                time.sleep(40)
                top, bottom = page.evaluate("['title', 'advice'].map(id => document.getElementById(id).offsetTop)")
                clip: FloatRect = {"x": 0, "y": top, "width": 1280, "height": bottom - top}
                page.screenshot(path=screenshot, full_page=True, clip=clip)

        page.get_by_role("link", name=HTML).click()
        expect(page.locator("h2")).to_contain_text(HTML)
        expect(page.locator("#runs tbody:has(.failed)")).to_contain_text("<script>alert(1)</script>")
        assert page.title().startswith(HTML) and page.locator("main img, main script").count() == 0

        page.get_by_role("link", name="lake/long").click()
        assert page.url.endswith("?table=lake%2Flong")
        page.locator("#runs a").click()
        expect(page.locator("#slowest tbody")).to_have_count(10)
        expect(page.locator("#time")).to_contain_text("in the stage")
        expect(page.locator("#advice")).to_contain_text("as of")
        slowest = page.locator("#slowest td").first.inner_text()
        page.get_by_role("link", name="All runs").click()
        page.locator("figcaption:has-text('latency') a").click()
        expect(page.locator("#versions td").first).to_have_text(slowest)
        page.get_by_role("link", name="1 day").click()
        expect(page.locator("figcaption").first).to_contain_text("averaged over 10 min")
        for typed in ("abc", "1,000"):
            page.get_by_label("Find epoch").fill(typed)
            page.keyboard.press("Enter")
            expect(page.locator("#versions .problem")).to_contain_text(f"“{typed}” is not an epoch")
        page.locator("#versions").get_by_role("link", name="latest").click()
        expect(page.locator("#versions tbody tr")).to_have_count(20)
        assert int(page.locator("#versions td").first.inner_text()) > 10_000 and len(page.content()) < 100_000
        page.get_by_label("Find epoch").fill("4321")
        page.keyboard.press("Enter")
        expect(page.locator("#versions tbody tr")).to_have_count(1)
        version, _, operation, _, held, added, _, latency, *_ = page.locator("#versions td").all_inner_texts()
        assert (operation, held, added) == ("APPEND", "4321", "1") and latency.endswith("s"), latency
        changes = [ddlake, "changes", "lake/long", "--from", version, "--to", version, "--format=csv"]
        assert subprocess.check_output(changes, text=True).split()[1:] == [f"{version},1,4321"]

        monitor.child.kill()
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(page.locator("#offline")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 100


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    main(sys.argv[1], sys.argv[3], sys.argv[4] if len(sys.argv) > 4 else None)
