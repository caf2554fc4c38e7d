"""A loaded model."""

from __future__ import annotations

import ctypes
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from . import _c
from ._library import Error, Handle, assign, c_array, c_path, c_text, c_texts, c_tokens, cancellably, interruptibly, lib
from ._messages import Image, Messages, c_chat, c_json
from ._progress import OnProgress, ProgressBars
from ._replies import Reply, Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class PydanticModel(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...

    @classmethod
    def model_validate_json(cls, json_data: str) -> Any: ...


M = TypeVar("M", bound=PydanticModel)
JsonSchema = Mapping[str, Any] | None
Path = str | os.PathLike[str]
Prompt = str | Sequence[int]


class Options(TypedDict, total=False):
    """How to reply. Sampling that is left out is as the model's maker recommends, or else as in llama.cpp."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    grammar: str | None
    """GBNF that the answer must fit."""
    regex: str | None
    """A regular expression that the whole answer must match."""
    logprobs: int | None
    """Reports each token's log-probability, with so many of the likeliest."""
    adapter_scales: Sequence[float] | None
    """One for each of the model's adapters; 0 turns one off."""


class ChatOptions(Options, total=False):
    system: str | None
    images: Sequence[Image] | None
    """Files, or their bytes, which go before the last message's text."""
    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's form."""
    tool_choice: str | None
    """"auto", "none", "required", or a tool's name."""
    reasoning: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    template_kwargs: Mapping[str, Any] | None


def require_known(options: Mapping[str, object], known: Any) -> None:
    if unknown := options.keys() - known.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(sorted(known.__optional_keys__))}")


def c_options(model: Handle, schema: Any, options: Mapping[str, Any]) -> _c.GenerateOptions:
    result = _c.GenerateOptions()
    lib.millrace_init_generate_options(model, ctypes.byref(result), ctypes.sizeof(result))
    scales = c_array(ctypes.c_float, options.get("adapter_scales") or [])
    fields = {**options, "adapter_scales": scales, "adapter_scale_count": len(scales)}
    assign(result, **{name: value for name, value in fields.items() if hasattr(result, name)})
    stops = c_texts(options.get("stop") or [])
    result.stops, result.stop_count = stops, len(stops)
    result.json_schema = c_json(schema.model_json_schema() if isinstance(schema, type) else schema)  # type: ignore[attr-defined]
    return result


def load(name: bytes, options: _c.LoadOptions, progress: OnProgress | None) -> Handle:
    model = Handle(lib.millrace_unload)
    cancelled = threading.Event()
    failures: list[BaseException] = []

    def hear(task: bytes, done: int, total: int, _: object) -> bool:
        try:
            if progress:
                progress(task.decode(errors="replace"), done, total)
        except BaseException as failure:  # ctypes would only print it
            failures.append(failure)
        return not failures and not cancelled.is_set()

    options.progress = _c.OnProgress(hear)
    try:
        interruptibly(lambda: lib.millrace_load(name, ctypes.byref(options), model.out), cancelled.set)
    except Error:
        if failures:
            raise failures[0] from None
        raise
    return model


