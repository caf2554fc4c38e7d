"""The zip for Windows, under Wine."""

import os
import signal
import subprocess

import pytest
from emulated import TOOLCHAIN, launcher, need_program, unpacked
from mock_hub import Answer, MockHub
from plain_checkpoint import write_llama
from serving import CHAT, serve, user

from harness import ROOT

pytestmark = pytest.mark.ports

QUESTION = "What is the capital of France?"


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    need_program("wine")
    return unpacked("windows-x86_64", tmp_path_factory.mktemp("windows"))


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """The command that runs a program. Wine offers Vulkan only where there is a display."""
    reader, writer = os.pipe()
    command = [need_program("Xvfb"), "-displayfd", str(writer), "-nolisten", "tcp"]
    with subprocess.Popen(command, pass_fds=[writer], stderr=subprocess.DEVNULL) as display, open(reader) as number:
        os.close(writer)
        prefix = tmp_path_factory.mktemp("wine")
        settings = ("env", f"DISPLAY=:{number.readline().strip()}", f"WINEPREFIX={prefix}", "WINEDEBUG=-all")
        settings += ("LC_ALL=C.UTF-8", "WINEDLLOVERRIDES=mscoree,mshtml=")
        # Its services would otherwise start with each program, and hold that program's output open.
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            subprocess.run([*settings, "wineserver", "--persistent"], **quiet, check=True)
            subprocess.run([*settings, "wine", "wineboot", "--init"], **quiet, check=True)
            yield (*settings, "wine")
        finally:
            subprocess.run([*settings, "wineserver", "--kill"], check=False)
            display.terminate()


@pytest.fixture(scope="module")
def windows(package, wine, tmp_path_factory):
    return launcher(tmp_path_factory.mktemp("launcher") / "millrace", *wine, package / "bin/millrace.exe")


@pytest.fixture(scope="module")
def model(millrace, smollm2):
    return on_drive(millrace("pull", smollm2).stdout.strip())


@pytest.fixture
def hub(home, monkeypatch):
    hub = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    yield hub
    hub.close()


@pytest.mark.parametrize("device_name", ["cpu", "vulkan0"])
def test_every_operator_passes(windows, device_name):
    windows("check", "--device", device_name, timeout=1200)


def test_it_answers_with_a_real_model(windows, model):
    assert "Paris" in windows("run", model, "--device", "cpu", "--temp", 0, "-n", 16, "-p", QUESTION).stdout


def test_text_outside_ascii_passes_through_arguments_and_pipes(millrace, windows, smollm2, model):
    text = "Grüße, 世界 🙂\r\n\x1a and on"
    assert windows.json("tokenize", model, stdin=text) == millrace.json("tokenize", smollm2, stdin=text)
    assert "世界 🙂" in windows.error("世界 🙂", status=2)


@pytest.mark.smoke
def test_it_pulls_into_a_long_path_with_accents_and_resumes(windows, hub, tmp_path):
    folder = tmp_path / "Modèles 模型" / ("long " * 40 + "name") / ("deep " * 20 + "down")
    settings = {"HF_HOME": on_drive(folder)}
    (tmp_path / "source").mkdir()
    write_llama(tmp_path / "source")
    windows("quantize", on_drive(tmp_path / "source"), on_drive(tmp_path / "é.gguf"), "Q8_0", env=settings)
    hub.files = {"é-Q8_0.gguf": (tmp_path / "é.gguf").read_bytes()}
    cuts = [1000]

    def cut_once(seen, answer: Answer):
        if not seen.on_hub and cuts:
            answer.cut = cuts.pop()

    hub.tamper = cut_once
    windows("pull", "owner/name", env=settings)
    (stored,) = folder.rglob("*.gguf")
    assert stored.read_bytes() == hub.files["é-Q8_0.gguf"]
    assert not cuts
    assert windows.json("tokenize", "owner/name", stdin="ab", env=settings) == [256]
    assert "owner/name" in windows("list", env=settings).stdout
    windows("rm", "owner/name", env=settings)
    assert not stored.exists()


@pytest.mark.smoke
def test_it_serves_a_streamed_chat_and_keeps_its_port(windows, model):
    with serve(windows, model) as server:
        pieces = server.stream(CHAT, {"messages": user(QUESTION), "temperature": 0, "max_tokens": 16, "stream": True})
        assert "Paris" in "".join(piece["choices"][0]["delta"].get("content") or "" for piece in pieces)
        assert "the port is taken" in windows.error("serve", model, "--port", server.port)
        server.process.send_signal(signal.SIGINT)  # Wine makes it Ctrl-C
        assert server.process.wait(60) == 0


def test_a_c_program_runs_with_the_library(package, wine, model):
    compiler = TOOLCHAIN / "windows-x86_64/bin/x86_64-w64-mingw32-gcc"
    program = package / "bin/chat.exe"
    flags = (f"-I{package}/include", f"-L{package}/lib", "-lmillrace")
    subprocess.run([compiler, ROOT / "examples/chat/chat.c", "-o", program, *flags], check=True)
    done = subprocess.run([*wine, program, model, QUESTION], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "Paris" in done.stdout, done.stderr


@pytest.mark.smoke
def test_a_converted_copy_is_private(windows, tmp_path):
    """Wine shows a file's access list as its mode: the user's rights in both the owner's and the group's bits."""
    write_llama(tmp_path / "checkpoint")
    windows("quantize", on_drive(tmp_path / "checkpoint"), on_drive(tmp_path / "copy.gguf"), "F16")
    (tmp_path / "ids").write_text("1")
    windows(
        "logits",
        on_drive(tmp_path / "copy.gguf"),
        "--tokens",
        on_drive(tmp_path / "ids"),
        "-o",
        on_drive(tmp_path / "plain"),
        "-ngl",
        0,
    )
    assert [(tmp_path / name).stat().st_mode & 0o007 for name in ("copy.gguf", "plain")] == [0, 0o004]
