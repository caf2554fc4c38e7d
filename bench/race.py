#!/usr/bin/env python3
"""Time Millrace and llama.cpp side by side, in turns, and print Millrace's lead. Needs only numpy.

A model is a GGUF path or a twin's name (the twin is written to --twins once). A round drops its first
sample, which can hold kernel compilation, and takes the median of the rest. Each side counts at its best round, since
a cold first round can be three times slower. Figures are tokens a second.

    race.py --peer DIR --device vulkan0 llama-8b granite-h-micro -- build/bin/millrace
    race.py --peer NATIVE_BUILD --device cpu -t 2 -p 128 -n 32 llama-1b -- build/bin/millrace
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import servers
from agree import call, split_arguments

MAKE_TWIN = Path(__file__).resolve().with_name("make_twin.py")
TOKENS = 128
Pairs = dict[str, tuple[float, float]]
Loads = Callable[[int], dict[str, float]]  # times a server on a port


def name_of(row: dict[str, Any]) -> str:
    name = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
    depth = f" at depth {row['n_depth']:,}" if row["n_depth"] else ""
    return name + depth + (f", {row['n_parallel']} sequences" if row.get("n_parallel", 1) > 1 else "")


def rates(*command: object) -> dict[str, float]:
    return {name_of(row): statistics.median(row["samples_ts"][1:]) for row in json.loads(call(*command))}


def locate(model: str, twins: Path) -> Path:
    if model.endswith(".gguf"):
        return Path(model)
    path = twins / f"{model}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        subprocess.run([sys.executable, MAKE_TWIN, model, partial], check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


@dataclass(frozen=True)
class Race:
    """Each method gives Millrace's rate and the peer's in each of its tests."""

    peer: Path
    engine: list[str]
    device: str
    rounds: int = 1
    matrices: bool = True
    peer_matrices: bool = True
    flags: tuple[object, ...] = ()
    peer_flags: tuple[object, ...] = ()

    def ours(self, command: str, model: Path) -> list[object]:
        handicap = [] if self.matrices else ["--disable", "matrix"]
        return [*self.engine, command, model, "--device", self.device, *handicap, *self.flags]

    def theirs(self, tool: str, model: Path) -> list[object]:
        placement = ["-ngl", 0, "-dev", "none"] if self.device == "cpu" else ["-ngl", 999]
        plain = [] if self.peer_matrices else ["env", "GGML_VK_DISABLE_COOPMAT=1", "GGML_VK_DISABLE_COOPMAT2=1"]
        if "-ngl" in self.peer_flags:
            placement = []
        return [*plain, self.peer / "bin" / tool, "-m", model, "-fa", 1, *placement, *self.peer_flags]

    def run(self, model: Path, work: Sequence[object]) -> Pairs:
        ours: dict[str, list[float]] = defaultdict(list)
        theirs: dict[str, list[float]] = defaultdict(list)
        for _ in range(self.rounds):
            for series, command in (theirs, self.theirs("llama-bench", model)), (ours, self.ours("bench", model)):
                for test, rate in rates(*command, *work, "-o", "json").items():
                    series[test].append(rate)
        return {test: (max(ours[test]), max(theirs[test])) for test in theirs}

    def through_plugin(self, model: Path, work: Sequence[object]) -> Pairs:
        """Millrace's side is the llama-bench of $MILLRACE_LLAMA_CPP, with the plug-in that was built for it."""
        if "MILLRACE_LLAMA_CPP" not in os.environ:
            sys.exit("MILLRACE_LLAMA_CPP is not set")
        plugin = Path(self.engine[-1]).resolve().parent.parent / "lib/libggml-millrace.so"
        host = ["env", f"GGML_BACKEND_PATH={plugin}", Path(os.environ["MILLRACE_LLAMA_CPP"], "build/bin/llama-bench")]
        theirs = rates(*self.theirs("llama-bench", model), *work, "-o", "json")
        ours = rates(*host, "-m", model, "-fa", 1, "-ngl", 999, "-dev", "Millrace0", *work, "-o", "json")
        return {test: (ours[test], theirs[test]) for test in theirs}

    def batched(self, model: Path, sequences: Sequence[int]) -> Pairs:
        """The peer runs each count twice, and counts at its better."""
        counts = ",".join(map(str, sequences))
        work = ["-npp", 1, "-ntg", TOKENS, "-npl", f"{counts},{counts}", "-c", 256 * max(sequences)]
        lines = call(*self.theirs("llama-batched-bench", model), *work, "--output-format", "jsonl").splitlines()
        theirs = [json.loads(line) for line in lines if line.startswith("{")]
        ours = rates(*self.ours("bench", model), "-p", 0, "-n", TOKENS, "-np", counts, "-r", 3, "-o", "json")
        return {
            test: (rate, max(row["speed_tg"] for row in theirs if row["pl"] == count))
            for count, (test, rate) in zip(sequences, ours.items(), strict=True)
        }

    def served(self, model: Path, loads: Loads, *peer_flags: object, peer_loads: Loads | None = None) -> Pairs:
        with servers.started([*self.theirs("llama-server", model), "--no-webui", *peer_flags]) as port:
            theirs = (peer_loads or loads)(port)
        with servers.started(self.ours("serve", model)) as port:
            return {test: (rate, theirs[test]) for test, rate in loads(port).items()}


def main() -> None:
    own, named = split_arguments()
    engine = named or ["millrace"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", type=Path, required=True, help="the folder that holds bin/llama-bench")
    parser.add_argument("--device", default="vulkan0")
    parser.add_argument("--twins", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--no-matrices", action="store_true", help="both sides do without cooperative matrices")
    parser.add_argument("--rounds", type=int, default=2)
    for flag, default in (("-p", "512"), ("-n", "128"), ("-d", "0"), ("-r", "5"), ("-t", "4")):
        parser.add_argument(flag, default=default, help="as in llama-bench")
    args = parser.parse_args(own)
    if args.device == "cpu" and (args.peer / "conda-meta").exists():
        parser.error("conda-forge's llama.cpp has no AVX2, so it is no fair CPU peer: name a native build")

    work = ["-p", args.p, "-n", args.n, "-d", args.d, "-r", args.r, "-t", args.t]
    race = Race(args.peer, engine, args.device, args.rounds, not args.no_matrices, not args.no_matrices)
    print("| model | test | millrace | llama.cpp | ratio |\n|---|---|--:|--:|--:|")
    for model in args.models:
        path = locate(model, args.twins)
        name = path.stem + (", no matrices" if args.no_matrices else "")
        for test, (ours, theirs) in race.run(path, work).items():
            print(f"| {name} | {test} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
