"""What the user asked of the engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tidegate.kernels.layout import KvType


@dataclass(frozen=True)
class Settings:
    model: Path  # a local GGUF file or safetensors folder
    device: Literal["auto", "cuda", "cpu"] = "auto"
    context: int | None = None  # None: the model's own, up to 256K, as far as memory allows
    kv_type: KvType = KvType.BF16
    fit_target_mib: int = 512  # GPU memory left free for other programs
    max_sequences: int = 32
    threads: int | None = None
    expert_cache_percent: float = 100.0  # at most this share of the experts is kept on the GPU
    cpu_share: float | None = None  # of the experts that miss the cache; None: measured
    cache_ram_mib: int | None = None  # host memory for conversations; None: planned
    cache_dir: Path | None = None
    cache_dir_mib: int = 32768
