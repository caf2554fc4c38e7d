"""The MTP heads of Qwen3.5 and Gemma 4, from safetensors to drafts, against transformers' layers."""

import copy

import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
import transformers
from mock_hub import MockHub
from safetensors.torch import load_file, save_file
from serving import serve

pytestmark = pytest.mark.usefixtures("home")

IDS = np.random.default_rng(0).integers(3, 400, 20)
PROMPT = "Permission is hereby granted, free of charge, to any person"


def drafted_logits(millrace, tmp_path, model, step, *flags):
    np.savetxt(tmp_path / "ids", IDS, fmt="%d")
    millrace("logits", model, "--tokens", tmp_path / "ids", "-o", tmp_path / "out.npy", "--mtp-step", step, *flags)
    return np.load(tmp_path / "out.npy")


def error(ours, expected):
    """That of the median row, since the f16 cache can send a token to another expert."""
    return np.median(np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1))


@torch.no_grad()
def add_qwen_head(name, folder, model):
    """Saves a head beside the model, and returns the function from hidden states and next tokens to its own."""
    model_type, settings = tiny.GENERATORS[name]
    settings = settings | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    body = tiny.random_model(transformers.AutoModel, model_type, settings)
    norms = [copy.deepcopy(body.norm) for _ in range(2)]
    for norm in norms:
        norm.weight.normal_(0, 0.2)
    projection = torch.nn.Linear(128, 64, bias=False)
    tensors = {key: value for key, value in body.state_dict().items() if "embed_tokens" not in key}
    tensors |= {"fc.weight": projection.weight}
    tensors |= {"pre_fc_norm_embedding.weight": norms[0].weight, "pre_fc_norm_hidden.weight": norms[1].weight}
    file = folder / "model.safetensors"
    save_file(load_file(file) | {f"mtp.{key}": value.detach() for key, value in tensors.items()}, file)

    def head(hidden, ids):
        both = torch.cat([norms[0](model.model.embed_tokens(ids)), norms[1](hidden)], -1)
        return body(inputs_embeds=projection(both)[None], use_cache=False).last_hidden_state[0]

    return head


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
@torch.no_grad()
def test_qwens_head_is_converted_and_gives_the_logits_of_its_layers(millrace, tmp_path, name):
    folder, ids = tmp_path / "model", torch.tensor(IDS)
    model = tiny.save(name, folder)
    head = add_qwen_head(name, folder, model)
    # The first token has no hidden state before it.
    before = torch.cat([torch.zeros(1, 64), model.model(ids[None]).last_hidden_state[0, :-1]])
    first = head(before, ids)
    second = [head(torch.cat([before[:at], first[at - 1 : at]]), ids[: at + 1])[-1] for at in range(2, len(ids))]
    for step, hidden in ((1, first[1:]), (2, torch.stack(second))):
        assert error(drafted_logits(millrace, tmp_path, folder, step), model.lm_head(hidden).numpy()) < 0.005


def save_assistant(name, folder, **changes):
    text = tiny.GENERATORS[name][1] | {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 3,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    }
    settings = {"text_config": text | {"model_type": "gemma4_text"}, "backbone_hidden_size": 64} | changes
    assistant = tiny.random_model(transformers.AutoModelForCausalLM, "gemma4_assistant", settings)
    assistant.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_level_tokenizer()).save_pretrained(folder)
    return assistant


@torch.no_grad()
def assistants_logits(model, assistant, steps):
    ids, rows = torch.tensor(IDS)[None], []
    for first in range(1, len(IDS) - steps + 1):
        seen = model.model(ids[:, :first], return_shared_kv_states=True)
        shared, hidden = dict(seen.shared_kv_states), seen.last_hidden_state[:, -1:]
        # While decoding, the model's cache holds no more than a window.
        shared["sliding_attention"] = [
            half[:, :, -model.config.sliding_window :] for half in shared["sliding_attention"]
        ]
        for at in range(first, first + steps):
            both = torch.cat([model.get_input_embeddings()(ids[:, at : at + 1]), hidden], -1)
            drafted = assistant(inputs_embeds=both, position_ids=torch.tensor([[first]]), shared_kv_states=shared)
            hidden = drafted.last_hidden_state
        rows.append(drafted.logits[0, 0])
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(
    ("name", "device_name", "flags"),
    [("gemma4", "cpu", ()), ("gemma4-moe", "cpu", ("-c", 4096)), ("gemma4", "vulkan0", ("-c", 4096))],
)
def test_gemmas_assistant_gives_the_logits_of_transformers(millrace, need_device, tmp_path, name, device_name, flags):
    model, assistant = tiny.save(name, tmp_path / "model"), save_assistant(name, tmp_path / "assistant")
    flags += ("-md", tmp_path / "assistant", "--device", need_device(device_name))
    for step in (1, 3):
        ours = drafted_logits(millrace, tmp_path, tmp_path / "model", step, *flags)
        assert error(ours, assistants_logits(model, assistant, step)) < 0.01


@pytest.fixture(scope="module")
def files(millrace, tmp_path_factory):
    """A folder as publishers lay it out. The assistant has centroids, which are not used."""
    folder = tmp_path_factory.mktemp("gemma")
    tiny.save("gemma4", folder / "model")
    save_assistant("gemma4", folder / "assistant", use_ordered_embeddings=True, num_centroids=32)
    save_assistant("gemma4", folder / "wider", backbone_hidden_size=96)
    (folder / "ggufs").mkdir()
    millrace("quantize", folder / "model", folder / "ggufs/gemma-F16.gguf", "F16")
    millrace("quantize", folder / "assistant", folder / "ggufs/mtp-gemma.gguf", "Q8_0")
    return folder


def test_the_assistant_beside_a_model_drafts_by_default_and_changes_no_reply(millrace, files):
    # At this temperature the noise decides most draws, so even random weights are often right.
    settings = {"prompt": PROMPT, "n_predict": 150, "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}
    bodies = [settings | {"seed": seed, "ignore_eos": True} for seed in range(3)]
    replies = []
    for flags in ((), ("--spec-type", "none")):
        with serve(millrace, files / "ggufs/gemma-F16.gguf", "-c", 8192, *flags) as server:
            replies.append([server.ok("/completion", body) for body in bodies])
    for drafted, plain in zip(*replies, strict=True):
        assert drafted["content"] == plain["content"]
        assert drafted["timings"]["draft_n_accepted"] > 50


def test_the_assistant_is_fetched_with_its_model(millrace, files, home, monkeypatch):
    hub = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.files = {file.name: file.read_bytes() for file in (files / "ggufs").iterdir()}
    try:
        assert "drafts with its assistant" in millrace("run", "owner/name", "--raw", "-p", PROMPT, "-n", 4).stderr
    finally:
        hub.close()


def test_another_models_assistant_is_refused_if_named_and_else_passed_over(millrace, files, tmp_path):
    (tmp_path / "gemma.gguf").symlink_to(files / "ggufs/gemma-F16.gguf")
    run = "run", tmp_path / "gemma.gguf", "--raw", "-p", PROMPT, "-n", 4
    assert "is not an assistant of" in millrace.error(*run, "-md", files / "wider", status=2)
    millrace("quantize", files / "wider", tmp_path / "mtp-gemma.gguf", "F16")
    assert "runs without its assistant" in millrace(*run).stderr
    assert "name this with -md" in millrace.error("run", tmp_path / "mtp-gemma.gguf", "-p", "Hello")
