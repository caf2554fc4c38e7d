#!/usr/bin/env python3
"""Make the table and the chart of docs/performance.md. Needs only numpy.

With an engine after --, it races llama.cpp on the named cases (all by default) and merges the figures into --results.
With none, it rewrites the page's table and docs/speed.svg from those results. The twins take 56 GB in --twins.

    scoreboard.py --peer DIR --bandwidth 3062 -- build/bin/millrace
    scoreboard.py
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import speed_chart
from agree import call, split_arguments
from make_twin import bytes_per_token
from race import Race, locate, rates
from twin_plan import attends_to_all, tensors
from twin_shapes import SHAPES

DOCS = Path(__file__).resolve().parent.parent / "docs"
TOKENS = 128


@dataclass(frozen=True)
class Case:
    label: str
    twin: str
    depth: int = 0
    sequences: int = 1
    matrices: bool = True
    device: str = "vulkan0"
    repeats: int = 5
    rounds: int = 2


@dataclass(frozen=True)
class Result:
    """Tokens a second, Millrace's and then the peer's."""

    generation: tuple[float, float]
    prompt: tuple[float, float] | None
    limit: float


TWINS = "llama-8b llama-1b qwen3-0.6b qwen3-30b-a3b qwen35-9b granite-h-micro granite-h-tiny"
CASES = {twin: Case(twin, twin) for twin in TWINS.split()} | {
    # The card lowers its clock during this long load, and takes several prompts to raise it again.
    "qwen3-30b-a3b": Case("qwen3-30b-a3b", "qwen3-30b-a3b", repeats=15, rounds=1),
    "qwen3-32b": Case("qwen3-32b", "qwen3-32b", repeats=3, rounds=1),
    "deep": Case("llama-8b at depth 8,192", "llama-8b", depth=8192),
    "deepest": Case("llama-8b at depth 65,536", "llama-8b", depth=65536, repeats=2, rounds=1),
    "four": Case("llama-8b, 4 sequences", "llama-8b", sequences=4),
    "sixteen": Case("llama-8b, 16 sequences", "llama-8b", sequences=16),
    "plain": Case("llama-8b, no matrix units", "llama-8b", matrices=False),
    "opencl": Case("llama-8b through OpenCL", "llama-8b", device="opencl0", rounds=1),
    "kompute": Case("llama-8b through Kompute", "llama-8b", device="kompute0", rounds=1),
    "webgpu": Case("llama-8b through WebGPU", "llama-8b", device="webgpu0", rounds=1),
}


def limit(case: Case, bandwidth: float) -> float:
    """The rate at which reading the weights and the attention cache would take all of `bandwidth`, in GB/s."""
    shape = SHAPES[case.twin]
    layers = sum(attends_to_all(shape, layer) for layer in range(shape.layers))
    cache = 4 * layers * shape.kv_heads * shape.head * case.depth * case.sequences
    return case.sequences * bandwidth * 1e9 / (bytes_per_token(shape, tensors(shape)) + cache)


def batched(race: Race, model: Path, sequences: int) -> tuple[float, float]:
    """The peer runs three times in one process, and counts at its best."""
    work = ["-npp", 1, "-ntg", TOKENS, "-npl", ",".join([str(sequences)] * 3), "-c", 8192, "--output-format", "jsonl"]
    lines = call(race.peer / "bin/llama-batched-bench", "-m", model, "-ngl", 999, "-fa", "on", *work).splitlines()
    theirs = max(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
    flags = ["--device", race.device, "-p", 0, "-n", TOKENS, "-np", sequences, "-o", "json"]
    return rates(*race.engine, "bench", model, *flags)[f"tg{TOKENS}@0"], theirs


def measure(case: Case, peer: Path, engine: list[str], model: Path, bandwidth: float) -> Result:
    race = Race(peer, engine, case.device, case.rounds)
    if case.sequences > 1:
        return Result(batched(race, model, case.sequences), None, limit(case, bandwidth))
    work = ["-p", "512", "-n", str(TOKENS), "-d", str(case.depth), "-r", str(case.repeats), "-t", "4"]
    found = race.run(model, work, case.matrices)
    return Result(found[f"tg{TOKENS}@{case.depth}"], found[f"pp512@{case.depth}"], limit(case, bandwidth))


def pair_cells(pair: tuple[float, float] | None) -> str:
    return f"{pair[0]:,.0f} | {pair[1]:,.0f} | **{pair[0] / pair[1]:.2f}**" if pair else " | | "


def row(name: str, result: Result) -> str:
    shares = " and ".join(f"{rate / result.limit:.0%}" for rate in result.generation)
    return f"| {CASES[name].label} | {pair_cells(result.generation)} | {shares} | {pair_cells(result.prompt)} |"


def render(results: dict[str, Result]) -> None:
    names = [name for name in CASES if name in results]
    lines = [
        "| twin | tg128 | llama.cpp | ratio | their shares of the limit | pp512 | llama.cpp | ratio |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
        *(row(name, results[name]) for name in names),
    ]
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(r"(?<=<!-- table -->\n).*(?=<!-- end -->)", "\n".join(lines) + "\n", page.read_text(), flags=re.S)
    )
    bars = [speed_chart.Bar(CASES[name].label, *results[name].generation, results[name].limit) for name in names]
    (DOCS / "speed.svg").write_text(speed_chart.draw(bars))


def main() -> None:
    own, engine = split_arguments()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peer", type=Path, help="the folder that get_peer.sh filled")
    parser.add_argument("--bandwidth", type=float, help="the card's read bandwidth in GB/s")
    parser.add_argument("--results", type=Path, default=DOCS / "speed.json")
    parser.add_argument("--twins", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args(own)
    saved = json.loads(args.results.read_text()) if args.results.exists() else {}
    results = {name: Result(**fields) for name, fields in saved.items()}
    if not engine:
        render(results)
        return
    if not args.peer or not args.bandwidth:
        parser.error("racing needs --peer and --bandwidth")

    twins = list(dict.fromkeys(CASES[name].twin for name in args.cases))
    with ThreadPoolExecutor() as pool:
        models = dict(zip(twins, pool.map(partial(locate, twins=args.twins), twins), strict=True))
    for name in args.cases:
        results[name] = measure(CASES[name], args.peer, engine, models[CASES[name].twin], args.bandwidth)
        print(row(name, results[name]), flush=True)
        lines = [f"{json.dumps(key)}: {json.dumps(asdict(value))}" for key, value in results.items()]
        args.results.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
