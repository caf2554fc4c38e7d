"""Write the header of a small twin of each architecture into the folder that is named."""

import sys
from dataclasses import replace
from pathlib import Path

import make_twin
from twin_plan import tensors
from twin_shapes import SMALL

make_twin.POOL_BLOCKS = 101  # The weights are thrown away.
for name, small in SMALL.items():
    path, shape = Path(sys.argv[1], name), replace(small, ffn=32, shared_ffn=min(small.shared_ffn, 32))
    make_twin.write(path, name, shape)
    weights = sum(tensor.size + -tensor.size % make_twin.ALIGNMENT for tensor in tensors(shape))
    path.write_bytes(path.read_bytes()[:-weights])
