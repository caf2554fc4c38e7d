"""Loads the library, turns its statuses into exceptions, and owns what it hands out."""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _c

T = TypeVar("T")

# Python handles Ctrl-C only between calls into the library, so no wait is longer than this.
WAIT_SECONDS = 0.05


class Error(Exception):
    """Such as a damaged file, or a hub that cannot be reached."""


class InvalidArgument(Error, ValueError):
    """Such as an unknown device, or a prompt that is too long."""


class OutOfMemory(Error):
    """The model or its context does not fit."""


class DeviceLost(Error):
    """The model loads itself again, so the next request may succeed."""


class Busy(Error):
    """Too many requests are waiting."""


def _check(status: int) -> None:
    if status != 0:
        kind = {2: InvalidArgument, 3: OutOfMemory, 4: DeviceLost, 5: Busy}.get(status, Error)
        raise kind(lib.millrace_last_error().decode(errors="replace"))


def _load() -> ctypes.CDLL:
    if "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's layer only reorders devices, which Millrace does itself, and complains where there is no display.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    library = ctypes.CDLL(str(_c.HOME / "lib/libmillrace.so"))
    for name, (result, *arguments) in _c.FUNCTIONS.items():
        function = getattr(library, f"millrace_{name}")
        # An errcheck would get the call's handles, and its traceback would keep them alive.
        function.restype, function.argtypes = _check if result is _c.STATUS else result, arguments
    return library


lib = _load()


class _Finalizer(weakref.ref["Handle"]):
    """A weak reference whose callback is the library's function itself, to which ctypes passes the handle's pointer.

    Python drops an exception in a finalizer. So none of its code may run here, or a Ctrl-C would be lost.
    Freeing a null pointer does nothing.
    """

    _as_parameter_: ctypes.c_void_p
    free: Callable[[Any], None]
    parent: "Handle | None"

    def run_early(self) -> None:
        pointer, self._as_parameter_.value = self._as_parameter_.value, None
        self.free(pointer)
        self.parent = None


# A weak reference calls back only while it lives. Each key removes its own entry.
_finalizers: dict[weakref.ref["Handle"], _Finalizer] = {}


@atexit.register
def _free_all() -> None:
    for finalizer in reversed(list(_finalizers.values())):
        finalizer.run_early()


class Handle:
    """An object of the library, which is freed with its last reference, and before the `parent` that it needs.

    So a call that is running, or a stream that is open, keeps its model loaded.
    """

    def __init__(self, free: Callable[[Any], None], parent: "Handle | None" = None) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self.out = ctypes.byref(self._as_parameter_)
        finalizer = _Finalizer(self, free)
        finalizer._as_parameter_, finalizer.free, finalizer.parent = self._as_parameter_, free, parent
        _finalizers[weakref.ref(self, _finalizers.pop)] = finalizer
        self.free = finalizer.run_early


def interruptibly(work: Callable[[], T], cancel: Callable[[], None]) -> T:
    """Does the work on another thread, so that this one can take a Ctrl-C and cancel it."""
    results: list[T] = []
    failures: list[BaseException] = []
    done = threading.Event()

    def attempt() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            failures.append(failure)
        finally:
            done.set()

    threading.Thread(target=attempt).start()
    try:
        done.wait()
    finally:
        if not done.is_set():
            cancel()
            done.wait()
    if failures:
        raise failures.pop()
    return results.pop()


def cancellably(work: Callable[[Handle], None]) -> None:
    """The same for a call that takes a millrace_cancel."""
    cancel = Handle(lib.millrace_cancel_free)
    lib.millrace_cancel_new(cancel.out)
    interruptibly(lambda: work(cancel), lambda: lib.millrace_cancel_set(cancel))


def c_text(text: str | None) -> bytes | None:
    if text is not None and not isinstance(text, str):
        raise TypeError(f"a str was expected, not {type(text).__name__}")
    if text is not None and "\0" in text:
        raise InvalidArgument("a text holds a zero character")
    return None if text is None else text.encode()


def c_path(path: str | os.PathLike[str]) -> bytes:
    if b"\0" in (encoded := os.fsencode(path)):
        raise InvalidArgument("a path holds a zero character")
    return encoded


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def c_texts(texts: str | Sequence[str]) -> Any:
    return c_array(ctypes.c_char_p, [c_text(text) for text in ([texts] if isinstance(texts, str) else texts)])


def c_tokens(tokens: Sequence[int]) -> Any:
    array = c_array(ctypes.c_int32, tokens)
    if array[:] != list(tokens):
        raise InvalidArgument("a token's id is out of range")
    return array


def assign(options: ctypes.Structure, **values: Any) -> None:
    """Sets the fields whose values are not None. ctypes by itself would let a large number wrap around."""
    for name, value in values.items():
        if value is None:
            continue
        setattr(options, name, c_text(value) if isinstance(value, str) else value)
        stored = getattr(options, name)
        if isinstance(stored, int) and stored != value:
            raise InvalidArgument(f"{name} is {value}, which is out of range")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    kind: str
    total_memory: int
    free_memory: int
    is_default: bool


def devices() -> list[Device]:
    """The devices that a model can run on."""
    found: list[Device] = []

    def visit(pointer: Any, _: object) -> None:
        device = pointer.contents
        name, description, kind = (
            text.decode(errors="replace") for text in (device.name, device.description, device.kind)
        )
        found.append(Device(name, description, kind, device.total_memory, device.free_memory, device.is_default))

    lib.millrace_list_devices(_c.OnDevice(visit), None)
    return found


def version() -> str:
    return str(lib.millrace_version().decode())
