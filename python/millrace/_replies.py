"""A reply, piece by piece or whole."""

import ctypes
import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from . import _c
from ._library import WAIT_SECONDS, Error, Handle, lib

T = TypeVar("T")
FinishReason = Literal["stop", "length", "tool_calls"]
FINISH_REASONS: dict[int, FinishReason] = {1: "stop", 2: "stop", 3: "length", 4: "length", 5: "tool_calls"}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    token: int
    logprob: float
    likeliest: dict[int, float]
    """The log-probabilities of the likeliest tokens in its place, by their ids, the likeliest first."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(slots=True)
class Piece:
    """One thing that happened in a reply. The last has `finish_reason` and `usage`. It prints as its text."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Reply(Generic[T]):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    """"length" if `max_tokens` or the context cut the reply short, and None if its stream was closed."""
    usage: Usage | None
    _parse: Callable[[str], T] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def parsed(self) -> T:
        """The text as an instance of the schema's class, or else as plain JSON."""
        if self.finish_reason != "stop":
            raise Error(f"the reply has no whole answer to parse, as its finish_reason is {self.finish_reason!r}")
        return self._parse(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """For the history of the next call, in OpenAI's form."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


def piece_of(event: _c.Event) -> Piece:
    kind = event.kind
    if kind == _c.TOOL_CALL:
        call = event.call
        return Piece(tool_call=ToolCall(call.id.decode(), call.name.decode(), json.loads(call.arguments)))
    if kind == _c.LOGPROBS:
        likeliest = {entry.token: entry.logprob for entry in event.likeliest[: event.likeliest_count]}
        return Piece(logprob=Logprob(event.chosen.token, event.chosen.logprob, likeliest))
    if kind == _c.FINISH:
        usage = Usage(event.prompt_tokens, event.cached_tokens, event.generated_tokens, event.reasoning_tokens)
        return Piece(finish_reason=FINISH_REASONS[event.finish], usage=usage)
    text = ctypes.string_at(event.text, event.length).decode()
    return Piece(reasoning=text) if kind == _c.REASONING else Piece(text)


def pieces_of(stream: Handle, seen: list[Piece]) -> Generator[Piece, None, None]:
    event = ctypes.POINTER(_c.Event)()
    out = ctypes.byref(event)
    while not seen or not seen[-1].finish_reason:
        lib.millrace_stream_next(stream, WAIT_SECONDS, out)
        if event:
            seen.append(piece_of(event.contents))
            yield seen[-1]


class Stream(Iterator[Piece], Generic[T]):
    """A reply's pieces as they come. Closing it, or dropping it, cancels the reply."""

    def __init__(self, stream: Handle, parse: Callable[[str], T]) -> None:
        self._stream = stream
        self._seen: list[Piece] = []
        self._pieces = pieces_of(stream, self._seen)
        self._parse = parse

    def __next__(self) -> Piece:
        try:
            return next(self._pieces)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Stream[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pieces.close()
        self._stream.free()

    def reply(self) -> Reply[T]:
        """Waits for the pieces that are left, and sums all of them."""
        for _ in self:
            pass
        last = self._seen[-1] if self._seen else Piece()
        return Reply(
            "".join(piece.text for piece in self._seen),
            "".join(piece.reasoning for piece in self._seen),
            [piece.tool_call for piece in self._seen if piece.tool_call],
            [piece.logprob for piece in self._seen if piece.logprob],
            last.finish_reason,
            last.usage,
            self._parse,
        )
