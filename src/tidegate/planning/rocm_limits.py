"""What an AMD GPU can run. Loading and `tidegate plan` apply the same limits."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from tidegate.checkpoint.stored import StoredMatrix, StoredModel
from tidegate.errors import TidegateError
from tidegate.kernels.layout import GPU_COLUMN_STEP
from tidegate.kernels.quant.formats import FP8_SCALES, Format
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import AMPLE_HOST_BYTES, Machine, MemoryConfig, Plan
from tidegate.planning.planner import SMALLEST_CONTEXT, longest_context, make_plan
from tidegate.units import GIB

ARCHITECTURES = ("gfx942", "gfx950")
FORMATS = {Format.BF16, *FP8_SCALES, Format.INT4_G32, Format.INT4_G128, Format.INT8_G128}


def check_rocm_limits(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> None:
    """Raises if the model needs a kernel that ROCm lacks, or needs expert offloading."""
    for matrix in _matmul_weights(footprint.model):
        if matrix.format not in FORMATS:
            raise TidegateError(f"an AMD GPU has no kernel for {matrix.format.name}; use the BF16, FP8 or INT4 release")
        if matrix.columns % GPU_COLUMN_STEP:
            raise TidegateError(f"on a GPU a model's widths must be multiples of {GPU_COLUMN_STEP}; use --device cpu")
    if memory_config.expert_cache_percent < 100:
        raise TidegateError("an AMD GPU keeps all its experts; leave --expert-cache-percent out")
    if (plan := _with_ample_host(footprint, machine, memory_config)).streams_experts:
        raise TidegateError(
            f"an AMD GPU keeps all its experts, and {footprint.expert_bytes / GIB:.1f} GiB of them do not fit beside a "
            f"context of {plan.context:,}; raise --tensor-parallel-size, lower -c, or use a smaller release"
        )


def longest_resident_context(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> int:
    """Returns the longest context that leaves room for all the experts. `memory_config` itself must fit."""

    def streams(context: int) -> bool:
        return _with_ample_host(footprint, machine, replace(memory_config, context=context)).streams_experts

    granted = make_plan(footprint, machine, memory_config).context
    longest = longest_context(footprint, machine, memory_config)
    contexts = [*range(granted, longest, SMALLEST_CONTEXT), longest]
    return contexts[bisect_left(contexts, True, key=streams) - 1]


def _with_ample_host(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> Plan:
    """Plans with unlimited RAM, so that the error for a model that is too large names VRAM."""
    return make_plan(footprint, replace(machine, host_bytes=AMPLE_HOST_BYTES), memory_config)


def _matmul_weights(model: StoredModel) -> Iterator[StoredMatrix]:
    yield from (model.embedding, model.head)
    if model.drafter:
        yield model.drafter.fc
    for layer in model.all_layers:
        yield from (*layer.attention.projections, layer.attention.output)
        for ffn in filter(None, (layer.ffn, *layer.experts[:1])):
            yield from ffn.matrices
