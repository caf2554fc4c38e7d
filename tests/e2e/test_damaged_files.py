"""Through `run`: a damaged GGUF file gets one line that names the cause, and an odd but sound one works."""

import struct
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from plain_checkpoint import write_llama

from harness import SANITIZED, Millrace

Damage = Callable[[bytes], bytes]
RUN = ["--raw", "-p", "ab c", "-n", "8", "--temp", "0", "--ignore-eos", "-t", "1", "--device", "cpu", "-q"]
UP = b"blk.0.ffn_up.weight"


def patch(mark: bytes, skip: int, layout: str, value: int) -> Damage:
    """Overwrite the number that lies `skip` bytes after `mark`."""

    def apply(data: bytes) -> bytes:
        changed = bytearray(data)
        struct.pack_into(layout, changed, data.index(mark) + len(mark) + skip, value)
        return bytes(changed)

    return apply


def swap(old: bytes, new: bytes) -> Damage:
    return lambda data: data.replace(old, new, 1)


DAMAGE: dict[str, Damage] = {
    "is empty": lambda _: b"",
    "truncated: it ends": lambda data: data[:1000],
    "past the end": lambda data: data[:-100],
    "HTML page": lambda _: b"<!DOCTYPE html><html>",
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "version 9": patch(b"GGUF", 0, "<I", 9),
    "big-endian": patch(b"GGUF", 0, ">I", 3),
    "claims 1099511627776 tensors": patch(b"GGUF", 4, "<Q", 1 << 40),
    "tokenizer.ggml.tokens": patch(b"tokenizer.ggml.tokens", 8, "<Q", 4_000_000),
    "dimension of zero": patch(UP, 12, "<Q", 0),
    "is 32 x 63, but the metadata implies 32 x 64": patch(UP, 12, "<Q", 63),
    "unknown type 77": patch(UP, 20, "<I", 77),
    "at offset 1099511627776": patch(UP, 24, "<Q", 1 << 40),
    "blk.0.ffn_up.weight is missing": swap(UP, b"blk.0.ffn_xx.weight"),
    "architecture 'guana'": swap(b"llama", b"guana"),
    "llama.block_count": patch(b"llama.block_count", 4, "<I", 4_000_000_000),
    "llama.attention.head_count": patch(b"llama.attention.head_count", 4, "<I", 0),
    "eos_token_id is 99999": patch(b"tokenizer.ggml.eos_token_id", 4, "<I", 99999),
}


@pytest.fixture(scope="module")
def sound(millrace: Millrace, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("sound")
    write_llama(folder)
    millrace("quantize", folder, folder / "model.gguf", "Q8_0")
    return folder / "model.gguf"


@pytest.mark.parametrize("cause", DAMAGE)
def test_the_cause_is_named_in_two_seconds_and_200_mb(
    millrace: Millrace, sound: Path, tmp_path: Path, cause: str
) -> None:
    (tmp_path / "file").write_bytes(DAMAGE[cause](sound.read_bytes()))
    limited = [] if SANITIZED else ["sh", "-c", 'ulimit -t 2 && ulimit -d 200000 && exec "$@"', "sh"]
    done = subprocess.run(
        [*limited, str(millrace.path), "run", "file", *RUN], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("millrace: error: ")
    assert cause in line


def with_extra_tensor(data: bytes) -> bytes:
    """An entry of 64 bytes, which keeps the alignment, of a type that Millrace does not read."""
    name = b"v.unused.by.the.text.model.bias0"
    entry = struct.pack("<Q", len(name)) + name + struct.pack("<IQIQ", 1, 1, 27, 0)
    start = data.index(b"blk.0.attn_k.weight") - 8
    return patch(b"GGUF", 4, "<Q", struct.unpack_from("<Q", data, 8)[0] + 1)(data[:start] + entry + data[start:])


@pytest.mark.parametrize(
    "change",
    [patch(b"GGUF", 0, "<I", 2), with_extra_tensor, swap(b"[PAD263]", b"[PAD262]"), lambda data: data + bytes(100)],
    ids=["version 2", "extra tensor", "duplicate token", "padding"],
)
def test_an_odd_file_with_an_odd_name_runs(millrace: Millrace, sound: Path, tmp_path: Path, change: Damage) -> None:
    path = tmp_path / "mon modèle"
    path.write_bytes(change(sound.read_bytes()))
    assert path.read_bytes() != sound.read_bytes()
    assert millrace("run", path, *RUN).stdout == millrace("run", sound, *RUN).stdout != "\n"
