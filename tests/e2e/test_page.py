"""The chat page, in headless Chromium, against the real server."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import scripted_model
from chromium import launch_options
from gguf_files import write_gguf
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from serving import TOOLS_TEMPLATE, Server, serve, wait_for
from vision_checkpoints import Seeing, picture

from harness import Millrace

HTML = [
    "<script>window.ran = 1</script>",
    '<img src="/probe" onerror="window.ran = 1">',
    "<b>not bold</b> <pre><i>nor slanted</i>",
]
REPLY = "\n\n".join(
    [
        "<i>Hmm.</i></think>**Bold**",
        *HTML,
        "![picture](/probe.png) [run](javascript:window.ran=1) [link](http://127.0.0.1/a)",
        "```python\nprint('<é>')",  # as while a reply grows
    ]
)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**launch_options("--disable-gpu"))


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("page") / "scripted.gguf"
    scripted_model.write(path, TOOLS_TEMPLATE.read_text() + "<think>", REPLY)
    return path


@pytest.fixture(scope="module")
def server(millrace: Millrace, model: Path) -> Iterator[Server]:
    with serve(millrace, model) as started:
        yield started


@contextmanager
def opened(browser: Browser, server: Server, width: int = 1100) -> Iterator[Page]:
    """In a profile of its own. The page must throw nothing, and load nothing but its files and the API."""
    origin = f"http://127.0.0.1:{server.port}/"
    with browser.new_context(viewport={"width": width, "height": 700}) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        errors: list[str] = []
        urls: list[str] = []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(origin)
        yield page
    assert errors == []
    assert {url.removeprefix(origin).partition("/")[0] for url in urls} <= {"", "page", "v1", "api"}


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def send(page: Page, text: str) -> Locator:
    """Returns the reply, which may still grow."""
    count = page.locator(".assistant").count()
    expect(page.locator("#model option")).not_to_have_count(0)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").nth(count)


def ask(page: Page, text: str) -> Locator:
    reply = send(page, text)
    expect(reply).to_contain_text("tokens/s")
    expect(button(page, "Stop")).to_be_hidden()
    return reply


def test_it_chats_stops_a_reply_and_finds_it_after_a_reload(browser: Browser, millrace: Millrace, smollm2: str) -> None:
    with serve(millrace, smollm2, "-c", 4096) as server, opened(browser, server) as page:
        button(page, "Settings").click()
        page.get_by_label("Temperature").fill("0")
        page.keyboard.press("Enter")
        expect(ask(page, "What is the capital of France?")).to_contain_text("Paris")
        reply = send(page, "Write a very long story about it.")
        expect(reply.locator(".text p").first).to_be_visible()
        button(page, "Stop").click()
        expect(reply).to_contain_text("Stopped")
        wait_for(lambda: server.metric("requests_cancelled_total") == 1)
        shown = page.locator("#messages").inner_text()
        page.reload()
        expect(page.locator("#messages")).to_have_text(shown, use_inner_text=True)
        button(page, "New chat").click()
        expect(page.locator("article")).to_have_count(0)
        button(page, "What is the capital of France?").click()
        expect(page.locator("article")).to_have_count(4)


def test_html_is_shown_as_text_and_markdown_is_rendered(browser: Browser, server: Server) -> None:
    with opened(browser, server) as page:
        reply = ask(page, "<u>mine</u> too")
        for html in HTML:
            expect(reply).to_contain_text(html)
        expect(page.locator(".user .text")).to_have_text("<u>mine</u> too")
        expect(page.locator("#messages, #chats").locator("script, img, b, i, u")).to_have_count(0)
        assert [link.get_attribute("href") for link in reply.locator("a[href]").all()] == ["http://127.0.0.1/a"]
        assert page.evaluate("window.ran") is None
        expect(reply.locator("strong")).to_have_text("Bold")
        expect(reply.locator("figure pre")).to_have_text("print('<é>')")
        expect(reply.locator(".thought")).to_be_hidden()
        reply.get_by_text("Reasoning").click()
        expect(reply.get_by_text("<i>Hmm.</i>")).to_be_visible()


def test_edit_retry_export_and_import_lose_nothing(browser: Browser, server: Server, tmp_path: Path) -> None:
    with opened(browser, server) as page:
        ask(page, "first")
        with page.expect_request("**/v1/chat/completions") as request:
            button(ask(page, "second"), "Retry").click()
        assert json.loads(request.value.post_data or "")["messages"][-1]["content"] == "second"
        expect(page.locator("article").nth(3)).to_contain_text("tokens/s")
        expect(page.locator("article")).to_have_count(4)
        with page.expect_download() as download:
            button(page, "Export").click()
        download.value.save_as(tmp_path / "chat.json")
        saved = json.loads((tmp_path / "chat.json").read_text())
        assert (saved["format"], saved["version"], len(saved["messages"])) == ("millrace-chat", 1, 4)

        button(page, "Edit").first.click()
        page.get_by_label("Edit the message").fill("changed")
        page.keyboard.press("Enter")
        expect(page.locator(".title")).to_have_text(["changed", "first"])
        expect(page.locator("article")).to_have_count(2)
        expect(page.locator(".assistant")).to_contain_text("tokens/s")
        page.locator("#import-file").set_input_files(tmp_path / "chat.json")
        expect(page.locator(".title")).to_have_text(["first", "changed", "first"])
        expect(page.locator("article")).to_have_count(4)


def test_on_a_phone_it_asks_for_the_key_and_shows_errors(browser: Browser, millrace: Millrace, model: Path) -> None:
    with serve(millrace, model, "--api-key", "sésame", "-c", 512) as server, opened(browser, server, 375) as page:
        for key, note in (("wrong", "--api-key"), ("sésame", "refused")):
            expect(page.get_by_role("dialog")).to_contain_text(note)
            page.get_by_label("Key", exact=True).fill(key)
            page.keyboard.press("Enter")
        ask(page, "hello")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        send(page, "x" * 600)
        expect(page.get_by_role("alert")).to_contain_text("512")
        expect(ask(page, "short again")).to_contain_text("forgot the oldest messages")
        expect(page.get_by_role("navigation")).to_be_hidden()
        button(page, "Chats").click()
        expect(button(page, "hello")).to_be_visible()


def test_the_picker_starts_at_a_model_that_chats(
    browser: Browser, millrace: Millrace, model: Path, home: Path, tmp_path: Path
) -> None:
    (folder := tmp_path / "models").mkdir()
    write_gguf(folder / "a.gguf", {"general.architecture": "bert", "bert.pooling_type": 1}, {})
    shutil.copy(model, folder / "b.gguf")
    scripted_model.write(folder / "c.gguf", TOOLS_TEMPLATE.read_text(), "I am the last.")
    alone = dict.fromkeys(("HOME", "OLLAMA_MODELS", "LLAMA_CACHE"), str(home))
    with serve(millrace, None, "--models-dir", folder, env=alone) as server, opened(browser, server) as page:
        expect(ask(page, "hello")).to_contain_text("Bold")
        page.get_by_role("combobox", name="Model").select_option(index=2)
        expect(ask(page, "And you?")).to_contain_text("I am the last.")


def test_a_picture_is_attached_sent_and_kept(millrace: Millrace, browser: Browser, home: Path, tmp_path: Path) -> None:
    picture(64, 48).save(tmp_path / "a.png")
    with (
        serve(millrace, Seeing("qwen3vl", tmp_path / "model").folder, "-n", 3) as server,
        opened(browser, server) as page,
    ):
        with page.expect_file_chooser() as chooser:
            button(page, "Picture").click()
        chooser.value.set_files(tmp_path / "a.png")
        expect(page.locator("#attached img")).to_be_visible()
        with page.expect_request("**/v1/chat/completions") as sent:
            button(page, "Send").click()
        assert '"url":"data:image/png;base64,' in str(sent.value.post_data)
        expect(page.locator(".assistant")).to_contain_text("tokens/s")
        page.reload()
        expect(page.locator(".user img")).to_be_visible()
