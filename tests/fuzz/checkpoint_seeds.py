"""Write a tiny checkpoint of each family, in the form that checkpoint.cpp reads, into the folder that is named."""

import json
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "e2e"))

import tiny_checkpoints

for index, name in enumerate(tiny_checkpoints.GENERATORS | tiny_checkpoints.EMBEDDERS):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny_checkpoints.save(name, folder, tie_word_embeddings=True)
        config, tokenizer = (json.loads((folder / f"{file}.json").read_text()) for file in ("config", "tokenizer"))
        weights = (folder / "model.safetensors").read_bytes()
    model = tokenizer["model"]
    model["vocab"] = dict(list(model["vocab"].items())[:8])
    if "merges" in model:
        model["merges"] = model["merges"][:3]
    if "merges" in model and index % 2:
        model["byte_fallback"] = True
        tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁"}
    header = weights[8 : 8 + int.from_bytes(weights[:8], "little")]
    Path(sys.argv[1], name).write_bytes(
        b"\0".join([json.dumps(config).encode(), json.dumps(tokenizer).encode(), header])
    )
