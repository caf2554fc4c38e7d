"""The Python package, over the library of this build. It covers the C API's streams too."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import pytest
import scripted_model
from conftest import pulled
from gguf_files import write_gguf
from serving import TOOLS_TEMPLATE, twin

from harness import PROGRAM, ROOT, SANITIZED, Millrace

if SANITIZED:
    pytest.skip("Python cannot load a library that was built with a sanitizer", allow_module_level=True)
os.environ["MILLRACE_HOME"] = str(PROGRAM.parents[1])

from millrace import Error, InvalidArgument, Model, _c, devices  # noqa: E402
from millrace._library import Handle  # noqa: E402

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
Scripted = Callable[[str], Model]


@pytest.fixture(autouse=True)
def ctrl_c_raises() -> None:
    """A shell's background job starts with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def scripted(tmp_path_factory: pytest.TempPathFactory) -> Scripted:
    def make(reply: str) -> Model:
        path = tmp_path_factory.mktemp("scripted") / "model.gguf"
        scripted_model.write(path, TOOLS_TEMPLATE.read_text(), reply)
        return Model(path, device="cpu", threads=1, context=1024)

    return make


@pytest.fixture(scope="module")
def random_path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return twin(tmp_path_factory.mktemp("python"))


@pytest.fixture(scope="module")
def random_model(random_path: Path) -> Iterator[Model]:
    with Model(random_path, device=["cpu"], threads=1) as model:
        yield model


def test_the_structs_are_those_of_the_header(tmp_path: Path) -> None:
    names = {
        "LoadOptions": "load_options",
        "GenerateOptions": "generate_options",
        "ModelInfo": "model_info",
        "ToolCall": "tool_call",
    }
    lines = ["#include <millrace/millrace.h>"]
    for name, struct in vars(_c).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure) and struct is not ctypes.Structure:
            theirs = f"millrace_{names.get(name, name.lower())}"
            lines.append(f'_Static_assert(sizeof({theirs}) == {ctypes.sizeof(struct)}, "");')
            for field, *_ in struct._fields_:
                lines.append(f'_Static_assert(offsetof({theirs}, {field}) == {getattr(struct, field).offset}, "");')
    assert len(lines) > 60
    (tmp_path / "check.c").write_text("\n".join(lines))
    subprocess.run([os.environ["CC"], "-fsyntax-only", "-I", ROOT / "include", tmp_path / "check.c"], check=True)


def test_a_reply_is_that_of_run(millrace: Millrace, random_path: Path, random_model: Model) -> None:
    printed = millrace(
        "run", random_path, "héllo", "-sys", "Be brief.", "-s", 3, "-n", 30, "-dev", "cpu", "-t", 1
    ).stdout
    reply = random_model.chat("héllo", system="Be brief.", seed=3, max_tokens=30)
    assert reply.text.rstrip("\n") == printed.rstrip("\n") != ""
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "héllo"}]},
    ]
    assert "".join(map(str, random_model.chat(messages, seed=3, max_tokens=30, stream=True))) == reply.text


def test_reasoning_and_calls_come_apart_and_go_back_in(scripted: Scripted) -> None:
    model = scripted(f"Hmm.</think>Let me see.{CALL}")
    stream = model.chat("Weather?", tools=TOOLS, reasoning=True, stream=True)
    pieces = list(stream)
    reply = stream.reply()
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hmm.", "Let me see.", "tool_calls")
    (call,) = [piece.tool_call for piece in pieces if piece.tool_call]
    assert (call.name, call.arguments, reply.tool_calls) == ("weather", {"city": "Zürich"}, [call])
    history = [
        {"role": "user", "content": "Weather?"},
        reply.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Sun"},
    ]
    again = model.chat(history, tools=TOOLS, reasoning=True)
    assert reply.usage
    assert again.usage
    assert again.usage.prompt_tokens > reply.usage.prompt_tokens + len("Let me see.weatherZürichSun")
    cut = model.chat("Weather?", tools=TOOLS, reasoning=True, max_tokens=reply.usage.completion_tokens - 4)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    is_sure: bool


def test_a_schema_may_be_a_pydantic_model(random_model: Model) -> None:
    assert isinstance(random_model.chat("Which?", schema=Verdict, seed=1).parsed, Verdict)
    assert random_model.generate("Which?", schema={"const": [1]}, seed=1).parsed == [1]
    forced = random_model.chat("Which?", schema=Verdict, max_tokens=3)
    with pytest.raises(Error, match="'length'"):
        _ = forced.parsed


def test_logprobs_tokens_and_stops(scripted: Scripted) -> None:
    model = scripted("One, two, three.")
    assert model.detokenize(model.tokenize("Grüße\0")) == "Grüße\0"
    assert len(model.tokenize("<|im_end|>", parse_control=True)) == 1 < len(model.tokenize("<|im_end|>"))
    reply = model.chat("Count.", logprobs=3)
    assert model.detokenize([entry.token for entry in reply.logprobs]).startswith(reply.text)
    assert all(
        len(entry.likeliest) == 3 and entry.likeliest[entry.token] == entry.logprob > -0.01 for entry in reply.logprobs
    )
    assert model.generate(model.tokenize("x"), stop=", th").text == model.chat("x", stop=[", th"]).text == "One, two"


def test_embeddings_are_those_of_the_command(millrace: Millrace, random_path: Path) -> None:
    printed = millrace("embed", random_path, "--pooling", "mean", "-dev", "cpu", stdin="one\ntwo words").stdout
    with Model(random_path, device="cpu", pooling="mean") as model:
        rows = model.embed(["one", "two words"])
        assert rows.dtype == np.float32
        np.testing.assert_allclose(rows, [json.loads(line) for line in printed.splitlines()], atol=1e-5)
        np.testing.assert_allclose(model.embed("one"), rows[0], atol=1e-5)
        assert model.embed([]).shape == (0, rows.shape[1])


