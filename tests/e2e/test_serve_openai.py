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
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from schemas import MODELS, SCHEMAS, Cat, Schema, record, string
from serving import CHAT, COMPLETIONS, TOOLS_TEMPLATE, Server, events, serve, twin, user

from harness import Millrace

QUESTION = user("What is the capital of France?")
WEATHER: Any = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather", "parameters": record(city=string(maxLength=12))},
}
CLOCK: Any = {"type": "function", "function": {"name": "clock"}}
# Random weights would seldom end a value, or a thought that they began.
CLOSING: Any = dict.fromkeys(map(ord, '"]},'), 8) | {258: 20, 256: -100, ord("h"): -100, ord("<"): -100}
BRIEF: dict[str, object] = {"messages": QUESTION, "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def real(millrace: Millrace, smollm2: str) -> Iterator[Server]:
    with serve(millrace, smollm2, "-c", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def noise(millrace: Millrace, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with serve(
        millrace, twin(tmp_path_factory.mktemp("twin")), "--chat-template-file", TOOLS_TEMPLATE, "-n", 2000
    ) as server:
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


def test_tools_are_shown_where_the_template_has_none(real: Server) -> None:
    assert "Today's weather" in real.ok("/apply-template", {"messages": QUESTION, "tools": [WEATHER]})["prompt"]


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
        assert chat.create(messages=messages, tool_choice="none", max_tokens=8, **options).choices[0].message.content


def test_embeddings(millrace: Millrace, minilm: str) -> None:
    with serve(millrace, minilm) as server:
        embed = server.client().embeddings.create
        texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
        cat, kitten, rates = (each.embedding for each in embed(model="any", input=texts).data)
        assert math.sumprod(cat, kitten) > 0.5 > 0.2 > math.sumprod(cat, rates)
        assert embed(model="any", input=texts, encoding_format="float").data[0].embedding == pytest.approx(
            cat, abs=1e-3
        )
        short = embed(model="any", input=texts, dimensions=64).data[0].embedding
        assert short == pytest.approx([value / math.hypot(*cat[:64]) for value in cat[:64]], abs=1e-3)
        with pytest.raises(openai.BadRequestError, match=r"'dimensions' must be an integer from 1 to 384"):
            embed(model="any", input=texts, dimensions=385)
        with pytest.raises(openai.BadRequestError, match=r"'input\[1\]' has 602 tokens.*holds \d+"):
            embed(model="any", input=["a", "word " * 600])
        cut = server.ok("/v1/embeddings", {"input": texts[0] + " word" * 600, "truncate_prompt_tokens": 6})
        assert cut["data"][0]["embedding"] == pytest.approx(cat, abs=1e-3), "the end token stays"
        assert server.ok("/api/embed", {"input": texts})["embeddings"][0] == pytest.approx(cat, abs=1e-3)
        assert server.ok("/api/embeddings", {"prompt": texts[0]})["embedding"] == pytest.approx(cat, abs=1e-3)
        assert server.call(CHAT, {"messages": QUESTION})[0] == 400


def test_token_ids_of_another_vocabulary_are_not_embedded(millrace: Millrace, minilm: str) -> None:
    with serve(millrace, minilm) as server:
        embed = server.client().embeddings.create
        cat = embed(model="any", input="A cat sleeps.").data[0].embedding
        own = server.ok("/tokenize", {"content": "A cat sleeps.", "add_special": True})["tokens"]
        assert embed(model="any", input=[own]).data[0].embedding == pytest.approx(cat, abs=1e-3)
        for foreign in (own[1:-1], [32, 8415, 72490, 13]):
            with pytest.raises(openai.BadRequestError, match="send text"):
                embed(model="any", input=[foreign])
    with serve(millrace, minilm, "--trust-token-ids") as server:
        server.ok("/v1/embeddings", {"input": own[1:-1]})


def test_replies_to_varied_schemas_validate_even_from_random_weights(noise: Server) -> None:
    client = noise.client()

    def reply(seed: int, schema: Schema) -> str:
        form: Any = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        # One pattern has the string go on until it holds a word.
        bias = CLOSING | dict.fromkeys(b"dog", 9 if "dog" in str(schema) else 0)
        answer = client.chat.completions.create(
            model="any", messages=QUESTION, response_format=form, seed=seed, temperature=2, logit_bias=bias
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
        "extra_body": {"chat_template_kwargs": {"enable_thinking": True}},
    }
    whole = chat.create(**options).choices[0]
    assert whole.message.reasoning_content
    assert (whole.message.content, whole.finish_reason) == ("", "length")
    deltas = [chunk.choices[0].delta for chunk in chat.create(stream=True, **options)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == whole.message.reasoning_content


def test_seeds_choices_and_broken_utf8(noise: Server) -> None:
    chat = noise.client().chat.completions
    options: Any = {"model": "any", "messages": QUESTION, "seed": 7, "n": 3, "max_tokens": 40}
    texts = [choice.message.content for choice in chat.create(**options).choices]
    assert len(set(texts)) == 3
    assert "\ufffd" in "".join(texts)
    streamed = ["", "", ""]
    chunks = list(chat.create(stream=True, **options))
    assert [chunk.choices[0].index for chunk in chunks[:3]] == [0, 1, 2], "the client numbers them as they appear"
    for chunk in chunks:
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


def test_each_field_of_the_client_may_be_null(noise: Server) -> None:
    nulls = dict.fromkeys(CompletionCreateParamsStreaming.__annotations__)
    assert noise.ok(CHAT, nulls | BRIEF)["choices"] == noise.ok(CHAT, BRIEF)["choices"]
    vague = {"type": "function", "function": {"name": "clock", "description": None, "parameters": None, "strict": None}}
    first, second = (noise.ok("/apply-template", BRIEF | {"tools": [tool]}) for tool in (vague, CLOCK))
    assert first == second


def test_fields_that_change_no_reply_are_accepted(noise: Server) -> None:
    hints = {
        "prediction": {"type": "content", "content": "Paris"},
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "metadata": {"a": "b"},
        "service_tier": "flex",
        "verbosity": "medium",
        "modalities": [],
        "store": True,
        "stop": [""],
    }
    hinted, plain = noise.ok(CHAT, BRIEF | hints), noise.ok(CHAT, BRIEF)
    assert hinted["choices"] == plain["choices"]
    assert (hinted["service_tier"], plain.get("service_tier")) == ("default", None)
    assert noise.ok("/apply-template", BRIEF | {"reasoning_effort": "max"})["prompt"].endswith("<think>\n")


def allowed(mode: str, *tools: object) -> Any:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_what_cannot_be_honoured_is_refused_by_name(noise: Server) -> None:
    def structured(**members: object) -> dict[str, object]:
        return {"response_format": {"type": "json_schema", "json_schema": members}}

    negating = {"type": "function", "function": {"name": "a", "strict": True, "parameters": {"not": {}}}}
    refused: dict[str, dict[str, object]] = {
        "moderation": {"moderation": {"model": "any"}},
        "web_search_options": {"web_search_options": {}},
        "modalities": {"modalities": ["text", "audio"]},
        "stream_options.include_useage": {"stream_options": {"include_useage": True}},
        "tools[0].type": {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
        "tool_choice": {"tools": [WEATHER], "tool_choice": allowed("required")},
        "tool_choice.allowed_tools.tools[0].function.name": {"tools": [WEATHER], "tool_choice": allowed("auto", CLOCK)},
        "functions": {"tools": [WEATHER], "functions": [CLOCK["function"]]},
        "tools": {"tools": [negating]} | structured(schema={}),
        "response_format": structured(schema={"not": {}}),
        "response_format.json_schema.type": structured(type="array"),
    }
    for name, fields in refused.items():
        status, answer = noise.call(CHAT, BRIEF | fields)
        assert (status, answer["error"]["param"]) == (400, name)
    answer = noise.ok(CHAT, {"messages": QUESTION, "seed": 1, "logit_bias": CLOSING} | structured(name="a"))
    assert isinstance(json.loads(answer["choices"][0]["message"]["content"]), dict)


def test_only_the_allowed_tools_are_called_though_all_are_shown(noise: Server) -> None:
    def called(choice: object) -> set[str]:
        fields = {"tools": [WEATHER, CLOCK], "tool_choice": choice, "parallel_tool_calls": False}
        assert "weather" in noise.ok("/apply-template", BRIEF | fields)["prompt"]
        answer = noise.ok(CHAT, {"messages": QUESTION, "n": 16, "seed": 1, "logit_bias": CLOSING} | fields)
        return {call["function"]["name"] for each in answer["choices"] for call in each["message"]["tool_calls"]}

    assert called(allowed("required", WEATHER, CLOCK)) == {"weather", "clock"}
    assert called(allowed("required", CLOCK)) == {"clock"}
    assert (
        "weather"
        not in noise.ok("/apply-template", BRIEF | {"tools": [WEATHER], "tool_choice": allowed("auto")})["prompt"]
    )


def test_the_older_form_of_calls_makes_a_round_trip(noise: Server) -> None:
    chat = noise.client().chat.completions
    options: Any = {"model": "any", "functions": [WEATHER["function"]], "function_call": {"name": "weather"}}
    options |= {"seed": 1, "logit_bias": CLOSING}
    first = chat.create(messages=QUESTION, **options).choices[0]
    call = first.message.function_call
    assert (first.finish_reason, first.message.tool_calls, call.name) == ("function_call", None, "weather")
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    with chat.stream(messages=QUESTION, **options) as stream:
        assert stream.get_final_completion().choices[0].message.function_call == call

    older = [first.message.model_dump(), {"role": "function", "name": "weather", "content": None}]
    newer = [{"role": "assistant", "tool_calls": [{"function": call.model_dump()}]}, {"role": "tool", "content": ""}]
    prompt = noise.ok("/apply-template", {"messages": older, "functions": options["functions"]})
    assert prompt == noise.ok("/apply-template", {"messages": newer, "tools": [WEATHER]})


def test_a_refusal_stays_in_the_history(noise: Server) -> None:
    messages = [*QUESTION, {"role": "assistant", "content": None, "refusal": "I would rather not."}]
    assert "assistant\nI would rather not." in noise.ok("/apply-template", {"messages": messages})["prompt"]


def test_replies_have_the_types_of_the_client(noise: Server) -> None:
    text = {"logprobs": True, "top_logprobs": 2, "n": 2, "service_tier": "auto"}
    call = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": None, "logit_bias": CLOSING}
    streaming = {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": True}}
    for fields in (text, call):
        ChatCompletion.model_validate(noise.ok(CHAT, BRIEF | fields), strict=True)
        chunks = list(events(noise.send(CHAT, BRIEF | fields | streaming).getresponse()))
        parsed = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]
        assert [chunk.usage is not None for chunk in parsed] == [False] * (len(parsed) - 1) + [True]
    Completion.model_validate(noise.ok(COMPLETIONS, {"prompt": "a", "logprobs": 2, "max_tokens": 8}), strict=True)
    lines = noise.send(CHAT, BRIEF | {"max_tokens": 30, "ignore_eos": True} | streaming).getresponse()
    assert len({len(line) % 256 for line in lines if b'"delta"' in line}) == 1, "the padding hides each token's length"


def test_each_response_has_an_id(noise: Server) -> None:
    reply = noise.client().chat.completions.create(model="any", messages=QUESTION, max_tokens=1)
    with pytest.raises(openai.NotFoundError) as caught:
        noise.client().models.retrieve("another")
    assert len({None, reply._request_id, caught.value.request_id}) == 3


def test_a_stop_string_has_no_logprobs(noise: Server) -> None:
    def scored(stop: str) -> tuple[str, int]:
        fields = {"logit_bias": {ord("z"): 100}, "logprobs": True, "stop": stop}
        (choice,) = noise.ok(CHAT, BRIEF | fields)["choices"]
        return choice["message"]["content"], len(choice["logprobs"]["content"])

    assert (scored("zzz"), scored("zzy")) == (("", 0), ("zzzz", 4))


def test_a_prompt_is_echoed_as_given_and_may_be_empty(noise: Server) -> None:
    answer = noise.ok(COMPLETIONS, {"prompt": "<|im_start|>a", "echo": True, "max_tokens": 0})
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("<|im_start|>a", 0)
    assert (
        noise.ok(COMPLETIONS, {"prompt": "a", "logprobs": 1, "max_tokens": 0})["choices"][0]["logprobs"]["tokens"] == []
    )
    for prompt in (None, "", [""]):
        assert noise.ok(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})["usage"]["total_tokens"] == 2
    assert noise.call(COMPLETIONS, {})[1]["error"]["param"] == "prompt"
    assert noise.call(COMPLETIONS, {"prompt": ["a", None]})[1]["error"]["param"] == "prompt[1]"


def test_best_of_returns_the_likeliest(noise: Server) -> None:
    request = {"prompt": ["a", "b"], "seed": 3, "max_tokens": 6, "ignore_eos": True}
    every = noise.ok(COMPLETIONS, request | {"n": 5, "logprobs": 0})["choices"]
    ranked = sorted(every, key=lambda each: (each["index"] // 5, -sum(each["logprobs"]["token_logprobs"])))
    best = noise.ok(COMPLETIONS, request | {"n": 2, "best_of": 5})
    assert [(each["index"], each["text"], each["logprobs"]) for each in best["choices"]] == [
        (index, ranked[rank]["text"], None) for index, rank in enumerate((0, 1, 5, 6))
    ]
    assert best["usage"]["completion_tokens"] == 60
    assert noise.call(COMPLETIONS, request | {"best_of": 2, "stream": True})[1]["error"]["param"] == "best_of"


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
