"""What the user asked of the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tidegate.checkpoint.stored import StoredModel
from tidegate.checkpoint.yarn import with_yarn
from tidegate.kernels.layout import KvType
from tidegate.memory.footprint import Footprint
from tidegate.memory.guard import DEFAULT_FLOOR_MIB
from tidegate.memory.plan import HOST_RESERVE, MIB, Machine, Wishes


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
    memory_floor_mib: int = DEFAULT_FLOOR_MIB  # the guard stops a server with less host memory than this available
    rope_scaling: Mapping[str, object] | None = None  # changes to YaRN, under config.json's keys

    # The plan's three inputs. Loading and `tidegate plan` both get them here.

    def footprint(self, stored: StoredModel) -> Footprint:
        if self.rope_scaling:
            stored = replace(stored, config=with_yarn(stored.config, self.rope_scaling))
        return Footprint(stored, self.kv_type)

    def machine(self, host_bytes: int, gpu_bytes: int | None) -> Machine:
        """One with a GPU, given what is free. `gpu_bytes` is None if its memory is the host's."""
        free = host_bytes if gpu_bytes is None else gpu_bytes
        return Machine(host_bytes, max(free - self.fit_target_mib * MIB, 0), is_unified=gpu_bytes is None)

    def wishes(self) -> Wishes:
        return Wishes(
            self.context,
            self.max_sequences,
            self.expert_cache_percent,
            conversation_bytes=None if self.cache_ram_mib is None else self.cache_ram_mib * MIB,
            # The guard begins to act at twice its floor, and no plan may lead there.
            host_reserve=HOST_RESERVE + 2 * (self.memory_floor_mib - DEFAULT_FLOOR_MIB) * MIB,
        )
