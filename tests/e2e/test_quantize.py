"""`quantize`, judged by llama.cpp."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray
from plain_checkpoint import write_llama, write_safetensors

from harness import Millrace

FOUR_BITS = ["Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"]
MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", *FOUR_BITS, "Q3_K_L", "Q3_K_M", "Q2_K"]


def peer_quantize(peer: Path, source: Path, output: Path, mix: str) -> Path:
    subprocess.run(
        [peer / "bin/llama-quantize", "--allow-requantize", source, output, mix], check=True, capture_output=True
    )
    return output


def tensors(millrace: Millrace, model: Path) -> list[tuple[str, str, str]]:
    return re.findall(
        r"^  (\S+\.weight) +(\w+) +(\d+(?: x \d+)*)", millrace("inspect", model, "--tensors").stdout, re.M
    )


def values(millrace: Millrace, model: Path) -> NDArray[np.float32]:
    """Of an F32 file whose tensors need no padding, in the order of their names."""
    sizes = {name: int(np.prod([int(n) for n in shape.split(" x ")])) for name, _, shape in tensors(millrace, model)}
    data = np.frombuffer(model.read_bytes()[-4 * sum(sizes.values()) :], np.float32)
    parts = dict(zip(sizes, np.split(data, np.cumsum(list(sizes.values()))[:-1]), strict=True))
    return np.concatenate([parts[name] for name in sorted(parts)])


@pytest.fixture(scope="module")
def source(millrace: Millrace, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Rows of 256 take each type as it is, and those of 32 its stand-in."""
    folder = tmp_path_factory.mktemp("source")
    write_llama(folder, width=256, inner=32, layers=8)
    millrace("quantize", folder, folder / "f32.gguf", "f32")
    return folder / "f32.gguf"


@pytest.mark.parametrize("mix", MIXES)
def test_it_has_the_peers_types_and_no_more_error(
    millrace: Millrace, peer: Path, source: Path, tmp_path: Path, mix: str
) -> None:
    ours = tmp_path / "ours.gguf"
    millrace("quantize", source, ours, mix)
    theirs = peer_quantize(peer, source, tmp_path / "theirs.gguf", mix)
    assert sorted(tensors(millrace, ours)) == sorted(tensors(millrace, theirs))

    exact = values(millrace, source)
    errors = []
    for file in (ours, theirs):
        expanded = values(millrace, peer_quantize(peer, file, tmp_path / "wide.gguf", "F32"))
        errors.append(np.linalg.norm(expanded - exact))
    assert errors[0] <= 1.001 * errors[1]
    millrace("quantize", theirs, tmp_path / "wide.gguf", "F32")
    np.testing.assert_allclose(values(millrace, tmp_path / "wide.gguf"), expanded, atol=1e-7)


def test_the_result_does_not_depend_on_the_threads(millrace: Millrace, source: Path, tmp_path: Path) -> None:
    for threads in (1, 3):
        millrace("quantize", source, tmp_path / str(threads), "Q4_K", "-t", threads)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_rows_that_fit_no_block_stay_floats(millrace: Millrace, tmp_path: Path) -> None:
    write_llama(tmp_path, inner=40)
    millrace("quantize", tmp_path, tmp_path / "out.gguf", "Q4_K_M")
    assert ("blk.0.ffn_down.weight", "F16", "40 x 32") in tensors(millrace, tmp_path / "out.gguf")


def test_a_failure_loses_nothing_and_leaves_nothing(millrace: Millrace, tmp_path: Path) -> None:
    weights = write_llama(tmp_path)
    output = tmp_path / "out.gguf"
    millrace("quantize", tmp_path, output, "Q8_0")
    weights["model.embed_tokens.weight"][200, 3] = np.nan
    write_safetensors(tmp_path / "model.safetensors", weights)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "token_embd.weight as Q4_0: a weight is not finite" in millrace.error("quantize", tmp_path, output, "Q4_0")
    assert "choose from" in millrace.error("quantize", tmp_path, output, "Q7", status=2)
    assert "the model itself" in millrace.error("quantize", output, output, "Q4_0", status=2)
    assert "the model itself" in millrace.error("quantize", tmp_path, tmp_path / "model.safetensors", "F16", status=2)
    assert "No such file" in millrace.error("quantize", output, tmp_path / "absent/out.gguf", "F16")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
