"""Write requests into the folder that the argument names, each after a byte that chooses what reads it."""

import json
import sys
from pathlib import Path

SCHEMAS: list[object] = [
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 120, "multipleOf": 7},
    {"type": ["number", "null"], "exclusiveMinimum": 0.25, "maximum": 1e9},
    {"type": "string", "pattern": r"^(?:a|[^b-d\s]{2,3})+\d?\u00e9$|x.*", "minLength": 2, "maxLength": 40},
    {"type": "string", "format": "date-time"},
    {"prefixItems": [{"const": {"a": [1]}}], "items": {"$ref": "#/$defs/a"}, "minItems": 2, "$defs": {"a": {}}},
    {"items": {"enum": [1, "a", None]}, "uniqueItems": True, "maxItems": 2},
    {"properties": {"a": {"anyOf": [{"$ref": "#"}, True]}}, "required": ["a"], "additionalProperties": {}},
    {"oneOf": [{"type": "string"}, {"allOf": [{"type": "object"}], "propertyNames": {"maxLength": 2}}]},
]
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": [{"type": "text", "text": "b"}]}]
CHAT: dict[str, object] = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 20}
SAMPLING: dict[str, object] = {"seed": 1, "n": 2, "stop": ["a"], "logit_bias": {"5": -1}, "top_p": 0.5, "stream": True}
OLDER = [{"role": "assistant", "function_call": CALL["function"], "refusal": "a"}, {"role": "function", "name": "f"}]
TOOLS = [{"type": "function", "function": {"name": name, "description": None}} for name in "fg"]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
HINTS = {"prediction": {}, "verbosity": "medium", "modalities": ["text"], "stream_options": {"include_usage": True}}

seeds = [
    "c" + json.dumps({"prompt": None, "best_of": 3, "max_tokens": 0, "echo": True}),
    "1" + json.dumps({"messages": OLDER, "functions": [{"name": "f"}], "function_call": {"name": "f"}}),
    "1" + json.dumps(CHAT | HINTS | {"tools": TOOLS, "tool_choice": ALLOWED}),
    "c" + json.dumps(SAMPLING | {"prompt": ["a", [1, 2]], "logprobs": 2, "echo": False}),
    "e" + json.dumps({"input": ["a"], "encoding_format": "base64", "dimensions": 8}),
    "0" + json.dumps(SAMPLING | {"messages": HISTORY, "chat_template_kwargs": {"a": 1}, "reasoning_effort": "none"}),
]
for schema in SCHEMAS:
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    seeds.append("2" + json.dumps(CHAT | {"response_format": form}))
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"properties": {"p": schema}}}}
    seeds += [f"{dialect}" + json.dumps(CHAT | {"tools": [tool], "tool_choice": "required"}) for dialect in range(7)]
for number, seed in enumerate(seeds):
    Path(sys.argv[1], str(number)).write_text(seed)
