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
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from agree import call, split_arguments

MAKE_TWIN = Path(__file__).resolve().with_name("make_twin.py")


def rates(*command: object) -> dict[str, float]:
    return {
        (f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}") + f"@{row['n_depth']}": statistics.median(
            row["samples_ts"][1:]
        )
        for row in json.loads(call(*command))
    }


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
    peer: Path
    engine: list[str]
    device: str
    rounds: int

    def run(self, model: Path, work: list[str], matrices: bool = True) -> dict[str, tuple[float, float]]:
        """Millrace's rate and the peer's in each test."""
        placement = ["-ngl", 0, "-dev", "none"] if self.device == "cpu" else ["-ngl", 999]
        plain = [] if matrices else ["env", "GGML_VK_DISABLE_COOPMAT=1", "GGML_VK_DISABLE_COOPMAT2=1"]
        handicap = [] if matrices else ["--disable", "matrix"]
        ours: dict[str, list[float]] = defaultdict(list)
        theirs: dict[str, list[float]] = defaultdict(list)
        for _ in range(self.rounds):
            for series, command in (
                (theirs, [*plain, self.peer / "bin/llama-bench", "-m", model, "-fa", 1, *placement]),
                (ours, [*self.engine, "bench", model, "--device", self.device, *handicap]),
            ):
                for test, rate in rates(*command, *work, "-o", "json").items():
                    series[test].append(rate)
        return {test: (max(ours[test]), max(theirs[test])) for test in theirs}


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
    race = Race(args.peer, engine, args.device, args.rounds)
    print("| model | test | millrace | llama.cpp | ratio |\n|---|---|--:|--:|--:|")
    for model in args.models:
        path = locate(model, args.twins)
        name = path.stem + (", no matrices" if args.no_matrices else "")
        for test, (ours, theirs) in race.run(path, work, not args.no_matrices).items():
            print(f"| {name} | {test} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
