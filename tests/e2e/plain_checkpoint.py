"""A Hugging Face folder with a small random llama, written with numpy alone."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
DTYPES = {"float32": "F32", "float16": "F16", "uint8": "U8", "int8": "I8"}


def write_safetensors(path: Path, tensors: Tensors) -> None:
    header, end = {}, 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(array.tobytes() for array in tensors.values()))


def byte_alphabet() -> list[str]:
    """GPT-2's spelling of each byte."""
    stand_ins = iter(range(256, 512))
    return [chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(stand_ins)) for byte in range(256)]


def edit(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_llama(folder: Path, width: int = 32, inner: int = 64, layers: int = 1, seed: int = 0) -> Tensors:
    vocabulary = {token: index for index, token in enumerate([*byte_alphabet(), "ab"])}
    specials = [{"id": 257 + index, "content": f"<|{index}|>", "special": True} for index in range(5)]
    shapes = {"lm_head": (264, width), "model.embed_tokens": (264, width), "model.norm": (width,)}
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, inner)}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": (width // (4 if name in "kv" else 1), width) for name in "qkvo"}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    tensors: Tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, width**-0.5, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", tensors)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 264}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    edit(folder / "config.json", model_type="llama", tie_word_embeddings=False, **sizes, **heads)
    edit(folder / "generation_config.json", eos_token_id=257)
    edit(
        folder / "tokenizer.json",
        added_tokens=specials,
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False},
        model={"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    )
    return tensors
