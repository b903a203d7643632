"""`nbl label` as a process, used through Chromium."""

import http.client
import os
import re
import shutil
import signal
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest
from photos import NAMES, labels_in, read_rows, truth, write_digits, write_rows
from playwright.sync_api import expect, sync_playwright
from support import NBL, free_port, hosts_in_use, offline, started, wait_for

from libnbl.labelling.access import is_own_connection

expect.set_options(timeout=60_000)
CLASSES = [*NAMES, "<img src=x>", "last"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def serving(folder, *more):
    log, env = folder / "log", offline(XDG_STATE_HOME=folder / "state", NBL_DOWNLOADS=folder / "downloads")
    command = [*NBL, "label", "photos", "--backbone", "pixels", *more]
    with started(command, log, cwd=folder, env=env, stop=signal.SIGINT) as process:
        yield process, wait_for(lambda: re.search(r"http://\S+", log.read_text()), "the address", process)[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    write_digits(folder / "photos", 100)
    (folder / "secret.png").write_bytes((folder / "photos" / "0-zero.png").read_bytes())
    with serving(folder, "--port", free_port(), "--classes", ",".join(CLASSES)) as (process, url):
        yield folder, process, url


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as found,
    ):
        yield found


def request(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        return connection.getresponse()


def test_only_the_page_and_its_user_are_served(server):
    _, process, url = server
    base = urlsplit(url).path
    assert hosts_in_use([psutil.Process(process.pid)]) == {"127.0.0.1"}
    assert "default-src 'none'" in request(url, base).headers["Content-Security-Policy"]
    assert request(url, f"{base}image/0/small").headers["Content-Type"] == "image/jpeg"
    for headers in (
        {"Host": "example.org"},
        {"Origin": "http://example.org"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ):
        for path, method in (("/", "GET"), (f"{base}image/0/small", "GET"), (f"{base}batch", "POST")):
            assert request(url, path, method, **headers).status == 403
    assert request(url, "/guessed/image/0/small").status == request(url, "/guessed/batch", "POST").status == 403
    for path in (
        "image/-1/small",
        "image/100/small",
        "../app.py",
        "%2e%2e/app.py",
        "image/../secret.png",
        "labels.csv",
    ):
        assert request(url, base + path).status == 404


@pytest.mark.skipif(not os.path.exists("/proc/net/tcp"), reason="needs Linux")  # noqa: PTH110
def test_the_bare_address_serves_only_the_same_user(server, monkeypatch):
    _, _, url = server
    assert request(url, "/").headers["Location"] == urlsplit(url).path
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.connect()
        ends = connection.sock.getsockname(), urlsplit(url).port
        assert is_own_connection(*ends)
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
        assert not is_own_connection(*ends)


def test_a_sitting(server, browser):
    folder, process, url = server
    table, page = folder / "photos" / "labels.csv", browser.new_page(viewport={"width": 1280, "height": 640})
    images = {file: file.read_bytes() for file in (folder / "photos").glob("*.png")}
    faults, requested = [], []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda made: requested.append(made.url))

    def ready(page, done, size=24):
        expect(page.locator("#batch-count")).to_have_text(f"{done} of {size} in this batch")
        expect(page.locator("#saved")).to_have_text("Saved in labels.csv")
        page.wait_for_timeout(350)  # A new batch takes no answer before it can have been seen.

    def focus():
        return page.locator(".tile.selected").last.get_attribute("title")

    page.goto(url)
    ready(page, 0)
    expect(page.locator("#classes .name")).to_have_text(CLASSES)
    first = focus()
    page.keyboard.press("Enter")  # There is no guess to confirm, so it moves on.
    second = focus()
    page.keyboard.press("a")
    ready(page, 1)
    assert labels_in(table) == {second: "<img src=x>"}
    page.keyboard.press("z")
    ready(page, 0)
    assert (labels_in(table), focus()) == ({}, second)

    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Space")
    expect(page.locator("#large figcaption")).to_contain_text(first)
    page.keyboard.press("s")
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    page.keyboard.type("smudge")
    page.keyboard.press("Enter")
    ready(page, 2)
    expected = {second: "smudge"}
    for _ in range(22):
        name = focus()
        expected[name] = truth(name)
        page.keyboard.press(str(NAMES.index(truth(name)) + 1))
    ready(page, 0)
    assert labels_in(table) == expected

    # Undo reaches into the last batch, even after a reload.
    page.reload()
    ready(page, 0)
    page.keyboard.press("Control+z")
    ready(page, 23)
    assert name not in labels_in(table)
    page.keyboard.press(str(NAMES.index(truth(name)) + 1))
    ready(page, 0)

    # A second tab confirms a group, and this one follows.
    other = browser.new_page()
    other.goto(url)
    ready(other, 0)
    group = other.locator("section.current")
    confirmed = [tile.get_attribute("title") for tile in group.locator(".tile").all()]
    expected |= dict.fromkeys(confirmed, group.locator(".name").text_content())
    other.keyboard.press("Enter")
    ready(page, len(confirmed))
    other.close()
    assert labels_in(table) == expected
    assert not faults
    assert all(each.startswith(url) for each in requested)

    write_rows(table, [row | {"note": "mine"} for row in read_rows(table)], delimiter=";")
    page.locator(".tile.open").first.click()
    expected[focus()] = "last"
    page.locator("#classes .class").nth(11).click()
    ready(page, len(confirmed) + 1)
    process.kill()
    page.keyboard.press("1")
    expect(page.locator("#saved")).to_have_text("Not saved")
    expect(page.locator(".tile.answered")).to_have_count(len(confirmed) + 1)

    with serving(folder, "--port", urlsplit(url).port) as (again, url):
        page.goto(url)
        ready(page, 0, 23 - len(confirmed))
        expect(page.locator("#classes .name")).to_have_text([*CLASSES, "smudge"])
    assert again.returncode == 0
    assert "nbl run --dataset photos/labels.csv" in (folder / "log").read_text()
    assert labels_in(table, ";") == expected
    assert {row["note"] for row in read_rows(table, ";")} == {"mine"}
    assert {file: file.read_bytes() for file in (folder / "photos").iterdir() if file != table} == images
