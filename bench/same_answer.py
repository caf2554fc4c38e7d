#!/usr/bin/env python3
"""Does a request get the same tokens and log-probabilities alone, in a crowd, from the cache and with each drafter?

    same_answer.py MODEL.gguf --draft SMALL.gguf -- build/bin/millrace serve --device vulkan0 --deterministic

The requests are greedy or seeded, share prefixes, and repeat themselves so that drafts are accepted. Needs only the
standard library.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import servers

Body = dict[str, object]


def varied_requests(count: int, longest: int) -> list[Body]:
    dice = random.Random(1)
    openings = [dice.choices(range(256), k=longest) for _ in range(3)]
    requests: list[Body] = []
    for index in range(count):
        prompt = dice.choice(openings) + dice.choices(range(256), k=dice.randint(1, longest))
        body: Body = {"prompt": prompt, "n_predict": dice.randint(1, 24), "seed": index, "temperature": index % 3}
        if index % 2 == 0:
            body["logit_bias"] = [[97, 40], [98, 38]]
        if index % 5 == 0:
            body["repeat_penalty"] = 1.2
        if index % 4 == 1:
            # The seed's noise then decides most draws, so that even a drafter with random weights is often right.
            body |= {"temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}
        requests.append(body | {"ignore_eos": True, "n_probs": 2 * (index % 4 > 0), "return_tokens": True})
    return requests


def differences(serve: Sequence[object], drafters: list[list[object]], requests: list[Body]) -> dict[str, int]:
    """For each way of asking, how many answers differ from those that are given alone and with no drafter."""

    def answers(port: int, clients: int, cached: bool) -> list[Any]:
        with ThreadPoolExecutor(clients) as pool:
            bodies = [body | {"cache_prompt": cached} for body in requests]
            replies = pool.map(lambda body: servers.post(port, "/completion", body), bodies)
            return [(reply["tokens"], reply.get("completion_probabilities")) for reply in replies]

    with servers.started([*serve, "--spec-type", "none"]) as port:
        expected = answers(port, 1, False)
    found = {}
    for flags in drafters:
        with servers.started([*serve, *flags]) as port:
            for way, clients in ("in a crowd", 16), ("alone, from the cache", 1):
                given = answers(port, clients, True)
                name = " ".join(map(str, flags)) or "the default drafters"
                found[f"{name}, {way}"] = sum(a != b for a, b in zip(given, expected, strict=True))
    return found


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a small model with the same vocabulary")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--longest", type=int, default=150, help="tokens in each half of a prompt")
    args = parser.parse_args(sys.argv[1:split])
    drafters: list[list[object]] = [[], ["-md", args.draft]] if args.draft else [[]]
    serve = [*(sys.argv[split + 1 :] or ["millrace", "serve"]), args.model]
    found = differences(serve, drafters, varied_requests(args.requests, args.longest))
    for way, count in found.items():
        print(f"{args.model}, {way}: {count} of {args.requests} differ")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
