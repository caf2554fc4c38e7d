"""Write small safetensors files into the folder that is named."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

for dtype in ("float16", "float32", "uint8", "int64"):
    tensors = {f"rank{len(shape)}": np.ones(shape, dtype) for shape in [(), (0,), (2, 3), (1, 2, 2)]}
    save_file(tensors, Path(sys.argv[1], dtype), metadata={"format": "pt"})
