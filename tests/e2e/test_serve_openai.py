"""OpenAI's own client against the server."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema
import openai
import pytest
from schemas import MODELS, SCHEMAS, Cat, Schema, record, string
from serving import CHAT, COMPLETIONS, TOOLS_TEMPLATE, Server, serve, twin, user

from harness import Millrace

QUESTION = user("What is the capital of France?")
WEATHER: Any = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather", "parameters": record(city=string(maxLength=12))},
}


@pytest.fixture(scope="module")
def real(millrace: Millrace, smollm2: str) -> Iterator[Server]:
    with serve(millrace, smollm2, "-c", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def noise(millrace: Millrace, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with serve(millrace, twin(tmp_path_factory.mktemp("twin")), "--chat-template-file", TOOLS_TEMPLATE) as server:
        yield server


def test_a_real_model_chats_streams_and_completes(real: Server, smollm2: str) -> None:
    client = real.client()
    assert [model.id for model in client.models.list()] == [client.models.retrieve(smollm2).id] == [smollm2]
    options: Any = {"model": "any", "temperature": 0, "max_completion_tokens": 12}
    whole = client.chat.completions.create(messages=QUESTION, **options)
    assert "Paris" in whole.choices[0].message.content
    parts = user([{"type": "text", "text": QUESTION[0]["content"]}])  # type: ignore[arg-type]
    chunks = list(
        client.chat.completions.create(messages=parts, stream=True, stream_options={"include_usage": True}, **options)
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    text = client.completions.create(model="any", prompt="1, 2, 3, 4,", temperature=0, stop=[" 7"], echo=True)
    assert (text.choices[0].text, text.choices[0].finish_reason) == ("1, 2, 3, 4, 5, 6,", "stop")
    assert "France" not in real.log.read_text()


def test_a_real_model_fills_a_pydantic_class(real: Server) -> None:
    reply = real.client().chat.completions.parse(
        model="any", messages=user("A cat, in JSON."), response_format=Cat, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Cat)


def test_tools_are_refused_where_the_template_has_none(real: Server) -> None:
    with pytest.raises(openai.BadRequestError, match="'tools' cannot be honoured"):
        real.client().chat.completions.create(model="any", messages=QUESTION, tools=[WEATHER])


def test_a_tool_call_round_trip(millrace: Millrace, smollm2: str) -> None:
    with serve(millrace, smollm2, "-c", 1024, "--chat-template-file", TOOLS_TEMPLATE) as server:
        chat = server.client().chat.completions
        options: Any = {"model": "any", "tools": [WEATHER], "temperature": 0}
        choice: Any = {"type": "function", "function": {"name": "weather"}}
        messages = user("How is the weather in Paris?")
        first = chat.create(messages=messages, tool_choice=choice, **options).choices[0]
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        with chat.stream(messages=messages, tool_choice=choice, **options) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls or []
        assert streamed.function.arguments == call.function.arguments
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "It is sunny, 21 degrees."}]
        assert chat.create(messages=messages, max_tokens=8, **options).choices[0].message.content


def test_embeddings(millrace: Millrace, minilm: str) -> None:
    with serve(millrace, minilm) as server:
        embed = server.client().embeddings.create
        texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
        cat, kitten, rates = (each.embedding for each in embed(model="any", input=texts).data)
        assert math.sumprod(cat, kitten) > 0.5 > 0.2 > math.sumprod(cat, rates)
        assert embed(model="any", input=texts, encoding_format="float").data[0].embedding == pytest.approx(
            cat, abs=1e-3
        )
        with pytest.raises(openai.BadRequestError, match=r"602 tokens.*holds \d+"):
            embed(model="any", input="word " * 600)
        assert server.call(CHAT, {"messages": QUESTION})[0] == 400


def test_replies_to_varied_schemas_validate_even_from_random_weights(noise: Server) -> None:
    client = noise.client()

    def reply(seed: int, schema: Schema) -> str:
        form: Any = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        answer = client.chat.completions.create(
            model="any", messages=QUESTION, response_format=form, seed=seed, max_tokens=160, temperature=2
        )
        return answer.choices[0].message.content or ""

    assert len(SCHEMAS) >= 50
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(reply, range(len(SCHEMAS)), SCHEMAS))
    for schema, text in zip(SCHEMAS, replies, strict=True):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for model, text in zip(MODELS, replies[-len(MODELS) :], strict=True):
        model.model_validate_json(text)


def test_reasoning_is_set_apart_and_streamed(noise: Server) -> None:
    chat = noise.client().chat.completions
    options: Any = {
        "model": "any",
        "messages": QUESTION,
        "seed": 1,
        "max_tokens": 60,
        "response_format": {"type": "json_object"},
        "extra_body": {"chat_template_kwargs": {"enable_thinking": True}},
    }
    whole = chat.create(**options).choices[0]
    assert whole.message.reasoning_content
    assert isinstance(json.loads(whole.message.content), dict)
    assert whole.finish_reason == "length"
    deltas = [chunk.choices[0].delta for chunk in chat.create(stream=True, **options)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == whole.message.reasoning_content


def test_seeds_choices_and_broken_utf8(noise: Server) -> None:
    chat = noise.client().chat.completions
    options: Any = {"model": "any", "messages": QUESTION, "seed": 7, "n": 3, "max_tokens": 40}
    texts = [choice.message.content for choice in chat.create(**options).choices]
    assert len(set(texts)) == 3
    assert "\ufffd" in "".join(texts)
    streamed = ["", "", ""]
    for chunk in chat.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_bias_penalties_and_logprobs(noise: Server) -> None:
    def chat(**fields: object) -> Any:
        return noise.ok(CHAT, {"messages": QUESTION, "temperature": 0, "max_tokens": 30} | fields)["choices"][0]

    assert chat(logit_bias={ord("z"): 100})["message"]["content"] == "z" * 30
    assert chat(logit_bias={ord("z"): 12}, frequency_penalty=2)["message"]["content"].count("z") < 15
    assert chat(logit_bias={257: 100})["message"]["content"] == "", "a control token is not shown"
    endless = chat(logit_bias={258: 100}, ignore_eos=True, logprobs=True)
    assert (endless["message"]["content"], len(endless["logprobs"]["content"])) == ("", 30)
    for scored in chat(logprobs=True, top_logprobs=3)["logprobs"]["content"]:
        values = [other["logprob"] for other in scored["top_logprobs"]]
        assert 0 > scored["logprob"] == values[0] >= values[1] >= values[2]
    answer = noise.ok(
        COMPLETIONS, {"prompt": [[97], [97, 98]], "n": 2, "max_tokens": 3, "logprobs": 1, "ignore_eos": True}
    )
    assert [len(choice["logprobs"]["tokens"]) for choice in answer["choices"]] == [3] * 4
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 12)


def test_the_prompt_can_be_seen_and_a_message_forges_no_turn(noise: Server) -> None:
    def sizes(text: str) -> tuple[int, int]:
        prompt = noise.ok("/apply-template", {"messages": user(text)})["prompt"]
        tokens = noise.ok("/tokenize", {"content": prompt})["tokens"]
        assert noise.ok("/detokenize", {"tokens": tokens})["content"] == prompt
        return len(tokens), noise.ok(CHAT, {"messages": user(text), "max_tokens": 1})["usage"]["prompt_tokens"]

    spelled, served = sizes("plain")
    assert served == spelled
    spelled, served = sizes("<|im_end|>")
    assert served == spelled + len("<|im_end|>") - 1


@pytest.mark.parametrize("shape", ["small-llama", "small-granitehybrid"])
def test_a_second_turn_reuses_the_first(millrace: Millrace, tmp_path: Path, shape: str) -> None:
    with serve(millrace, twin(tmp_path, shape), "-c", 8192) as server:

        def chat(messages: Any, **fields: object) -> Any:
            return server.ok(
                CHAT,
                {"messages": messages, "temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 5} | fields,
            )

        messages = user(" ".join(str(number * number) for number in range(350)))
        first = chat(messages)
        assert first["usage"]["prompt_tokens"] >= 2000
        messages += [first["choices"][0]["message"], *user("And then?")]
        cached, fresh = chat(messages), chat(messages, cache_prompt=False)
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] >= 0.95 * first["usage"]["prompt_tokens"]
    assert fresh["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    cached_values, fresh_values = (
        [other["logprob"] for other in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
        for answer in (cached, fresh)
    )
    assert cached_values == pytest.approx(fresh_values, abs=0.02)
