"""At ten times the size, time and memory grow no faster than the job needs."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from serving import CHAT, Server, serve, twin, user

from harness import ROOT, SANITIZED, Millrace

pytestmark = pytest.mark.skipif(SANITIZED, reason="it measures time and memory")

# A child's peak memory starts at its parent's, so the parent must be a small one.
MEASURE = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))
"""
# Ten times the work, with room for a larger job's cache misses. Work that grew with the square would be a hundred.
MOST_TIME = 15


@dataclass
class Cost:
    seconds: float  # of the processor, which other tests do not disturb
    megabytes: float


def cost_of(millrace: Millrace, *arguments: object) -> Cost:
    command = [sys.executable, "-S", "-c", MEASURE, str(millrace.path), *map(str, arguments)]
    return Cost(*json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def write_lines(path: Path, count: int, words: int) -> Path:
    chance = random.Random(1)
    vocabulary = (ROOT / "docs/engine.md").read_text().split()
    path.write_text("".join(" ".join(chance.choices(vocabulary, k=words)) + "\n" for _ in range(count)))
    return path


def test_a_text_of_10_megabytes(millrace: Millrace, smollm2: str, tmp_path: Path) -> None:
    texts = [write_lines(tmp_path / f"{lines}", lines, 200) for lines in (1000, 10_000)]
    assert texts[1].stat().st_size > 10**7
    usual, large = (cost_of(millrace, "tokenize", smollm2, "-f", text) for text in texts)
    print(usual, large)
    assert large.seconds < MOST_TIME * usual.seconds
    assert large.megabytes < usual.megabytes + 100


def test_10000_texts_to_embed(millrace: Millrace, minilm: str, tmp_path: Path) -> None:
    texts = [write_lines(tmp_path / f"{lines}", lines, 3) for lines in (1000, 10_000)]
    usual, large = (cost_of(millrace, "embed", minilm, "--device", "cpu", "-t", 1, "-f", text) for text in texts)
    print(usual, large)
    assert large.seconds < MOST_TIME * usual.seconds
    assert large.megabytes < usual.megabytes + 10


def cost_so_far(server: Server) -> Cost:
    user_ticks, system_ticks = Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]
    return Cost((int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK"), server.resident_megabytes())


# A recurrent state goes back to the end of the last message when a reply comes back as other tokens.
@pytest.mark.parametrize(("shape", "readings"), [("small-llama", 1.2), ("small-granitehybrid", 2)])
def test_a_chat_of_1000_turns(millrace: Millrace, tmp_path: Path, shape: str, readings: float) -> None:
    """Each request carries the whole chat, and each token attends to it all, so a late turn may cost ten early ones."""
    messages, costs, computed = [], [], 0
    with serve(millrace, twin(tmp_path, shape), "-c", 65536, "-np", 1) as server:
        for turn in range(1001):
            if turn % 100 == 0:
                costs.append(cost_so_far(server))
            messages += user(str(turn))
            answer = server.ok(CHAT, {"messages": messages, "max_tokens": 2, "temperature": 0, "ignore_eos": True})
            messages.append(answer["choices"][0]["message"])
            usage = answer["usage"]
            computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    print(usage, computed, costs)
    assert computed < readings * usage["prompt_tokens"]
    second_hundred, last_hundred = costs[2].seconds - costs[1].seconds, costs[10].seconds - costs[9].seconds
    assert last_hundred < 10 * second_hundred
    assert costs[10].megabytes < 10 * costs[1].megabytes
