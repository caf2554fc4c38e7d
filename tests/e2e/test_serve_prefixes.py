"""What an agent's next request finds in the prefix cache, under a template that drops old reasoning."""

from pathlib import Path
from typing import Any

import pytest
from serving import CHAT, serve, twin, user

from harness import Millrace

DROPS_OLD_REASONING = """\
{% if tools %}<|im_start|>system
Call a function as <tool_call>{"name": ..., "arguments": ...}</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% set last = namespace(query=0) %}
{% for message in messages %}{% if message.role == 'user' %}{% set last.query = loop.index %}{% endif %}{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == 'assistant' and loop.index > last.query %}
<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
<|im_start|>assistant
"""
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


@pytest.fixture(params=["own", "Qwen3.5-4B"])
def template(request: pytest.FixtureRequest, tmp_path: Path) -> Path:
    if request.param != "own":
        return Path(request.getfixturevalue("cases")) / f"templates/{request.param}.jinja"
    (tmp_path / "template.jinja").write_text(DROPS_OLD_REASONING)
    return tmp_path / "template.jinja"


def tool_step(number: int) -> list[Any]:
    call = {"id": f"call{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "reasoning_content": f"Step {number}. " * 10, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"call{number}", "content": f"Line {number}. " * 10},
    ]


@pytest.mark.parametrize("shape", ["small-llama", "small-granitehybrid"])
def test_after_twelve_tool_steps_a_new_turn_reuses_all_up_to_the_last_one(
    millrace: Millrace, tmp_path: Path, template: Path, shape: str
) -> None:
    with serve(millrace, twin(tmp_path, shape), "-c", 8192, "--chat-template-file", template) as server:

        def ask(messages: list[Any]) -> tuple[int, int]:
            """The prompt's tokens, and those of them that were cached."""
            usage = server.ok(CHAT, {"messages": messages, "tools": TOOLS, "max_tokens": 4})["usage"]
            return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

        # The twin has a token for each byte.
        opening = len("<|im_end|>\nassistant\n<think>\n")
        chat = [{"role": "system", "content": "Be brief. " * 30}, *user("Find a fault. " * 30)]
        first, _ = ask(chat)
        before = first
        for number in range(12):
            chat += tool_step(number)
            length, cached = ask(chat)
            assert cached >= before - opening
            before = length
        length, cached = ask([*chat, {"role": "assistant", "content": "Done."}, *user("Now mend it.")])
        assert first - opening <= cached < first + opening, "the steps lost their reasoning, and all before them stays"


@pytest.mark.parametrize("shape", ["small-llama", "small-granitehybrid"])
def test_more_chats_than_sequences_take_turns_and_keep_their_prefixes(
    millrace: Millrace, tmp_path: Path, shape: str
) -> None:
    with serve(millrace, twin(tmp_path, shape), "-c", 16384, "-np", 4) as server:
        for turn in range(2):
            for chat in range(24):
                prompt = f"Chat {chat}. " * 30 + "And then? " * turn
                usage = server.ok("/v1/completions", {"prompt": prompt, "max_tokens": 2})["usage"]
                assert turn == 0 or usage["prompt_tokens_details"]["cached_tokens"] >= 0.9 * usage["prompt_tokens"]
