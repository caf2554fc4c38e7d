"""The plug-in in an unmodified llama.cpp. These tests need a built checkout, which MILLRACE_LLAMA_CPP names."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import make_twin
import numpy as np
import pytest
import servers
from numpy.typing import NDArray
from twin_shapes import SMALL

from harness import ROOT

pytestmark = pytest.mark.skipif("MILLRACE_LLAMA_CPP" not in os.environ, reason="MILLRACE_LLAMA_CPP is not set")


def tool(device: str, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [str(ROOT / "dev"), "ggml", name, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"MILLRACE_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done


def token_embeddings(model: Path, *placement: object) -> tuple[NDArray[np.float64], str]:
    options = [
        "-p",
        "one two three four five six",
        "-c",
        256,
        "-b",
        256,
        "--pooling",
        "none",
        "--embd-output-format",
        "json",
    ]
    done = tool("vulkan0", "llama-embedding", "-m", model, *options, "-v", *placement)
    # llama.cpp's logger can lose the last lines as the program ends.
    rows = re.findall(r'"embedding": (\[.*\])', done.stdout)[:4]
    return np.array([json.loads(row) for row in rows]), done.stderr


@pytest.mark.parametrize(
    ("operator", "cases"),
    [
        ("SSM_SCAN", "xbc_overlap=1"),
        ("MUL_MAT", "type_a=q4_K,type_b=f32,m=16,n=1,"),
        ("FLASH_ATTN_EXT", "hsk=64,.*kv=113,nb=3,mask=1,sinks=1"),
    ],
)
def test_ggmls_own_cases_run_and_pass(gpu_device: str, operator: str, cases: str) -> None:
    report = tool(gpu_device, "test-backend-ops", "-b", "Millrace0", "-o", operator, "-p", cases).stdout
    assert re.search(r"\b([1-9]\d*)/\1 tests passed", report), report


@pytest.mark.parametrize("share", [1, 0.5])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3moe", "granitehybrid"])
def test_a_twin_agrees_with_the_cpu(tmp_path: Path, family: str, share: float) -> None:
    model = tmp_path / "twin.gguf"
    make_twin.write(model, family, SMALL[family], 1)
    layers = int(SMALL[family].layers * share) + 1
    ours, log = token_embeddings(model, "-dev", "Millrace0", "-ngl", layers)
    theirs, _ = token_embeddings(model, "-dev", "none")
    # Both round activations to int8, and a token whose choice of experts is close may go another way.
    assert np.median((ours * theirs).sum(axis=1)) > 0.999
    if share == 1:
        assert re.search(r"graph splits = 2\b", log), "only the look-up of embeddings may stay on the CPU"


@pytest.mark.parametrize("flags", [("--kv-unified",), ("-ctk", "q8_0", "-ctv", "q8_0"), ("-fa", "off")], ids=str)
def test_llama_server_answers_two_clients_as_on_the_cpu(millrace, smollm2, monkeypatch, flags):
    model = millrace("pull", smollm2).stdout.strip()
    monkeypatch.setenv("MILLRACE_DEVICE", "vulkan0")
    bodies = [
        {"prompt": prompt, "n_predict": 6, "temperature": 0}
        for prompt in ("One, two, three, four, five,", "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday,")
    ]
    replies = []
    for device in ("Millrace0", "none"):
        command = ROOT / "dev", "ggml", "llama-server", "-m", model, "-dev", device, "-np", 2, "-c", 512, *flags
        with servers.started([*command, "--no-webui"]) as port, ThreadPoolExecutor() as pool:
            replies.append([reply["content"] for reply in pool.map(partial(servers.post, port, "/completion"), bodies)])
    assert replies[0] == replies[1]
    assert "six" in replies[0][0]
