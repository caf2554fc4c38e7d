"""The package for the browser, in headless Chromium with its software adapter, from a plain file server."""

import gzip
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import make_twin
import numpy as np
import pytest
import scripted_model
from chromium import launch_options
from emulated import unpacked
from playwright.sync_api import expect, sync_playwright
from serving import TOOLS_TEMPLATE, twin
from twin_shapes import SHAPES

pytestmark = pytest.mark.ports
expect.set_options(timeout=300_000)

SOFTWARE_ADAPTER = ["--enable-unsafe-webgpu", "--enable-unsafe-swiftshader", "--use-webgpu-adapter=swiftshader"]
COLLECT = """async (events) => {
    const all = await Array.fromAsync(events);
    return {text: all.map((event) => event.text ?? "").join(""), all};
}"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return unpacked("web", tmp_path_factory.mktemp("web"))


@pytest.fixture(scope="module")
def site(package):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            self.server.asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=package)) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium


@pytest.fixture
def page(chromium, site, tmp_path):
    """With a profile on the disk, since a private one keeps its cache in memory. `millrace` is the module."""
    with chromium.launch_persistent_context(tmp_path / "profile", **launch_options(*SOFTWARE_ADAPTER)) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(site.url)
        page.evaluate(
            f"async () => {{ window.millrace = await import('./web/millrace.js'); window.collect = {COLLECT} }}"
        )
        yield page
        assert not errors


def ask(page, text):
    expect(page.locator("#status")).to_contain_text("Ready")
    page.fill("#input", text)
    page.click("#send")
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
    return page.locator(".assistant .text").last.inner_text()


@pytest.mark.smoke
def test_the_module_is_under_3_mb_compressed(package):
    assert sum(len(gzip.compress(file.read_bytes())) for file in (package / "web").iterdir()) < 3e6


def test_every_operator_passes(page):
    outcomes = page.evaluate("Array.fromAsync(millrace.check())")
    assert len(outcomes) >= 140
    assert [outcome for outcome in outcomes if outcome["failure"]] == []


def test_the_page_answers_as_the_native_webgpu_build_does_and_keeps_its_download(
    millrace, need_device, smollm2, package, site, page
):
    millrace("quantize", smollm2, package / "smol.gguf", "Q8_0")
    question = "What is the capital of France?"
    # Subgroups and dot products, which the browser is not asked for, would round in another way.
    flags = "--device", need_device("webgpu0"), "--disable", "all", "--temp", 0, "-n", 12
    expected = millrace("run", package / "smol.gguf", "-p", question, *flags).stdout.strip()
    assert "Paris" in expected
    page.goto(site.url + "?model=smol.gguf&temperature=0&maxTokens=12")
    page.click("text=Load")
    assert ask(page, question) == expected
    page.reload()
    page.click("text=Load")
    expect(page.locator("#status")).to_contain_text("Ready")
    assert site.asked.count("/smol.gguf") == 1


@pytest.mark.smoke
def test_a_local_file_opens_and_its_reply_stays_text(page, tmp_path):
    scripted_model.write(tmp_path / "é #1.gguf", TOOLS_TEMPLATE.read_text(), "**Hi** <img src=x onerror=alert(1)> é")
    page.set_input_files("#file", tmp_path / "é #1.gguf")
    assert ask(page, "Hello") == "Hi <img src=x onerror=alert(1)> é"


def test_the_module_streams_stops_and_goes_on_after_bad_input(package, page):
    model = twin(package, "small-qwen35moe")
    found = page.evaluate(
        """async (name) => {
        const model = await millrace.load(name, {context: 256, sequences: 2});
        const failure = (events) => collect(events).then(() => "", (error) => error.message);
        const complete = (options) => model.complete("Once", {maxTokens: 8, temperature: 0, ...options});
        const [first, second] = await Promise.all([collect(complete()), collect(complete())]);
        const controller = new AbortController();
        const stopped = failure(complete({maxTokens: 200, signal: controller.signal}));
        controller.abort(new Error("enough"));
        const failures = [await stopped, await failure(complete({topK: "x"}))];
        failures.push(await failure(model.complete("a".repeat(999))));
        const after = await collect(complete());
        model.close();
        const closed = await failure(complete());
        return {texts: [first.text, second.text, after.text], last: first.all.at(-1), failures, closed};
    }""",
        model.name,
    )
    assert found["texts"] == 3 * [found["texts"][0] or "some text"]
    assert (found["last"]["reason"], found["last"]["generatedTokens"]) == ("length", 8)
    stopped, no_number, too_long = found["failures"]
    assert stopped == "enough"
    assert "topK" in no_number
    assert "256" in too_long
    assert found["closed"] == "the model was closed"


def test_embeddings_are_those_of_the_native_build(millrace, minilm, package, page):
    (package / "minilm.gguf").symlink_to(Path(millrace("pull", minilm).stdout.strip()))
    texts = ["A mill race carries water.", "Ünïcode, too"]
    script = "async (texts) => (await (await millrace.load('minilm.gguf')).embed(texts)).map((one) => [...one])"
    expected = [millrace.json("embed", minilm, "-p", text) for text in texts]
    assert (np.sum(np.array(page.evaluate(script, texts)) * np.squeeze(expected), axis=1) > 0.9999).all()


def test_what_is_no_model_gets_one_error_and_is_not_kept(site, page):
    for name, problem in (
        ("absent.gguf", "answered 404"),
        ("LICENSE", "not a GGUF file"),
        ("LICENSE", "not a GGUF file"),
    ):
        page.fill("#url", name)
        page.click("text=Load")
        expect(page.locator("#problem")).to_contain_text(problem)
    assert site.asked.count("/LICENSE") == 2


@pytest.mark.smoke
def test_the_page_says_so_where_there_is_no_webgpu(chromium, site):
    with chromium.launch(**launch_options("--disable-gpu")) as browser:
        page = browser.new_page()
        page.goto(site.url)
        expect(page.locator("#problem")).to_contain_text("no WebGPU")


@pytest.mark.exhaustive
def test_a_model_larger_than_the_memory_of_webassembly_loads(page, tmp_path):
    shape = replace(SHAPES["qwen3-30b-a3b"], layers=12, vocab=512)
    make_twin.write(tmp_path / "large.gguf", "large", shape)
    assert (tmp_path / "large.gguf").stat().st_size > 2**32
    page.goto(page.url + "?maxTokens=1&temperature=0")
    page.set_input_files("#file", tmp_path / "large.gguf")
    expect(page.locator("#status")).to_contain_text("Ready", timeout=1_200_000)