class Model:
    """A model on its devices. Any number of threads may use it at once, and their requests are batched."""

    def __init__(
        self,
        name: Path,
        *,
        device: str | Sequence[str] | None = None,
        context: int | None = None,
        gpu_layers: int | None = None,
        cpu_expert_layers: int | None = None,
        threads: int | None = None,
        sequences: int | None = None,
        pooling: Literal["mean", "cls", "last"] | None = None,
        chat_template: str | None = None,
        adapters: Path | Sequence[Path] = (),
        cache_type: Literal["f16", "q8_0", "q4_0"] | None = None,
        deterministic: bool = False,
        mmproj: Path | None = None,
        progress: bool | Callable[[str, int, int], object] = True,
    ) -> None:
        """Loads a GGUF file, a folder of safetensors, or "owner/name[:QUANT]" from the hub.

        By default it runs on the best GPU, or else the CPU, with the largest context that fits, and computes up to
        four `sequences` at once. `adapters` are LoRA adapters, as GGUF files or PEFT folders. `progress` shows bars
        on stderr, or is called with a task, its bytes done and its total.
        """
        options = _c.LoadOptions()
        lib.millrace_init_load_options(ctypes.byref(options), ctypes.sizeof(options))
        assign(options, devices=device if device is None or isinstance(device, str) else ",".join(device))
        assign(options, context=context, gpu_layers=gpu_layers, cpu_expert_layers=cpu_expert_layers, threads=threads)
        assign(options, sequences=sequences, pooling=pooling, chat_template=chat_template)
        assign(options, cache_type_k=cache_type, cache_type_v=cache_type, deterministic=deterministic)
        assign(options, mmproj=None if mmproj is None else c_path(mmproj))
        paths = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
        assign(options, adapters=c_array(_c.Adapter, [(c_path(path), 1) for path in paths]), adapter_count=len(paths))
        bars = ProgressBars()
        try:
            listener = progress if callable(progress) else bars if progress else None
            self._loaded: Handle | None = load(c_path(name), options, listener)
        finally:
            bars.close()
        self._info = _c.ModelInfo()
        lib.millrace_fill_info(self._handle, ctypes.byref(self._info), ctypes.sizeof(self._info))

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory, as soon as no call or stream is using it."""
        self._loaded = None

    @property
    def _handle(self) -> Handle:
        """Keep it in no local variable: a traceback would hold the model in memory after `close`."""
        if (handle := self._loaded) is None:
            raise Error("the model is closed")
        return handle

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together, or in a text to embed."""
        return int(self._info.context)

    @overload
    def chat(
        self, messages: Messages, *, schema: type[M], stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Reply[M]: ...
    @overload
    def chat(
        self, messages: Messages, *, schema: type[M], stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream[M]: ...
    @overload
    def chat(
        self,
        messages: Messages,
        *,
        schema: JsonSchema = None,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Reply[Any]: ...
    @overload
    def chat(
        self, messages: Messages, *, schema: JsonSchema = None, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream[Any]: ...
    def chat(
        self, messages: Messages, *, schema: Any = None, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Reply[Any] | Stream[Any]:
        """Answers a user's text, or a list of messages in OpenAI's form.

        With a `schema`, which is a JSON Schema or a Pydantic model, the answer fits it and `reply.parsed` holds it.
        """
        require_known(options, ChatOptions)
        chat, images = c_chat(
            messages,
            options.get("system"),
            options.get("tools"),
            options.get("template_kwargs"),
            options.get("images") or (),
        )
        settings = c_options(self._handle, schema, {**options, "images": images, "image_count": len(images)})
        return self._reply(lib.millrace_stream_chat, (ctypes.byref(chat), ctypes.byref(settings)), schema, stream)

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        schema: type[M] | JsonSchema = None,
        stream: Literal[False] = False,
        **options: Unpack[Options],
    ) -> Reply[Any]: ...
    @overload
    def generate(
        self, prompt: Prompt, *, schema: type[M] | JsonSchema = None, stream: Literal[True], **options: Unpack[Options]
    ) -> Stream[Any]: ...
    def generate(
        self, prompt: Prompt, *, schema: Any = None, stream: bool = False, **options: Unpack[Options]
    ) -> Reply[Any] | Stream[Any]:
        """Continues a text, or a list of token ids, with no chat template."""
        require_known(options, Options)
        tokens = c_tokens(self.tokenize(prompt) if isinstance(prompt, str) else prompt)
        settings = c_options(self._handle, schema, options)
        return self._reply(lib.millrace_stream_prompt, (tokens, len(tokens), ctypes.byref(settings)), schema, stream)

    def _reply(
        self, start: Callable[..., object], arguments: Sequence[object], schema: Any, streams: bool
    ) -> Reply[Any] | Stream[Any]:
        started = Handle(lib.millrace_stream_free, self._handle)
        try:
            start(self._handle, *arguments, started.out)
            pieces = Stream(started, getattr(schema, "model_validate_json", json.loads))
            return pieces if streams else pieces.reply()
        except BaseException:
            started.free()
            raise

    def embed(self, texts: str | Sequence[str], *, prompt_name: str | None = None) -> NDArray[np.float32]:
        """A unit vector for a text, or a row of one for each of several. `prompt_name` is such as "query"."""
        import numpy as np

        if isinstance(texts, str):
            return np.asarray(self.embed([texts], prompt_name=prompt_name)[0])
        prompt, array = c_text(prompt_name), c_texts(texts)
        rows = np.empty((len(array), self._info.width), np.float32)
        out = rows.ctypes
        cancellably(
            lambda cancel: lib.millrace_embed_as(self._handle, prompt, array, len(array), out, rows.size, cancel)
        )
        return rows

    def rerank(self, query: str, documents: Sequence[str]) -> NDArray[np.float32]:
        """A score for each document, in their order; the higher, the better it answers the query."""
        import numpy as np

        asked, array = c_text(query), c_texts(documents)
        scores = np.empty(len(array), np.float32)
        cancellably(lambda cancel: lib.millrace_rerank(self._handle, asked, array, len(array), scores.ctypes, cancel))
        return scores

    def tokenize(self, text: str, *, add_special: bool = True, parse_control: bool = False) -> list[int]:
        """`add_special` adds such tokens as BOS. `parse_control` reads a control token's spelling as that token."""
        data, tokens, count = text.encode(), Handle(lib.millrace_free), ctypes.c_size_t()
        flags = _c.ADD_SPECIAL * bool(add_special) | _c.PARSE_CONTROL * bool(parse_control)
        lib.millrace_tokenize(self._handle, data, len(data), flags, tokens.out, ctypes.byref(count))
        return list(ctypes.cast(tokens._as_parameter_, ctypes.POINTER(ctypes.c_int32))[: count.value])

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Control tokens are spelled out, and a part of a character becomes U+FFFD."""
        array, text, length = c_tokens(tokens), Handle(lib.millrace_free), ctypes.c_size_t()
        lib.millrace_detokenize(self._handle, array, len(array), text.out, ctypes.byref(length))
        return ctypes.string_at(text._as_parameter_, length.value).decode(errors="replace")
