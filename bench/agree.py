#!/usr/bin/env python3
"""Is Millrace as accurate as llama.cpp on this model? Needs only numpy.

The oracle is llama.cpp on an F32 expansion of the same weights (4 bytes a parameter of scratch disk).
An engine's error at a position is |logits - oracle| / |oracle|. Three figures are judged: the median position,
the worst position, and the worst vocabulary entry. Millrace passes when all its logits are finite and
  - on the model as it is, as one prompt and token by token, they are at most 1.25, 2 and 2 times those of
    the peer's own CPU decoding (or under the floors), and
  - on the F32 expansion they are under the floors, 0.005, 0.01 and 0.01, which leaves a wrong formula no room.
Rounding can send a token to another expert, so a model with experts runs five prompts and a position counts at its
best. With int8 activations, keep the sum of the rounded values: the unrounded sum is up to 2.5 times less accurate,
and fails. The floors were set on twins. One token losing one expert, or a wrong epsilon, can pass: operator tests must
catch those.

    agree.py --peer DIR --device vulkan0 MODEL.gguf -- build/bin/millrace

The oracle is slow CPU work. To spare a GPU host, run with --oracles DIR and no engine beforehand, and take DIR along.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

SLACK, FLOOR = np.array([1.25, 2, 2]), np.array([0.005, 0.01, 0.01])
EXPERT_PROMPTS = 5
TOKENS, SEED = 70, 1


def call(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed ({done.returncode}): {done.stderr.strip()[-300:]}")
    return done.stdout


def has_experts(model: Path) -> bool:
    with open(model, "rb") as file:
        return b"ffn_gate_inp" in file.read(32 << 20)


def errors(logits: np.ndarray, oracle: np.ndarray) -> np.ndarray:
    """Median position, worst position and worst vocabulary entry, of arrays [prompt, position, vocabulary]."""
    by_position = np.linalg.norm(logits - oracle, axis=2) / np.linalg.norm(oracle, axis=2)
    by_entry = np.median(np.abs(logits - oracle), axis=(0, 1)) / np.sqrt(np.mean(oracle**2))
    return np.array([np.median(by_position), by_position.min(axis=0).max(), by_entry.max()])


def show(figures: np.ndarray) -> str:
    return "/".join(f"{figure:.4f}" for figure in figures)


def digest(model: Path) -> str:
    with open(model, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def split_arguments() -> tuple[list[str], list[str]]:
    """This script's own arguments, and the command that starts millrace, which follows `--`."""
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return sys.argv[1:split], sys.argv[split + 1 :]


def expand(peer: Path, model: Path, wide: Path) -> None:
    call(peer / "bin/llama-quantize", "--allow-requantize", "--pure", model, wide, "F32")


def oracle_path(folder: Path, model: Path, tokens: int, seed: int) -> Path:
    return folder / f"{digest(model)}-{tokens}-{seed}.npz"


def save_oracle(peer: Path, model: Path, wide: Path, tokens: int, seed: int, kept: Path) -> None:
    ids, raw = wide.with_name("ids.txt"), wide.with_name("peer.bin")

    def logits(file: Path, prompt: np.ndarray, batch: int, mode: str) -> np.ndarray:
        np.savetxt(ids, prompt, fmt="%d")
        call(peer / "bin/peer-logits", file, ids, raw, batch, mode)
        return np.fromfile(raw, "<f4").reshape(len(prompt), -1)

    vocabulary = logits(model, np.array([0]), 1, "cpu").size
    count = EXPERT_PROMPTS if has_experts(model) else 1
    prompts = np.random.default_rng(seed).integers(0, vocabulary, (count, tokens))
    prompts[:, tokens // 2] = vocabulary - 1
    oracle = np.stack([logits(wide, prompt, tokens, "exact") for prompt in prompts])
    theirs = errors(np.stack([logits(model, prompt, 1, "cpu") for prompt in prompts]), oracle)
    kept.parent.mkdir(parents=True, exist_ok=True)
    partial = kept.with_suffix(".partial.npz")
    np.savez(partial, prompts=prompts, oracle=oracle, theirs=theirs)
    partial.rename(kept)


def judge(
    command: Sequence[object],
    device: str,
    model: Path,
    wide: Path,
    kept: Path,
    brief: bool = False,
    rows: Sequence[int] = (),
) -> tuple[bool, str]:
    """Whether the engine agrees with the oracle in `kept`, and the figures. Scratch files go beside `wide`.

    With `brief`, it stops at the first trial that disagrees. Each of `rows` is a further trial, in steps of that size.
    """
    ids, npy = wide.with_name("ids.txt"), wide.with_name("ours.npy")

    def engine(file: Path, prompt: np.ndarray, batch: int) -> np.ndarray:
        np.savetxt(ids, prompt, fmt="%d")
        npy.unlink(missing_ok=True)
        call(*command, "logits", file, "--device", device, "--tokens", ids, "-b", batch, "-o", npy)
        return np.asarray(np.load(npy))

    with np.load(kept) as saved:
        prompts, oracle, theirs = saved["prompts"], saved["oracle"], saved["theirs"]
    allowed = np.maximum(SLACK * theirs, FLOOR)
    passed, summary = True, [f"peer {show(theirs)}"]
    trials = [("prompt", model, prompts.shape[1], allowed), ("decode", model, 1, allowed), ("f32", wide, 17, FLOOR)]
    trials += [(f"{count} rows", model, count, allowed) for count in rows]
    for label, file, batch, limits in trials:
        logits = np.stack([engine(file, prompt, batch) for prompt in prompts])
        ours = errors(logits, oracle)
        passed &= bool(np.isfinite(logits).all() and (ours <= limits).all())
        summary.append(f"{label} {show(ours)}")
        if brief and not passed:
            break
    return passed, ", ".join(summary)


def main() -> None:
    own, command = split_arguments()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="the folder that get_peer.sh filled")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--rows", type=int, action="append", default=[], help="also judge steps of so many rows")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--oracles", type=Path, help="a folder that keeps the peer's results")
    args = parser.parse_args(own)
    if not command and not args.oracles:
        parser.error("name the command that starts millrace after --")

    with tempfile.TemporaryDirectory() as scratch:
        wide = Path(scratch, "f32.gguf")
        expand(args.peer, args.model, wide)
        kept = oracle_path(args.oracles or Path(scratch), args.model, args.tokens, args.seed)
        if not kept.exists():
            save_oracle(args.peer, args.model, wide, args.tokens, args.seed, kept)
        if not command:
            print(f"nothing judged; the oracle is in {kept}")
            return
        passed, summary = judge(command, args.device, args.model, wide, kept, rows=args.rows)
    print("agrees:" if passed else "DISAGREES:", args.device, "median/worst position/worst entry:", summary)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
