#!/usr/bin/env python3
"""Stream from a server on this machine with several clients at once, and print the tokens a second of them all.

    millrace serve llama-8b.gguf -np 16 &
    serve_load.py --clients 16 --tokens 128

The rate runs from the first request to the last token, so it includes the prompts. It is the median of the rounds that
follow one for warming up. Compare it with `millrace bench MODEL -p 0 -n 128 -np 16`. Needs only the standard library.
"""

import argparse
import http.client
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Stream:
    tokens: int
    first_token_seconds: float


def stream(port: int, tokens: int, number: int) -> Stream:
    body = {
        "prompt": f"{number}:",
        "max_tokens": tokens,
        "ignore_eos": True,
        "cache_prompt": False,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Authorization": f"Bearer {os.environ.get('MILLRACE_API_KEY', '')}"}
    start = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    response = connection.getresponse()
    text = response.readline()
    first = time.perf_counter()
    text += response.read()
    connection.close()
    if response.status != 200 or not text.endswith(b"data: [DONE]\n\n"):
        raise SystemExit(f"the server answered {response.status}: {text[-300:].decode(errors='replace')}")
    usage = json.loads(text.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]
    return Stream(usage["completion_tokens"], first - start)


def wait_until_ready(port: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        except OSError:
            pass
        finally:
            connection.close()
        time.sleep(0.2)
    raise SystemExit(f"no server became ready on port {port}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--wait", type=float, default=120, help="seconds for the server to load")
    args = parser.parse_args()
    wait_until_ready(args.port, args.wait)
    rates = []
    with ThreadPoolExecutor(args.clients) as pool:
        for turn in range(args.rounds + 1):
            start = time.perf_counter()
            streams = list(pool.map(lambda number: stream(args.port, args.tokens, number), range(args.clients)))
            rates.append(sum(each.tokens for each in streams) / (time.perf_counter() - start))
            wait = statistics.median(each.first_token_seconds for each in streams)
            name = f"round {turn}" if turn else "warm-up"
            print(f"{name}: {rates[-1]:.1f} tokens/s, first token after {wait * 1000:.0f} ms")
    print(f"{args.clients} clients: {statistics.median(rates[1:]):.1f} tokens/s in all")


if __name__ == "__main__":
    main()
