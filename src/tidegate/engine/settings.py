"""The engine's settings. Each declaration here is also a flag of `tidegate serve` and an argument of `LLM`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tidegate.checkpoint.formats.tensors import COLUMN_MULTIPLE
from tidegate.checkpoint.stored import StoredModel
from tidegate.checkpoint.transforms.eight_bit import in_eight_bits
from tidegate.checkpoint.transforms.shard import ParallelConfig, shard
from tidegate.checkpoint.transforms.yarn import with_yarn
from tidegate.config.declare import Shorthand, check_ranges, setting
from tidegate.config.parsers import json_object, number, token_count
from tidegate.errors import TidegateError
from tidegate.kernels.layout import GPU_COLUMN_STEP, MAX_DRAFTS, MAX_SEQUENCES, KvType
from tidegate.memory.guard import DEFAULT_FLOOR_MIB, UNIFIED_FLOOR_MIB
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import HOST_RESERVE, WAKE_UP_RESERVE, Machine, MemoryConfig
from tidegate.units import GIB, MIB

_SPECULATIVE, _PARALLEL = "speculative decoding", "several GPUs"


def _yarn_factor(text: str) -> dict[str, float]:
    return {"factor": number(float, 1)(text)}


@dataclass(frozen=True)
class Settings:
    model: Path  # This is a local GGUF file or safetensors folder.
    device: Literal["auto", "cuda", "cpu"] = setting("auto", "where the model runs; auto uses a GPU if there is one")
    context: int | None = setting(
        None,
        "the most tokens in a request, counting the prompt and the reply",
        default_help="the model's own, up to 256K, as far as memory allows",
        flags="-c --context",
        metavar="N",
        minimum=2,
        parse=token_count,
    )
    kv_type: KvType = setting(
        KvType.BF16, "the data type of the KV cache; f32 needs --device cpu", flags="--kv-cache-dtype"
    )
    fit_target_mib: int = setting(
        512, "the VRAM to leave free for other programs", flags="--fit-target", metavar="MIB", minimum=0
    )
    max_sequences: int | None = setting(
        None,
        f"the most requests that run at once, up to {MAX_SEQUENCES}; others wait",
        default_help="from 32 to 256, as far as VRAM allows",
        metavar="N",
        minimum=1,
    )
    threads: int | None = setting(
        None,
        "the number of CPU threads that compute",
        default_help="chosen for the machine",
        flags="-t --threads",
        metavar="N",
        minimum=1,
    )
    expert_cache_percent: float = setting(
        100.0, "the largest percentage of the experts to keep in VRAM", metavar="P", minimum=0, maximum=100
    )
    cpu_share: float | None = setting(
        None,
        "the fraction of expert cache misses that the CPU computes; the others are copied to the GPU",
        default_help="measured",
        metavar="SHARE",
        minimum=0,
        maximum=1,
    )
    cache_ram_mib: int | None = setting(
        None,
        "the RAM for the prefix cache, which keeps the KV cache of earlier requests",
        default_help="set by the memory plan",
        flags="--cache-ram",
        metavar="MIB",
        minimum=0,
    )
    cache_dir: Path | None = setting(
        None, "a folder that keeps the prefix cache on disk, across restarts", metavar="FOLDER"
    )
    cache_dir_mib: int = setting(
        32768, "the size limit of the prefix cache on disk", flags="--cache-dir-size", metavar="MIB", minimum=1
    )
    memory_floor_mib: int | None = setting(
        None,
        "stop the server when less RAM than this is available; 0 turns the check off",
        default_help=f"{DEFAULT_FLOOR_MIB}, or {UNIFIED_FLOOR_MIB} on unified memory",
        flags="--memory-floor",
        metavar="MIB",
        minimum=0,
    )
    rope_scaling: Mapping[str, object] | None = setting(
        None,
        "changes to the model's YaRN settings, under the keys of config.json",
        metavar="JSON",
        parse=json_object,
        shorthand=Shorthand(
            "--rope-scale", "FACTOR", _yarn_factor, "replace the model's YaRN factor; 128 takes Laguna S to 1M tokens"
        ),
    )
    ram_gib: float | None = setting(
        None,
        "the most RAM to use",
        default_help="all that is available",
        flags="--ram",
        metavar="GIB",
        minimum=0,
        maximum=2**20,
    )
    eight_bit: bool | None = setting(
        None,
        "quantize BF16 weights to Q8_0 while loading, which is faster and slightly less exact",
        default_help="only a drafter on an NVIDIA GPU, and what keeps experts from being read from disk",
    )
    draft: str | None = setting(
        None,
        "a DFlash draft model's path or Hugging Face name, auto for the model's own, or lookup for n-gram lookup",
        metavar="MODEL",
        group=_SPECULATIVE,
    )
    draft_tokens: int = setting(
        MAX_DRAFTS,
        "the most draft tokens in a step; the engine measures how many are worth verifying",
        metavar="N",
        group=_SPECULATIVE,
        minimum=1,
        maximum=MAX_DRAFTS,
    )
    tensor_parallel_size: int = setting(
        1,
        "the number of GPUs that each layer is split across",
        flags="-tp --tensor-parallel-size",
        metavar="N",
        group=_PARALLEL,
        minimum=1,
    )
    data_parallel_size: int = setting(
        1,
        "the number of replicas of the model, each of which serves its own requests",
        flags="-dp --data-parallel-size",
        metavar="N",
        group=_PARALLEL,
        minimum=1,
    )
    expert_parallel: bool = setting(
        False,
        "distribute whole experts over all the GPUs, instead of splitting each expert",
        flags="--enable-expert-parallel",
        group=_PARALLEL,
    )
    collectives: Literal["auto", "nccl", "gloo"] = setting(
        "auto", "the torch.distributed backend; auto is NCCL on GPUs and gloo on CPUs", group=_PARALLEL
    )
    rank_timeout_s: float = setting(
        60.0,
        "stop all ranks if one keeps the others waiting for this many seconds",
        flags="--rank-timeout",
        metavar="S",
        group=_PARALLEL,
        minimum=1,
        maximum=86400,
    )
    enable_sleep_mode: bool = setting(
        False, "allow the model to be put to sleep, which frees its memory on the GPU until the next request"
    )
    graphs: bool = setting(True, "run decode steps as CUDA graphs, which is faster than launching each kernel")
    self_test: bool = setting(True, "test the GPU kernels at the first start with each GPU and each version")
    revision: str | None = setting(None, "a branch, tag or commit of a model on Hugging Face", metavar="NAME")

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.enable_sleep_mode and self.uses_ranks:
            raise TidegateError(
                "sleep mode does not work with several GPUs; leave out --enable-sleep-mode and --sleep-idle-seconds, "
                "or -tp, -dp and --collectives"
            )

    @property
    def dflash(self) -> str | None:
        """The name of the DFlash draft model, if one is used."""
        return None if self.draft == "lookup" else self.draft

    @property
    def uses_ranks(self) -> bool:
        """Whether the model runs in worker processes. Naming a backend asks for one even with a single GPU."""
        return self.split.ranks > 1 or self.collectives != "auto"

    @property
    def split(self) -> ParallelConfig:
        step = COLUMN_MULTIPLE if self.device == "cpu" else GPU_COLUMN_STEP
        return ParallelConfig(self.tensor_parallel_size, self.data_parallel_size, self.expert_parallel, step)

    def floor_mib(self, is_unified: bool = False) -> int:
        """Returns the available RAM below which the memory guard stops the server."""
        default = UNIFIED_FLOOR_MIB if is_unified else DEFAULT_FLOOR_MIB
        return default if self.memory_floor_mib is None else self.memory_floor_mib

    # The methods below give the memory planner its inputs, so that loading and `tidegate plan` always agree.

    def footprint(self, stored: StoredModel, rank: int = 0) -> Footprint:
        """Returns the sizes of one rank's part of the model, after the changes that these settings ask for."""
        if self.rope_scaling:
            stored = replace(stored, config=with_yarn(stored.config, self.rope_scaling))
        stored = shard(stored, self.split, rank)
        replicas = self.data_parallel_size if self.expert_parallel else 1
        stored = in_eight_bits(stored) if self.eight_bit else stored
        return Footprint(stored, self.kv_type, replicas, verifies_drafts=self.draft is not None)

    def host_bytes(self, free_bytes: int) -> int:
        """Returns how much of the free RAM may be used."""
        return free_bytes if self.ram_gib is None else min(free_bytes, int(self.ram_gib * GIB))

    def machine(self, host_bytes: int, gpu_bytes: int | None) -> Machine:
        """Returns the usable memory of a machine with a GPU, given what is free. `gpu_bytes` is None if unified."""
        host_bytes = self.host_bytes(host_bytes)
        if gpu_bytes is None:
            # Unified memory has a higher floor than the one that `memory_config` reserves room for.
            extra_reserve = 2 * (self.floor_mib(is_unified=True) - self.floor_mib()) * MIB
            free = host_bytes - extra_reserve
        else:
            free = gpu_bytes
        return Machine(host_bytes, max(free - self.fit_target_mib * MIB, 0), is_unified=gpu_bytes is None)

    def memory_config(self) -> MemoryConfig:
        wake_up_bytes = WAKE_UP_RESERVE if self.enable_sleep_mode else 0
        return MemoryConfig(
            self.context,
            self.max_sequences,
            self.expert_cache_percent,
            host_kv_bytes=None if self.cache_ram_mib is None else self.cache_ram_mib * MIB,
            # The guard begins to act at twice its floor, so the plan must leave that much free.
            host_reserve=HOST_RESERVE + 2 * (self.floor_mib() - DEFAULT_FLOOR_MIB) * MIB + wake_up_bytes,
            may_convert_weights=self.eight_bit is None,
        )
