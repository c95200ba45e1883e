"""The page, in headless Chromium, against a real server. `SCREENSHOTS` names a folder for pictures of it."""

import os
import shutil
import sqlite3
import threading
from urllib.parse import urlencode

import pytest
from conftest import PYTHON, until
from holdover import Holdover
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture
def page():
    """It fails the test on a script's error, a dialog, a refused resource or a request to another host."""
    expect.set_options(timeout=60_000)
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "the page's tests need Chromium; install the package `chromium`"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page, faults = browser.new_page(viewport={"width": 1280, "height": 760}), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda it: "Content Security" in it.text and faults.append(it.text))
        page.on("request", lambda it: "//127.0.0.1:" in it.url or faults.append(it.url))
        yield page
        browser.close()
    assert not faults


def picture(page, name):
    for scheme in ["light", "dark"] if "SCREENSHOTS" in os.environ else []:
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}-{scheme}.png")


def tab(page, name):
    page.locator(".tabs").get_by_text(name).click()


def test_names_paths_commands_and_output_stay_text(serve, page):
    url = serve(SANDBOX__AUDIT="true", TENANTS__ACME__TOKEN="acme")
    with Holdover(url, "acme") as holdover, Holdover(url, "test") as operator:
        operator.exec("not acme's", "true")
        holdover.exec(MARKUP, f"echo '{MARKUP}' > '{MARKUP}'", label=MARKUP)
        page.goto(f"{url}/ui")
        picture(page, "sign-in")
        for token, shown in [("wrong", ".problem"), ("acme", ".row")]:
            page.locator("#token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(shown)).to_have_count(1)
        page.locator(".row").get_by_text(MARKUP).click()
        for name, selectors, then in [
            ("overview", ["h1", ".turn", "td code"], None),
            ("history", [".entry", ".changes code", ".patch .added"], None),
            ("files", ["td a"], "td a"),
            (None, [".crumbs", "pre"], None),
        ]:
            if name:
                tab(page, name)
            for selector in selectors:
                expect(page.locator(selector).first).to_contain_text(MARKUP)
            expect(page.locator("b, img[onerror]")).to_have_count(0)
            if then:
                page.locator(then).click()
        tab(page, "terminal")
        page.get_by_text("Open a shell").click()
        expect(page.locator(".screen")).to_contain_text("#")
        page.keyboard.type("cat *; echo typed > new; echo $((6 * 7))\n")
        expect(page.locator(".screen")).to_contain_text("42")
        expect(page.locator(".screen")).to_contain_text(MARKUP)
        expect(page.locator("b, img[onerror]")).to_have_count(0)
        page.get_by_role("button", name="Close").click()
        expect(page.locator(".status")).to_contain_text("saved in snapshot 2")
        assert holdover.read(MARKUP, "new") == b"typed\n"


def test_it_follows_a_turn_live_and_rolls_back(serve, page):
    url = serve(SANDBOX__AUDIT="true", SANDBOX__IMAGE=PYTHON)
    with Holdover(url, "test") as holdover:
        page.goto(f"{url}/ui/#token=test")
        expect(page.locator(".connection")).to_have_text("Live")
        assert "test" not in page.url
        for scope in ["user:bob", "user:carol", "eval:7", "repo:docs"]:
            holdover.exec(scope, "date > notes.md")
        for label, command in [
            ("write a report", "printf '# Sales\\n\\nNorth: 120\\nSouth: 95\\n' > report.md"),
            ("add a script", "mkdir tools; echo 'print(120 + 95)' > tools/total.py; python3 tools/total.py"),
            ("correct the south", "sed -i s/95/98/ report.md tools/total.py; echo 'Total: 218' >> report.md"),
        ]:
            with holdover.lease("user:alice", label=label) as lease:
                lease.exec(command)
                hold = lease.hold("transcript")
            with hold:
                hold.exec(f"echo {label} >> transcript")
        with holdover.lease("user:alice", label="serve the report") as lease:
            lease.start_process("web", "python3 -m http.server 8000")
            hold = lease.hold("memory-flush")
        waiting = threading.Thread(target=holdover.exec, args=["user:alice", "true"])
        waiting.start()
        row = page.locator(".row").first
        expect(row).to_contain_text("user:alice")
        expect(row).to_contain_text("1 waiting · holds: memory-flush")
        row.click()
        expect(page.locator(".turn").first).to_contain_text("running")
        expect(page.locator(".turn").last.locator(".phase")).to_have_count(5)
        expect(page.locator("td").get_by_text("web", exact=True).first).to_be_visible()
        picture(page, "overview")
        hold.done()
        waiting.join()
        expect(page.locator(".row.selected .badge")).to_have_text("idle")

        tab(page, "history")
        page.get_by_text("#3 correct the south").click()
        expect(page.locator(".patch .removed").first).to_have_text("-South: 95")
        picture(page, "history")
        page.get_by_text("#1 write a report").click()
        page.get_by_text("Roll back to this").click()
        page.locator("dialog .primary").click()
        expect(page.locator(".entry").first).to_contain_text("rollback")
        assert [file.name for file in holdover.list_files("user:alice")] == ["report.md", "transcript"]
        tab(page, "files")
        expect(page.locator("td a")).to_have_count(2)
        picture(page, "files")
        tab(page, "terminal")
        page.get_by_text("Open a shell").click()
        expect(page.locator(".screen")).to_contain_text("#")
        page.keyboard.type("ls -al --color; git diff --no-index report.md transcript\n")
        expect(page.locator(".screen")).to_contain_text("+write a report")
        picture(page, "terminal")
        page.goto("about:blank")
        until(lambda: holdover.status("user:alice").state == "idle")


def test_ten_thousand_scopes_take_only_the_rows_in_view(serve, page, tmp_path):
    url = serve()
    with Holdover(url, "test") as holdover:
        holdover.exec("first", "true")
    with sqlite3.connect(tmp_path / "catalog.db") as catalog:
        catalog.row_factory = sqlite3.Row
        first = dict(catalog.execute("SELECT * FROM scopes").fetchone())
        rows = [first | {"id": f"{number:032x}", "name": f"user:{number:05}"} for number in range(10_000)]
        catalog.executemany(f"INSERT INTO scopes VALUES ({', '.join(f':{name}' for name in first)})", rows)
    page.goto(f"{url}/ui/#{urlencode({'token': 'test'})}")
    expect(page.locator(".summary")).to_contain_text("10,001 scopes")
    page.locator(".viewport").evaluate("it => { it.scrollTop = it.scrollHeight }")
    expect(page.locator(".row").last).to_contain_text("user:09999")
    assert page.locator("*").count() < 200
    page.get_by_placeholder("Filter scopes").fill("user:0777")
    expect(page.locator(".row")).to_have_count(10)
