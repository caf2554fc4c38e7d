"""The commands that run a model, as a user calls them."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import agree
import make_twin
import numpy as np
import pytest
from twin_shapes import DENSE, SMALL

from harness import Millrace

QUESTION = "What is the capital of France?"
GREEDY = ("--temp", 0, "-n", 12, "--ignore-eos")


@pytest.fixture(scope="module")
def twin(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("é commands") / "a twin"
    make_twin.write(path, "small", DENSE)
    return path


def test_a_real_model_answers(millrace: Millrace, smollm2: str) -> None:
    done = millrace("run", smollm2, "-p", QUESTION, "--temp", 0, "-n", 12)
    assert done.stdout == "The capital of France is Paris.\n"
    assert "context: 8192 tokens" in done.stderr
    raw = millrace("run", "-m", smollm2, "--raw", "-p", "The capital of France is", "--temp", 0, "--stop", ".", "-q")
    assert (raw.stdout, raw.stderr) == (" Paris\n", "")


def test_a_seed_fixes_the_reply(millrace: Millrace, twin: Path) -> None:
    def reply(*flags: object) -> str:
        return millrace("run", twin, "-p", "hello", "-n", 20, "--ignore-eos", *flags).stdout

    assert reply("--seed", 1) == reply("-s", 1, "--no-replay", "-ngl", 99, "-t", 1) != reply("--seed", 2)
    assert reply() != reply()
    assert reply("--temp", 0) == reply("--top-k", 1) == reply("--top-p", 0) == reply("--min-p", 1)
    assert reply("--temp", 0) != reply("--temp", 0, "-sys", "-ngl")


@pytest.mark.parametrize(
    "saved", [b"one\ntw\xc3\xb6", b"one\rtw\xc3\xb6\n \n", b"one\r\ntw\xc3\xb6\r\n", b"\xef\xbb\xbfone\r\ntw\xc3\xb6"]
)
def test_a_prompt_is_the_same_however_it_was_saved(
    millrace: Millrace, twin: Path, tmp_path: Path, saved: bytes
) -> None:
    expected = millrace("run", twin, "-p", "one\ntwö", *GREEDY).stdout
    (tmp_path / "prompt.txt").write_bytes(saved)
    assert millrace("run", twin, "-f", tmp_path / "prompt.txt", *GREEDY).stdout == expected
    assert millrace("run", twin, *GREEDY, stdin=saved).stdout == expected


def test_stdin_goes_before_the_prompt(millrace: Millrace, twin: Path, tmp_path: Path) -> None:
    def tokens(*flags: object, stdin: str = "") -> tuple[str, str]:
        done = millrace("run", twin, "--raw", *flags, *GREEDY, stdin=stdin)
        return done.stdout, done.stderr.partition("prompt: ")[2].split()[0]

    (tmp_path / "question.txt").write_text("why?\n")
    both = tokens("-p", "a text\n\nwhy?")
    assert tokens("-p", "why?", stdin="a text\n") == both != tokens("-p", "why?")
    assert tokens("-f", tmp_path / "question.txt", stdin="a text") == both
    closed = subprocess.run(["sh", "-c", '"$0" run "$1" -p x -n 1 <&-', millrace.path, twin], capture_output=True)
    assert closed.returncode == 0, closed.stderr


def test_a_wait_for_stdin_is_explained_and_loses_nothing(millrace: Millrace, twin: Path) -> None:
    command = [millrace.path, "run", twin, "-q", "-p", "why?", *map(str, GREEDY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        assert b"</dev/null" in process.stderr.readline()
        reply = process.communicate(b"late")[0].decode()
    assert reply == millrace("run", twin, "-p", "late\n\nwhy?", *GREEDY).stdout


@pytest.mark.parametrize("command", [("run", "-p", "x", "-n", 1), ("serve", "--port", 0)])
def test_an_empty_template_is_refused(millrace: Millrace, twin: Path, tmp_path: Path, command: tuple[str, ...]) -> None:
    path = tmp_path / "empty.jinja"
    for blank in (b"", b"\xef\xbb\xbf\r\n"):
        path.write_bytes(blank)
        assert f"{path} is empty" in millrace.error(*command, twin, "--chat-template-file", path, timeout=60)
    assert "is empty" in millrace.error(*command, twin, "--chat-template-file", "", status=2, timeout=60)


def test_a_flag_is_never_taken_for_another(millrace: Millrace, twin: Path) -> None:
    expected = millrace("run", twin, "-p", "-x", "-c", 64, *GREEDY).stdout
    assert millrace("run", "-hf", twin, "--prompt=-x", "-c64", "-ngl=0", *GREEDY).stdout == expected
    assert "absent.gguf" in millrace.error("serve", "-hf", "absent.gguf", "--port", 0)
    for flag in ("-cxy", "-mx", "-hx", "-px", "-qq", "--tem"):
        assert f"no flag {flag};" in millrace.error("run", twin, "-p", "x", flag, "1", status=2)


def test_text_in_another_encoding_is_refused(millrace: Millrace, twin: Path) -> None:
    assert "not UTF-8 text at line 2" in millrace.error("run", twin, stdin="one\ntwö!".encode("latin-1"))
    assert "UTF-8" in millrace.error("run", twin, stdin="one".encode("utf-16"))
    assert "UTF-8" in millrace.error("run", twin, stdin="one".encode("utf-16-le"))


def test_a_prompt_is_never_cut(millrace: Millrace, twin: Path) -> None:
    error = millrace.error("run", twin, "--raw", "-c", 64, "-p", "x" * 100, status=2)
    assert "100 tokens" in error
    assert "holds 64" in error
    assert "context of 64 tokens is full" in millrace("run", twin, "-c", 64, "-p", "x", "--ignore-eos").stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--temp", "-1"], "--temp"),
        (["--temp", "nan"], "--temp"),
        (["-n", "many"], "'many'"),
        (["-c", "99999999999"], "--ctx-size"),
        (["-ngl", "half"], "-ngl"),
        (["--frobnicate"], "--frobnicate"),
        (["--device", "cuda0"], "cuda0"),
        (["--device", "cpu,cpu"], "twice"),
        (["--disable", "magic"], "magic"),
        (["-f", "prompt.txt"], "not both"),
        (["--raw", "-sys", "be brief"], "--raw"),
    ],
)
def test_a_wrong_call_is_named(millrace: Millrace, twin: Path, arguments: list[str], named: str) -> None:
    assert named in millrace.error("run", twin, "-p", "hello", *arguments, status=2)


def test_every_command_has_help(millrace: Millrace) -> None:
    commands = [line.split()[0] for line in millrace("--help").stdout.splitlines() if line.startswith("  ")]
    assert {"run", "serve", "embed", "devices", "bench", "check", "logits", "perplexity"} <= set(commands)
    for command in commands:
        assert f"millrace {command}" in millrace(command, "--help").stdout
    assert "'walk'" in millrace.error("walk", status=2)


def test_output_that_cannot_be_written_is_an_error(millrace: Millrace, twin: Path) -> None:
    with open("/dev/full", "w") as full:
        done = subprocess.run([millrace.path, "run", twin, "-p", "x", "-q"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert done.stderr.startswith(b"millrace: error: cannot write")


def test_devices_lists_the_cpu_and_one_default(millrace: Millrace) -> None:
    devices = millrace.json("devices", "--json")
    assert [device["kind"] for device in devices if device["default"]] in (["discrete"], ["integrated"], ["cpu"])
    text = millrace("devices").stdout
    assert all(device["name"] in text and device["total_memory"] > 0 for device in devices)


@pytest.mark.parametrize("shape", ["llama", "granitehybrid"])
def test_bench_times_each_combination(millrace: Millrace, tmp_path: Path, shape: str) -> None:
    make_twin.write(tmp_path / "twin.gguf", shape, SMALL[shape])
    lists = ("-p", "8,16", "-n", 4, "-d", "0,70", "-np", "1,3")
    rows = millrace.json("bench", tmp_path / "twin.gguf", *lists, "-r", 3, "-o", "json")
    tests = [(row["n_prompt"], row["n_gen"], row["n_depth"], row["n_parallel"]) for row in rows]
    assert tests == [(p, n, d, s) for d in (0, 70) for s in (1, 3) for p, n in ((8, 0), (16, 0), (0, 4))]
    for row in rows:
        assert len(row["samples_ts"]) == 3
        assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
        assert 0 < row["load_seconds"] < row["first_token_seconds"]
    assert "| tg4 @ d70 |" in millrace("bench", tmp_path / "twin.gguf", "-p", 0, "-n", 4, "-d", 70).stdout


def test_bench_refuses_a_test_that_is_too_long_before_it_times_any(millrace: Millrace, tmp_path: Path) -> None:
    make_twin.write(tmp_path / "twin.gguf", "llama", SMALL["llama"])
    work = ("-p", 0, "-n", 4, "-d", f"0,{SMALL['llama'].context}", "-np", 2, "-r", 10**6, "--device", "cpu")
    assert "needs a context of" in millrace.error("bench", tmp_path / "twin.gguf", *work, status=2, timeout=30)


def test_bench_takes_a_test_that_just_fits_a_table_of_positions(millrace: Millrace, tmp_path: Path) -> None:
    make_twin.write(tmp_path / "twin.gguf", "gpt2", SMALL["gpt2"])
    work = ("bench", tmp_path / "twin.gguf", "-p", 64, "-n", 8, "-r", 2, "--device", "cpu", "-d")
    assert "tg8" in millrace(*work, SMALL["gpt2"].context - 65).stdout
    assert "only 1024 positions" in millrace.error(*work, SMALL["gpt2"].context)


def test_bench_gives_every_step_after_the_first_its_rows(millrace: Millrace, tmp_path: Path) -> None:
    make_twin.write(tmp_path / "twin.gguf", "llama", SMALL["llama"])
    trace = tmp_path / "trace.json"
    work = ("-p", 0, "-n", 4, "--step-rows", 8, "-r", 1, "--device", "cpu", "--trace", trace)
    millrace("bench", tmp_path / "twin.gguf", *work)
    kernels = json.loads(trace.read_text())
    first_matmuls = [kernels[at + 2] for at, kernel in enumerate(kernels[:-2]) if kernel["name"] == "get_rows"]
    flops = [kernel["args"]["flops"] for kernel in first_matmuls if kernel["name"] == "matmul"]
    assert {each / flops[0] for each in flops[1:]} == {8}


@pytest.mark.parametrize("shape", ["llama", "granitehybrid", "gemma3"])
def test_bench_computes_its_depth_once(millrace: Millrace, tmp_path: Path, shape: str) -> None:
    make_twin.write(tmp_path / "twin.gguf", shape, SMALL[shape])

    def kernels(depth: int) -> int:
        trace = tmp_path / "trace.json"
        work = ("-p", 0, "-n", 2, "-d", depth, "-r", 3, "-ub", 16, "--device", "cpu", "--trace", trace)
        millrace("bench", tmp_path / "twin.gguf", *work)
        return len(json.loads(trace.read_text()))

    assert kernels(640) == kernels(64)


def test_logits_and_the_flags_for_diagnosis(millrace: Millrace, twin: Path, tmp_path: Path) -> None:
    ids, out, trace = tmp_path / "ids.txt", tmp_path / "out.npy", tmp_path / "trace.json"
    ids.write_bytes(b"\xef\xbb\xbf1 2\t3\r\n330")
    call = ("logits", twin, "--tokens", ids, "-o", out, "--device", "cpu")
    done = millrace(*call, "-b", 3, "--profile", "--verify", "--trace", trace)
    logits = np.load(out)
    assert (logits.shape, logits.dtype) == ((4, DENSE.vocab), np.float32)
    assert "matmul" in done.stderr
    assert any("matmul" in event["name"] for event in json.loads(trace.read_text()))

    for text, named, status in (("1 331", "token 331", 2), ("1,2", "'1,2'", 1), (" \n", "no token ids", 1)):
        ids.write_text(text)
        assert named in millrace.error(*call, status=status)
        assert np.array_equal(np.load(out), logits)


def test_perplexity_scores_the_second_half_of_each_chunk(millrace: Millrace, twin: Path, tmp_path: Path) -> None:
    text, ids, out = tmp_path / "text.txt", tmp_path / "ids.txt", tmp_path / "out.npy"
    text.write_text("Mill wheels turn as long as water runs, and no longer.\n")
    tokens = millrace.json("tokenize", twin, stdin=text.read_text())
    surprise: list[float] = []
    for chunk in (tokens[:20], tokens[20:40]):
        ids.write_text(" ".join(map(str, chunk)))
        millrace("logits", twin, "--tokens", ids, "-o", out)
        logits = np.load(out).astype(np.float64)
        surprise += [np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(10, 19)]
    measured = float(millrace("perplexity", twin, "-f", text, "-c", 20).stdout.split()[4])
    assert measured == pytest.approx(np.exp(np.mean(surprise)), rel=0.005)
    assert "a chunk takes 512" in millrace.error("perplexity", twin, "-f", text)


def test_perplexity_is_that_of_llama_cpp(millrace: Millrace, twin: Path, peer: Path, tmp_path: Path) -> None:
    text, wide = tmp_path / "text.txt", tmp_path / "f32.gguf"
    text.write_text(" ".join(f"the {i}th mill" for i in range(30)))
    agree.expand(peer, twin, wide)
    flags = ["-m", str(wide), "-f", str(text), "-c", "64", "-t", "1", "-ngl", "0"]
    command = [str(peer / "bin/llama-perplexity"), "-dev", "none", *flags]
    # The peer logs on a thread of its own, and now and then exits before its last line is out.
    logs = (subprocess.run(command, capture_output=True, check=True).stderr for _ in range(30))
    expected = float(next(log for log in logs if b"+/-" in log).partition(b"PPL = ")[2].split()[0])
    assert float(millrace("perplexity", *flags).stdout.split()[4]) == pytest.approx(expected, rel=0.001)


def test_embed_keeps_the_order_of_many_lines(millrace: Millrace, twin: Path) -> None:
    lines = [f"text {'x' * (i % 7)}" for i in range(1100)]
    output = millrace("embed", twin, "--pooling", "last", stdin="\r\n".join(lines)).stdout
    vectors = np.array([json.loads(line) for line in output.splitlines()])
    assert list((vectors @ vectors[:7].T).argmax(axis=1)) == [i % 7 for i in range(1100)]
    assert "line 2 is empty" in millrace.error("embed", twin, "--pooling", "last", stdin="a\n\nb")
    assert "--pooling" in millrace.error("embed", twin, stdin="a", status=2)


def test_a_model_runs_without_the_fast_paths_that_failed_on_first_use(
    millrace: Millrace, twin: Path, tmp_path: Path, need_device: Callable[[str], str]
) -> None:
    call = ("run", twin, "--device", need_device("vulkan0"), "-p", "x", "-n", 0)
    assert "runs with --disable" not in millrace(*call).stderr
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    verdicts = shutil.copytree(cache / "millrace/verdicts", tmp_path / "millrace/verdicts")
    for verdict in verdicts.iterdir():
        verdict.write_text(verdict.read_text().replace("without: \n", "without: dot\n"))
    assert "runs with --disable dot" in millrace(*call, env={"XDG_CACHE_HOME": str(tmp_path)}).stderr


def test_reasoning_is_kept_out_of_the_result(millrace: Millrace, twin: Path, tmp_path: Path) -> None:
    template = tmp_path / "thinking.jinja"
    template.write_text("{# ends with </think> #}{{ messages[0].content }}<think>")
    thought = millrace("run", twin, "--raw", "-p", "why<think>", "-q", *GREEDY).stdout
    done = millrace("run", twin, "--chat-template-file", template, "-p", "why", "-q", *GREEDY)
    assert (done.stdout, done.stderr.strip()) == ("\n", thought.strip())
