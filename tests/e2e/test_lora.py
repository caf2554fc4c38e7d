"""LoRA adapters against PEFT."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import tiny_checkpoints
import torch
import transformers
from gguf_files import write_gguf
from plain_checkpoint import edit, write_safetensors
from safetensors.numpy import load_file
from serving import COMPLETIONS, Server, serve

from harness import ROOT, Millrace, on_every_device

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IDS = np.random.default_rng(0).integers(3, 400, 40)


def adapt(model: Any, folder: Path, spread: float = 0.1, **settings: Any) -> Any:
    """Saves an adapter whose matrices are all random, as after training, and returns the model with it."""
    torch.manual_seed(len(folder.name))
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": MODULES} | settings))
    for name, tensor in adapted.state_dict().items():
        if "lora_B" in name:
            tensor.normal_(0, spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


@torch.no_grad()
def expected_logits(model: Any, ids: Any = IDS) -> Any:
    return model(torch.tensor(ids)[None]).logits[0].numpy()


def logits(millrace: Millrace, model: object, scratch: Path, *flags: object, ids: Any = IDS, place: str = "cpu") -> Any:
    np.savetxt(scratch / "ids.txt", ids, fmt="%d")
    millrace("logits", model, "-dev", place, "--tokens", scratch / "ids.txt", "-o", scratch / "out.npy", *flags)
    return np.load(scratch / "out.npy")


def assert_adapted(ours: Any, expected: Any, base: Any, tolerance: float = 0.02) -> None:
    """The error is measured against the change that the adapter makes."""
    assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected - base)


def scored(server: Server, prompt: list[int], **fields: Any) -> tuple[Any, int]:
    """The log-probabilities of a reply that is token 66 throughout, and the tokens that came from the prefix cache."""
    request = {"prompt": prompt, "max_tokens": 24, "logit_bias": {"66": 100}, "logprobs": 0, "temperature": 0}
    answer = server.ok(COMPLETIONS, request | fields)
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return np.array(answer["choices"][0]["logprobs"]["token_logprobs"]), cached


def expected_scores(model: Any, prompt: list[int]) -> Any:
    return torch.tensor(expected_logits(model, prompt + [66] * 23)).log_softmax(1)[-24:, 66].numpy()


def test_smollm2_matches_peft_beside_a_request_without_the_adapter(
    millrace: Millrace, smollm2: str, tmp_path: Path
) -> None:
    prompt = millrace.json("tokenize", smollm2, stdin=(ROOT / "LICENSE").read_text())[:70]
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    base, base_scores = expected_logits(model, prompt), expected_scores(model, prompt)
    adapted = adapt(model, tmp_path / "lora", 0.05, r=16, lora_alpha=32)
    ours = logits(millrace, smollm2, tmp_path, "--lora", tmp_path / "lora", ids=prompt)
    assert_adapted(ours, expected_logits(adapted, prompt), base)

    off = {"lora": [{"id": 0, "scale": 0}]}
    with serve(millrace, smollm2, "--lora", tmp_path / "lora", "-np", 2, "-c", 1024) as server:
        assert [scored(server, prompt, **fields)[1] > 0 for fields in ({}, off, {}, off)] == [False, False, True, True]
        steps = server.metric("steps_total")
        with ThreadPoolExecutor() as pool:
            (with_it, _), (without, _) = pool.map(lambda fields: scored(server, prompt, **fields), ({}, off))
        assert server.metric("steps_total") - steps < 2 * 24
    expected = expected_scores(adapted, prompt)
    assert_adapted(with_it, expected, base_scores)
    assert_adapted(without, base_scores, expected)


@pytest.mark.usefixtures("home")
class TestTinyModels:
    @pytest.mark.parametrize(
        ("name", "settings"),
        [
            ("llama", {"lora_alpha": 10, "use_rslora": True}),
            ("llama3", {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"q_proj": 12}}),
            ("mistral3", {}),
            ("smollm3", {}),
            ("granite", {}),
            ("qwen2", {}),
            ("qwen35", {}),
            ("gemma3", {}),
            ("gemma4", {}),
            ("phi3-window", {"target_modules": "all-linear"}),
        ],
    )
    def test_each_family_matches_peft(
        self, millrace: Millrace, tmp_path: Path, name: str, settings: dict[str, Any]
    ) -> None:
        model = tiny_checkpoints.save(name, tmp_path / "base")
        base = expected_logits(model)
        expected = expected_logits(adapt(model, tmp_path / "lora", **settings))
        assert_adapted(logits(millrace, tmp_path / "base", tmp_path, "--lora", tmp_path / "lora"), expected, base)

    @pytest.mark.parametrize("place", on_every_device("cpu"))
    def test_scaled_adapters_add_up_on_a_quantised_base(
        self, millrace: Millrace, need_device: Callable[[str], str], tmp_path: Path, place: str
    ) -> None:
        model = tiny_checkpoints.save("qwen3", tmp_path / "base", num_hidden_layers=1)
        base = expected_logits(model)
        millrace("quantize", tmp_path / "base", tmp_path / "base.gguf", "Q8_0")
        for folder, scale, settings in (("a", 0.5, {}), ("bb", -2, {"r": 12, "target_modules": ["v_proj"]})):
            model = adapt(model, tmp_path / folder, 0.3, **settings)
            with peft.helpers.rescale_adapter_scale(model, scale):
                model = model.merge_and_unload()
        flags = ["--lora-scaled", f"{tmp_path}/a:0.5,{tmp_path}/bb:-2"]
        ours = logits(millrace, tmp_path / "base.gguf", tmp_path, *flags, place=need_device(place))
        assert_adapted(ours, expected_logits(model), base, 0.05)

    def test_a_paged_copy_of_the_base_holds_no_adapter(
        self, millrace: Millrace, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
    ) -> None:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        adapt(tiny_checkpoints.save("qwen3", tmp_path / "base", num_hidden_layers=1), tmp_path / "lora", 0.3)
        millrace("quantize", tmp_path / "base", tmp_path / "base.gguf", "Q8_0")

        def copies() -> list[Path]:
            return sorted((tmp_path / "cache").rglob("packed/*/*"))

        logits(millrace, tmp_path / "base.gguf", tmp_path, "--mmap")
        of_the_base = copies()
        flags = (tmp_path / "base.gguf", tmp_path, "--lora", tmp_path / "lora")
        assert (logits(millrace, *flags, "--mmap") == logits(millrace, *flags)).all()
        assert of_the_base
        assert copies() == of_the_base

    def test_one_batch_mixes_different_adapters(self, millrace: Millrace, tmp_path: Path) -> None:
        model, prompt = tiny_checkpoints.save("llama", tmp_path / "base"), IDS.tolist()
        expected = [expected_scores(model, prompt)]
        for folder in ("a", "bb"):
            expected.append(expected_scores(model := adapt(model, tmp_path / folder), prompt))
            model = model.unload()
        choices = [{}, *({"lora": [{"id": index, "scale": 1}]} for index in (0, 1))]
        flags = ["--lora", tmp_path / "a", "--lora", tmp_path / "bb", "--lora-init-without-apply", "-np", 4]
        with serve(millrace, tmp_path / "base", *flags) as server, ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda fields: scored(server, prompt, **fields)[0], choices * 4))
        for index, ours in enumerate(results):
            assert_adapted(ours, expected[index % 3], expected[index % 3 - 1])

    def test_a_gguf_adapter_is_the_same_as_its_folder(self, millrace: Millrace, tmp_path: Path) -> None:
        adapt(tiny_checkpoints.save("qwen3", tmp_path / "base"), tmp_path / "lora", target_modules=["up_proj"])
        saved = load_file(tmp_path / "lora/adapter_model.safetensors")
        tensors = {
            f"blk.{layer}.ffn_up.weight.lora_{half.lower()}": saved[
                f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_{half}.weight"
            ]
            for layer in (0, 1)
            for half in "AB"
        }
        keys = {"general.architecture": "qwen3", "general.type": "adapter", "adapter.type": "lora"}
        write_gguf(tmp_path / "lora.gguf", keys | {"adapter.lora.alpha": 8.0}, tensors)
        results = (logits(millrace, tmp_path / "base", tmp_path, "--lora", tmp_path / n) for n in ("lora", "lora.gguf"))
        assert np.array_equal(*results)
        write_gguf(tmp_path / "lora.gguf", keys | {"general.architecture": "llama"}, tensors)
        assert "is for the architecture llama" in refusal(millrace, tmp_path, "lora.gguf")

    def test_what_cannot_be_honoured_is_refused_by_name(self, millrace: Millrace, tmp_path: Path) -> None:
        adapt(tiny_checkpoints.save("llama", tmp_path / "base"), tmp_path / "lora")
        config, weights = tmp_path / "lora/adapter_config.json", tmp_path / "lora/adapter_model.safetensors"
        original, tensors = config.read_text(), load_file(weights)
        for key, value in {"use_dora": True, "alpha_pattern": {"q_proj": 2}, "init_lora_weights": "pissa"}.items():
            edit(config, **{key: value})
            assert key in refusal(millrace, tmp_path)
            config.write_text(original)
        down = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
        for name, array, cause in (
            ("base_model.model.model.norm.weight", np.ones(64), "norm.weight is not supported"),
            (down, np.ones((4, 32)), "is for another model"),
            (down, np.full((4, 64), np.nan), "damaged"),
            (down.replace(".0.", ".7."), np.ones((4, 64)), "only one of the two matrices"),
        ):
            write_safetensors(weights, tensors | {name: array.astype(np.float32)})
            assert cause in refusal(millrace, tmp_path)
        assert "no such file" in refusal(millrace, tmp_path, "absent")


def refusal(millrace: Millrace, folder: Path, adapter: str = "lora") -> str:
    return millrace.error("run", folder / "base", "--lora", folder / adapter, "-dev", "cpu", "-p", "a")