def test_a_reranker_puts_the_answer_first(millrace: Millrace, random_model: Model) -> None:
    documents = ["Bread is made of flour.", "Paris is the capital of France.", "A mill wheel turns."]
    with Model(pulled(millrace, "cross-encoder/ms-marco-MiniLM-L6-v2"), device="cpu", threads=1) as model:
        scores = model.rerank("What is the capital of France?", documents)
    assert scores[1] > 0 > max(scores[0], scores[2])
    with pytest.raises(InvalidArgument, match="not a reranker"):
        random_model.rerank("a", documents)


def test_an_adapter_applies_unless_its_scale_is_0(random_path: Path, random_model: Model, tmp_path: Path) -> None:
    def likeliest(model: Model, scales: list[float] | None = None) -> dict[int, float]:
        return model.generate("a", max_tokens=1, logprobs=5, adapter_scales=scales).logprobs[0].likeliest

    halves = np.random.default_rng(0).normal(size=(2, 4, 128))
    tensors = {"blk.0.ffn_up.weight.lora_a": halves[0], "blk.0.ffn_up.weight.lora_b": halves[1].T}
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    write_gguf(tmp_path / "lora.gguf", keys | {"adapter.lora.alpha": 4.0}, tensors)
    with Model(random_path, device="cpu", threads=1, adapters=[tmp_path / "lora.gguf"]) as model:
        assert likeliest(model, [0]) == pytest.approx(likeliest(random_model), abs=0.01)
        assert likeliest(model).keys() != likeliest(random_model).keys()


def test_threads_share_a_model_and_a_stream_outlives_close(scripted: Scripted) -> None:
    model = scripted("A reply of several tokens.")
    with ThreadPoolExecutor(6) as pool:
        assert {reply.text for reply in pool.map(lambda text: model.chat(text), "abcdef")} == {
            "A reply of several tokens."
        }
    stream = model.chat("a", stream=True)
    model.close()
    assert stream.reply().text == "A reply of several tokens."
    with pytest.raises(Error, match="closed"):
        model.chat("a")


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_ctrl_c_stops_a_long_call_and_the_model_goes_on(random_path: Path, pooling: Any) -> None:
    """The timer's thread can run only because the call releases the GIL."""
    with Model(random_path, device="cpu", threads=1, pooling=pooling) as model:
        endless = {"type": "string", "minLength": model.context}
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            model.embed(["a" * 400] * 4000) if pooling else model.chat("a", schema=endless)
        assert time.monotonic() - start < 10
        assert model.embed("a").size if pooling else model.chat("a", max_tokens=1).usage


def interrupt_a_reply(model: Model, seconds: float) -> KeyboardInterrupt:
    def reply() -> None:
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
        model.chat("a", schema={"type": "string", "minLength": model.context})

    with pytest.raises(KeyboardInterrupt) as interrupt:
        reply()
    return interrupt.value


def is_in_use(path: Path) -> bool:
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return str(path) in opened or str(path) in Path("/proc/self/maps").read_text()


def test_a_model_closes_while_a_cancelled_request_computes_a_mask(random_path: Path) -> None:
    for attempt in range(30):
        with Model(random_path, device="cpu", threads=1) as model:
            interrupt_a_reply(model, 0.02 + attempt % 10 * 0.01)


def test_close_frees_a_model_while_a_traceback_is_kept(random_path: Path, tmp_path: Path) -> None:
    """A notebook keeps the last one."""
    path = shutil.copy(random_path, tmp_path / "interrupted.gguf")
    with Model(path, device="cpu", threads=1) as model:
        interrupt = interrupt_a_reply(model, 0.2)
        with pytest.raises(InvalidArgument) as refusal:
            model.chat("a" * 2 * model.context)
        assert is_in_use(path)
    assert interrupt.__traceback__
    assert refusal.tb
    assert not is_in_use(path)


def test_a_ctrl_c_while_a_handle_is_freed_is_not_lost() -> None:
    def drop_a_handle_that_signals() -> None:
        handle = Handle(ctypes.CDLL(None)["raise"])
        handle._as_parameter_.value = signal.SIGINT
        del handle
        time.sleep(0.1)

    with pytest.raises(KeyboardInterrupt):
        drop_a_handle_that_signals()


def test_progress_is_reported_and_its_failure_ends_the_load(random_path: Path) -> None:
    left: list[int] = []
    Model(random_path, device="cpu", progress=lambda _, done, total: left.append(total - done))
    assert left[-1] == 0
    with pytest.raises(ZeroDivisionError):
        Model(random_path, device="cpu", progress=lambda *_: 1 / 0)


def test_wrong_input_gets_one_clear_error(random_model: Model, tmp_path: Path) -> None:
    assert "cpu" in [device.name for device in devices()]
    with pytest.raises(Error, match="there is no file"):
        Model(tmp_path / "absent.gguf")
    wrong: list[tuple[Any, dict[str, Any], type[Exception], str]] = [
        ("a", {"temprature": 0}, TypeError, "'temprature'"),
        ("a", {"max_tokens": 2**32 + 1}, InvalidArgument, "max_tokens"),
        ("a", {"top_p": 2}, InvalidArgument, "top_p"),
        ("a\0b", {}, InvalidArgument, "zero character"),
        ("a " * random_model.context, {}, InvalidArgument, str(random_model.context)),
        (["a"], {}, TypeError, "dict"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, InvalidArgument, "image_url"),
    ]
    for messages, options, kind, named in wrong:
        with pytest.raises(kind, match=named):
            random_model.chat(messages, **options)
