#!/usr/bin/env python3
"""Race llama.cpp on every kind of work, and print the worst ratio first. Needs only numpy.

With an engine after --, it runs the named cases (all by default) and writes their figures to --results. With none, it
rewrites the table of docs/performance.md and docs/speed.svg from those results. A case's twin is written to --twins
while the case before it runs, and deleted after its last case; the largest takes 20 GB.

    scoreboard.py --peer DIR -- build/bin/millrace
    scoreboard.py --peer DIR --cases llama-8b server -- build/bin/millrace
    scoreboard.py
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import image_twin
import serve_load
import servers
import speed_chart
from agree import split_arguments
from race import TOKENS, Pairs, Race, locate
from twin_shapes import SHAPES

DOCS = Path(__file__).resolve().parent.parent / "docs"
DEEP = 16384
Work = Callable[[Race, Path], Pairs]


def bench(prompts: str = "512", depths: str = "0", tokens: int = TOKENS, repeats: int = 4) -> Work:
    return lambda race, model: race.run(model, ["-p", prompts, "-n", tokens, "-d", depths, "-r", repeats])


def batched(*sequences: int) -> Work:
    return lambda race, model: race.batched(model, sequences)


def replies(port: int, **always: object) -> dict[str, float]:
    def rate(clients: int, **fields: object) -> float:
        return serve_load.rate(partial(serve_load.stream, port, tokens=TOKENS, fields=fields | always), clients, 2)

    text = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    return {
        "16 clients": rate(16, ignore_eos=True),
        "1 client": rate(1, ignore_eos=True),
        "1 client, repeat penalty": rate(1, ignore_eos=True, repeat_penalty=1.1),
        "1 client, JSON schema": rate(1, json_schema=text),
    }


def served_replies(race: Race, model: Path) -> Pairs:
    """The peer fails a reply that is not UTF-8, so it is kept from a twin's tokens for bytes beyond ASCII."""
    in_ascii = partial(replies, logit_bias=[[byte, False] for byte in range(128, 256)])
    return race.served(model, replies, "-np", 16, "-c", 8192, peer_loads=in_ascii)


def embeddings(port: int) -> dict[str, float]:
    def send(count: int, length: int, _client: int) -> int:
        texts = [f"{index} {time.monotonic()} ".ljust(length, "x") for index in range(count)]
        return int(servers.post(port, "/v1/embeddings", {"input": texts})["usage"]["prompt_tokens"])

    return {
        "128 texts of 128 tokens": serve_load.rate(partial(send, 128, 128), 1, 2),
        "1 text of 32 tokens": serve_load.rate(partial(send, 1, 32), 1, 20),
    }


def pictures(race: Race, model: Path) -> Pairs:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--mmproj", Path(folder, "mmproj.gguf"), "-c", 8192)
        image_twin.write_encoder(flags[1], SHAPES[model.stem].width)
        return replace(race, flags=flags).served(model, image_twin.pictures_a_minute, *flags)


@dataclass(frozen=True)
class Case:
    twin: str
    work: Work = field(default_factory=bench)
    remark: str = ""
    changes: dict[str, Any] = field(default_factory=dict)  # to the Race


def with_experts_on_cpu(twin: str, prompts: str) -> Case:
    """Only prefill, which both do on the GPU: the usual peer's CPU code is slow."""
    peer_flags = ("-ncmoe", 999, "-mmp", 0, "-ub", 4096, "-b", 4096)
    return Case(
        twin, bench(prompts, tokens=0, repeats=3), "experts in RAM", {"flags": ("-cmoe",), "peer_flags": peer_flags}
    )


def in_12_gib(twin: str, *peer_flags: object) -> Case:
    changes = {"flags": ("--gpu-memory", "12G"), "peer_flags": (*peer_flags, "-mmp", 0, "-ub", 2048)}
    return Case(twin, bench("2048", tokens=0, repeats=3), "in 12 GiB", changes)


