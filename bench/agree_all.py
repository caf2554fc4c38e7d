#!/usr/bin/env python3
"""Run agree.py on whole sets of twins and on several devices, in parallel processes. Needs only numpy.

    small   every generative architecture, with small odd shapes
    types   every weight type, most as the peer's llama-quantize writes them
    wide    the timed twins at full width, with one layer of each kind, a small vocabulary and long prompts

    agree_all.py small types --peer DIR --device vulkan0 --device vulkan0,cpu -- build/bin/millrace
    agree_all.py small-gemma4 type-Q4_K wide-llama-8b --peer DIR -- build/bin/millrace

To spare a GPU host, run with --oracles DIR and no engine beforehand, and take DIR along. It also keeps the importance
matrix of type-IQ3_XXS, which only a full llama.cpp can make.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import agree
import make_twin
from twin_shapes import CODED_TYPES, DENSE, SHAPES, SMALL, Shape

AGREE = Path(agree.__file__)
TYPES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS MXFP4"
TIMED = """llama-8b llama-1b qwen3-0.6b granite-h-micro granite-h-tiny qwen3-30b-a3b qwen35-9b gemma4-26b-a4b
    gpt-oss-20b deepseek-v2-lite llama-8b-iq1_s"""


@dataclass(frozen=True)
class Twin:
    name: str
    shape: Shape
    tokens: int = agree.TOKENS
    type: str = ""  # to which the peer converts it


def typed(kind: str) -> Twin:
    # Every row is a whole number of the largest blocks, so that no tensor falls back to another type.
    shape = replace(DENSE, layers=1, ffn=256, heads=4, head=64)
    if kind in ("MXFP4", "NVFP4"):
        shape = replace(shape, experts=5, experts_used=2)
    if kind not in TYPES.split():
        # The peer cannot write these, or only slowly. Random blocks also use all of a codebook.
        return Twin(f"type-{kind}", replace(shape, weights=kind))
    return Twin(f"type-{kind}", shape, type=kind)


def wide(name: str) -> Twin:
    kinds = min(SHAPES[name].period, 2)
    shape = replace(SHAPES[name], layers=kinds, period=kinds, vocab=512, dense_layers=0)
    return Twin(f"wide-{name}", shape, 2100 if name == "llama-8b" else 530)


SETS = {
    "small": [Twin(f"small-{name}", shape) for name, shape in SMALL.items()],
    "types": [typed(kind) for kind in dict.fromkeys(TYPES.split() + CODED_TYPES)],
    "wide": [wide(name) for name in TIMED.split()],
}
TWINS = {twin.name: twin for twins in SETS.values() for twin in twins}


def importance_matrix(peer: Path, model: Path, oracles: Path) -> Path:
    kept = oracles / f"{agree.digest(model)}-imatrix.gguf"
    if not kept.exists():
        text = model.with_suffix(".txt")
        text.write_text(" ".join(map(str, range(0, 20_000, 97))))
        oracles.mkdir(parents=True, exist_ok=True)
        agree.call(peer / "bin/llama-imatrix", "-m", model, "-f", text, "-o", kept, "-c", 256, "-dev", "none")
    return kept


def write(twin: Twin, peer: Path, folder: Path, oracles: Path) -> Path:
    path = folder / f"{twin.name}.gguf"
    source = path.with_suffix(".source") if twin.type else path
    make_twin.write(source, twin.name, twin.shape)
    if twin.type:
        # llama-quantize writes MXFP4 only as part of a mix, for experts.
        kind, flags = ("MXFP4_MOE", []) if twin.type == "MXFP4" else (twin.type, ["--pure"])
        if twin.type == "IQ3_XXS":
            flags += ["--imatrix", os.path.relpath(importance_matrix(peer, source, oracles), oracles)]
        # The output records the matrix's path, which must not differ between hosts.
        command = [peer / "bin/llama-quantize", "--allow-requantize", *flags, source, path, kind]
        agree.call("env", "-C", oracles, *command)
    return path


def thread_limits(threads: int) -> dict[str, str]:
    """The peer starts a thread for each core that it sees, and these spin: several at once would take minutes."""
    return {"OMP_THREAD_LIMIT": str(threads), "MKL_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}


def main() -> None:
    own, engine = agree.split_arguments()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*SETS, *TWINS], metavar="NAME", help="a set, or one of its twins")
    parser.add_argument("--peer", type=Path, required=True, help="the folder that get_peer.sh filled")
    parser.add_argument("--device", action="append", help="may be given several times; default: cpu")
    parser.add_argument("--rows", action="append", default=[], help="as in agree.py")
    parser.add_argument("--oracles", type=Path, help="a folder that keeps the peer's results")
    parser.add_argument("--cores", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="to keep busy")
    args = parser.parse_args(own)
    if not engine and not args.oracles:
        parser.error("name the command that starts millrace after --")
    twins = list({twin.name: twin for name in args.names for twin in SETS.get(name) or [TWINS[name]]}.values())
    devices = (args.device or ["cpu"]) if engine else []
    os.environ.update(thread_limits(max(1, args.cores // len(twins))))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.cores) as pool:
        peer, oracles = args.peer.resolve(), (args.oracles or Path(scratch)).resolve()
        oracles.mkdir(parents=True, exist_ok=True)

        def run_agree(twin: Twin, model: Path, *rest: str) -> bool:
            flags = ["--peer", str(peer), "--oracles", str(oracles), "--tokens", str(twin.tokens)]
            flags += [*(f"--rows={count}" for count in args.rows), *rest]
            start = time.monotonic()
            done = subprocess.run([sys.executable, AGREE, model, *flags], capture_output=True, text=True)
            verdict = done.stdout.strip() or f"FAILED: {' '.join(rest[1:2])} {done.stderr.strip()}"
            print(f"{twin.name} ({time.monotonic() - start:.0f} s) {verdict}\n", end="", flush=True)
            return done.returncode == 0

        def prepare(twin: Twin) -> Path | None:
            model = write(twin, peer, Path(scratch), oracles)
            known = agree.oracle_path(oracles, model, twin.tokens, agree.SEED).exists()
            return model if known or run_agree(twin, model) else None

        runs, unprepared = [], 0
        for twin, model in zip(twins, pool.map(prepare, twins), strict=True):
            unprepared += model is None
            if model:
                runs += [pool.submit(run_agree, twin, model, "--device", name, "--", *engine) for name in devices]
        agreed = sum(run.result() for run in runs)
    print(f"{agreed} of {len(twins) * len(devices)} agree" if engine else f"the oracles are in {oracles}")
    sys.exit(unprepared > 0 or agreed < len(runs))


if __name__ == "__main__":
    main()
