"""The shapes of published models, and small ones for tests."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head: int
    vocab: int
    tied: bool
    rope_base: float = 10_000.0
    experts: int = 0
    experts_used: int = 0
    shared_ffn: int = 0
    period: int = 1  # one layer in so many attends to the whole context; the others are recurrent or have a window
    window: int = 0
    state: int = 128  # of a recurrent layer
    groups: int = 1  # of Mamba-2's heads
    rope_factors: bool = False  # Llama 3's
    # Gemma 4's layers of full attention have heads of their own. With fewer key heads, keys serve as values.
    full_head: int = 0
    full_kv_heads: int = 0
    shared_kv_layers: int = 0
    layer_input: int = 0


# fmt: off
SHAPES = {
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, True, 500_000.0),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, False, 500_000.0),
    "mixtral-8x7b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 32000, False, 1e6, 8, 2),
    "qwen2-7b": Shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False, 1e6),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True, 1e6),
    "qwen3-32b": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, False, 1e6),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, False, 1e6, 128, 8),
    "qwen35-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, False, 1e7, period=4),
    "granite-2b": Shape("granite", 40, 2048, 8192, 32, 8, 64, 49159, True, 1e7),
    "granite-3b-a800m": Shape("granitemoe", 32, 1536, 512, 24, 8, 64, 49155, True, 1e7, 40, 8),
    "granite-h-micro": Shape("granitehybrid", 40, 2048, 8192, 32, 8, 64, 100352, True, period=10),
    "granite-h-tiny": Shape("granitehybrid", 40, 1536, 512, 12, 4, 128, 100352, True, 1e4, 64, 6, 1024, period=10),
    "qwen35-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, False, 1e7, 256, 8, 512, period=4),
    "mamba2-7b": Shape("mamba2", 64, 4096, 0, 0, 0, 0, 32768, False, groups=8),
    "gemma3-4b": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, 262208, True, 1e6, period=6, window=1024),
    "gemma4-e4b": Shape("gemma4", 42, 2560, 10240, 8, 2, 256, 262144, True, 1e6, period=6, window=512,
                        full_head=512, full_kv_heads=2, shared_kv_layers=18, layer_input=256),
    "gemma4-26b-a4b": Shape("gemma4", 30, 2816, 704, 16, 8, 256, 262144, True, 1e6, 128, 8, 2112, period=6,
                            window=1024, full_head=512, full_kv_heads=2),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, False, 150_000.0, 32, 4, period=2, window=128),
}
# fmt: on

# The small twins share their odd sizes, so that a device compiles most kernels once for all of them.
DENSE = Shape("llama", 2, 256, 352, 6, 2, 48, 331, False)
ROUTED = replace(DENSE, ffn=96, experts=5, experts_used=2)
GEMMA4 = replace(DENSE, arch="gemma4", period=2, window=19, tied=True, full_head=80, full_kv_heads=2)

SMALL = {
    "llama": replace(DENSE, rope_factors=True),
    "llama-experts": ROUTED,
    "qwen2": replace(DENSE, arch="qwen2", heads=4, head=64),  # whose heads must fill the width
    "qwen3": replace(DENSE, arch="qwen3", tied=True, layers=3),  # enough to split over three devices
    "qwen3moe": replace(ROUTED, arch="qwen3moe"),
    "qwen35": replace(DENSE, arch="qwen35", period=2, state=64),
    "qwen35moe": replace(ROUTED, arch="qwen35moe", period=2, state=64, shared_ffn=352),
    "granite": replace(DENSE, arch="granite"),
    "granitemoe": replace(ROUTED, arch="granitemoe"),
    "granitehybrid": replace(DENSE, arch="granitehybrid", period=2),
    "granitehybrid-experts": replace(ROUTED, arch="granitehybrid", period=2, shared_ffn=352),
    "mamba2": replace(DENSE, arch="mamba2", groups=2),
    "gemma3": replace(DENSE, arch="gemma3", period=2, window=19, tied=True),
    "gemma4": replace(GEMMA4, layers=4, shared_kv_layers=2, layer_input=32),
    "gemma4-experts": replace(GEMMA4, ffn=96, experts=5, experts_used=2, shared_ffn=352, full_kv_heads=1),
    "gpt-oss": replace(ROUTED, arch="gpt-oss", period=2, window=19),
}
SHAPES |= {f"small-{name}": shape for name, shape in SMALL.items()}