PUBLISHED = {twin: shape for twin, shape in SHAPES.items() if not twin.startswith("small-") and not shape.mtp}
CASES = (
    # The deep context comes first, and so wakes the card for the short tests.
    {
        twin: Case(twin, bench(depths=f"{min(DEEP, shape.context - 640)},0", repeats=2))
        for twin, shape in PUBLISHED.items()
    }
    | {
        "llama-8b": Case("llama-8b", bench("48,200,512", repeats=9)),
        "llama-8b-deep": Case("llama-8b", bench(depths="8192", repeats=2)),
        "llama-8b-deepest": Case("llama-8b", bench(depths="65536", repeats=2)),
        "gemma4-26b-a4b": Case("gemma4-26b-a4b", bench(depths="32768,0", repeats=2)),
        "qwen35-35b-a3b": Case("qwen35-35b-a3b", bench(depths="32768,0", repeats=2)),
        "batches": Case("llama-8b", batched(4, 8, 16, 32, 64)),
        "moe-batches": Case("qwen3-30b-a3b", batched(16)),
        "plain": Case("llama-8b", remark="no matrix units", changes={"matrices": False, "peer_matrices": False}),
        "opencl": Case("llama-8b", remark="OpenCL", changes={"device": "opencl0"}),
        "kompute": Case("llama-8b", remark="Kompute", changes={"device": "kompute0"}),
        "webgpu": Case("llama-8b", remark="WebGPU", changes={"device": "webgpu0", "peer_matrices": False}),
        "server": Case("llama-8b", served_replies, "server"),
        # A card lowers its clock during a long load, and llama-bench does not wait for it to rise.
        "plug-in": Case("llama-8b", lambda race, model: race.through_plugin(model, ["-p", 512, "-r", 15]), "plug-in"),
        "pictures": Case("qwen35-9b", pictures, "server"),
        "embeddings": Case(
            "qwen3-0.6b",
            lambda race, model: race.served(model, embeddings, "--embeddings", "-np", 16, "-c", 8192, "-ub", 2048),
            "embeddings",
            {"flags": ("--pooling", "last"), "peer_flags": ("--pooling", "last")},
        ),
        "qwen3-30b-a3b-ram": with_experts_on_cpu("qwen3-30b-a3b", "512,2048,8192"),
        "gpt-oss-20b-ram": with_experts_on_cpu("gpt-oss-20b", "2048"),
        "qwen35-35b-a3b-ram": with_experts_on_cpu("qwen35-35b-a3b", "2048"),
        # The peer's layers are the most with which it keeps within that memory.
        "qwen3-30b-a3b-12g": in_12_gib("qwen3-30b-a3b", "-ncmoe", 21),
        "qwen3-32b-12g": in_12_gib("qwen3-32b", "-ngl", 34),
    }
)
CHARTED = [
    "llama-8b: tg128",
    "llama-8b: tg128, 16 sequences",
    "llama-8b: pp48",
    "llama-8b: pp512",
    "llama-8b, OpenCL: pp512",
    "gpt-oss-20b: tg128",
    "qwen35-35b-a3b: pp512",
    "qwen35-35b-a3b: pp512 at depth 32,768",
    "gemma4-26b-a4b: pp512 at depth 32,768",
    "qwen3-30b-a3b, experts in RAM: pp8192",
]


def table(results: Pairs) -> str:
    rows = sorted(results.items(), key=lambda row: row[1][0] / row[1][1])
    lines = [
        f"| {name.replace(': ', ' | ')} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |"
        for name, (ours, theirs) in rows
    ]
    return "\n".join(["| twin | test | Millrace | llama.cpp | ratio |", "|---|---|--:|--:|--:|", *lines, ""])


def render(results: Pairs) -> None:
    page = DOCS / "performance.md"
    page.write_text(re.sub(r"(?<=<!-- table -->\n).*(?=<!-- end -->)", table(results), page.read_text(), flags=re.S))
    bars = [speed_chart.Bar(name, *results[name]) for name in CHARTED if name in results]
    (DOCS / "speed.svg").write_text(speed_chart.draw(bars))


def race_all(race: Race, cases: list[Case], folder: Path, saved: Path) -> Pairs:
    results: Pairs = {}
    twins = list(dict.fromkeys(case.twin for case in cases))
    kept = {twin for twin in twins if (folder / f"{twin}.gguf").exists()}
    with ThreadPoolExecutor(1) as writer:
        coming = writer.submit(locate, twins[0], folder)
        for twin, following in zip(twins, [*twins[1:], twins[-1]], strict=True):
            model, coming = coming.result(), writer.submit(locate, following, folder)
            for case in (case for case in cases if case.twin == twin):
                label, start = ", ".join(filter(None, [twin, case.remark])), time.monotonic()
                try:
                    found = case.work(replace(race, **case.changes), model)
                except SystemExit as failure:
                    print(f"{label}: {failure}", file=sys.stderr, flush=True)
                    continue
                results |= {
                    f"{label}: {test}": (round(ours, 1), round(theirs, 1)) for test, (ours, theirs) in found.items()
                }
                print(f"{label} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
                saved.write_text(
                    "{\n" + ",\n".join(f'"{name}": {list(pair)}' for name, pair in results.items()) + "\n}\n"
                )
            if twin not in kept:
                writer.submit(model.unlink)
    return results


def main() -> None:
    own, engine = split_arguments()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peer", type=Path, help="the folder that get_peer.sh filled")
    parser.add_argument("--results", type=Path, default=DOCS / "speed.json")
    parser.add_argument("--twins", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args(own)
    if not engine:
        render(json.loads(args.results.read_text()))
    elif not args.peer:
        parser.error("racing needs --peer")
    else:
        cases = [CASES[name] for name in args.cases]
        print(table(race_all(Race(args.peer, engine, "vulkan0"), cases, args.twins, args.results)), end="")


if __name__ == "__main__":
    main()
