"""The template interpreter against jinja2, set up as transformers sets it up."""

import json
import subprocess
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest

from harness import PROGRAM, ROOT

HERE = Path(__file__).parent
PUBLISHED = sorted((ROOT.parent / "shared/cases/templates").glob("*.jinja"))
Variables = dict[str, Any]


class Generation(jinja2.ext.Extension):
    """The tag with which transformers marks the assistant's text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[Generation, jinja2.ext.loopcontrols],
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def reference(source: str, variables: Variables) -> str | None:
    try:
        return compiled(source).render(variables)
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, SyntaxError):
        return None


def compare(jobs: list[tuple[str, Variables]]) -> int:
    """Each job gives jinja2's text, or fails where jinja2 does. Returns how many gave text."""
    request = json.dumps([{"template": source, "variables": variables} for source, variables in jobs])
    run = subprocess.run(
        [PROGRAM.with_name("render_templates")],
        input=request.encode(),
        capture_output=True,
        check=True,
    )
    outcomes = json.loads(run.stdout)
    for (source, variables), outcome in zip(jobs, outcomes, strict=True):
        assert outcome.get("text") == reference(source, variables), (
            source[:300],
            outcome.get("error"),
        )
    return sum("text" in outcome for outcome in outcomes)


def test_the_language() -> None:
    people = [
        {"name": "Bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 20, "pet": {}},
    ]
    variables = {
        "text": "héllo wörld",
        "numbers": [3, 1, 4, 1, 5],
        "map": {"b": [1.5, None], "a": "é"},
        "people": people,
    }
    lines = (HERE / "template_snippets.txt").read_text(encoding="utf-8").splitlines()
    sources = [line.replace("⏎", ending).replace("⇥", "\t") for line in lines for ending in ("\n", "\r\n")]
    assert compare([(source, variables) for source in sources]) > 80


def tool(name: str, required: list[str], **properties: Variables) -> Variables:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Does <{name}> & 'more'",
            "parameters": parameters,
        },
    }


TOOLS = [
    tool(
        "weather",
        ["city"],
        city={"type": "string", "description": "Où?"},
        unit={"type": "string", "enum": ["C", "F"], "default": "C"},
    ),
    tool(
        "plan",
        [],
        stops={
            "type": "array",
            "description": "All",
            "items": {"type": "object", "properties": {"at": {"type": "number"}}},
        },
        tags={"type": "array", "items": {"type": "string"}, "nullable": True},
        when={
            "type": "object",
            "properties": {"day": {"type": "integer", "minimum": 1}},
            "required": ["day"],
        },
        fast={"type": "boolean", "default": False},
    ),
]


def call(name: str, arguments: object) -> Variables:
    return {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def chats() -> list[list[Variables]]:
    user = {"role": "user", "content": ' Héllo "世界"\n'}
    system = {"role": "system", "content": "Be brief. /no_think"}
    result = {
        "role": "tool",
        "tool_call_id": "call00001",
        "name": "weather",
        "content": '{"degrees": 21.5}',
    }
    weather = call("weather", {"city": "Zürich"})
    plan = call("plan", {"stops": [{"at": 1.5}], "fast": True, "when": None})
    return [
        [user],
        [system, user],
        [
            system,
            user,
            {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi"},
            user,
        ],
        [
            user,
            {
                "role": "assistant",
                "content": "Hi",
                "reasoning_content": "Hm.",
                "thinking": "Hm.",
            },
        ],
        [user, {"role": "assistant", "content": "", "tool_calls": [weather]}, result],
        [
            user,
            {"role": "assistant", "content": None, "tool_calls": [weather, plan]},
            result,
            result,
        ],
        [
            user,
            {"role": "assistant", "tool_calls": [call("plan", "{}")]},
            result,
            {"role": "assistant", "content": "Ok"},
            user,
        ],
        [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "a"},
                    {"type": "text", "text": "b"},
                ],
            }
        ],
    ]


def compare_published(path: Path) -> int:
    source = path.read_text(encoding="utf-8")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    settings: list[Variables] = [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "enable_thinking": True},
        {
            "add_generation_prompt": True,
            "enable_thinking": False,
            "reasoning_effort": "low",
        },
    ]
    offers: list[Variables] = [{}, {"tools": None}, {"tools": TOOLS}]
    return compare(
        [
            (source, tokens | more | offer | {"messages": chat})
            for chat in chats()
            for offer in offers
            for more in settings
        ]
    )


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template(path: Path) -> None:
    assert compare_published(path) >= 12
