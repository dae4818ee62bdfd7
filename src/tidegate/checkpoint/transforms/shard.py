"""Shards a model for tensor and expert parallelism, by pointing each rank at its slices of the checkpoint's files.

A shard is a narrower model of the same architecture, and every rank's shard has the same shapes. Summed over the ranks,
the outputs of an attention or FFN block equal the whole model's. The embedding, the output head, the routers and the
norms are replicated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.stored import StoredAttention, StoredFfn, StoredLayer, StoredModel
from tidegate.checkpoint.transforms.slicing import (
    can_slice_columns,
    can_slice_rows,
    shard_range,
    slice_columns,
    slice_rows,
    zeroed,
)
from tidegate.errors import TidegateError
from tidegate.kernels.layout import GPU_COLUMN_STEP


@dataclass(frozen=True)
class ParallelConfig:
    """Rank r has the tensor-parallel rank r % tensor, in the data-parallel replica r // tensor."""

    tensor: int = 1  # the tensor-parallel size: ranks in each replica
    data: int = 1  # the data-parallel size: replicas
    is_expert_parallel: bool = False  # If true, whole experts are divided among the ranks of all replicas.
    column_step: int = GPU_COLUMN_STEP  # The kernels need a multiple of this many columns.

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    @property
    def uses_all_to_all(self) -> bool:
        """Whether tokens must be sent to experts on other replicas."""
        return self.is_expert_parallel and self.data > 1

    @property
    def summary(self) -> str:
        experts = ", with expert parallelism" if self.is_expert_parallel else ""
        return f"{self.data} replica{'s' * (self.data > 1)} of {self.tensor}{experts}"


@dataclass(frozen=True)
class _Partition:
    """Which of a block's `count` partitions a rank holds.

    If there are fewer partitions than ranks, several ranks hold each one. All but the first of those hold a duplicate,
    whose output must be zero so that the all-reduce counts the partition once.
    """

    index: int
    count: int
    is_duplicate: bool

    @classmethod
    def for_rank(cls, rank: int, parallel: ParallelConfig, partitions: int) -> "_Partition":
        index, copy = divmod(rank % parallel.tensor, parallel.tensor // partitions)
        return cls(index, partitions, copy > 0)


def shard(model: StoredModel, parallel: ParallelConfig, rank: int) -> StoredModel:
    if parallel.tensor == 1 and not parallel.uses_all_to_all:
        return model
    if parallel.tensor > 1 and model.config.is_hybrid:
        raise TidegateError(
            "tensor parallelism is not supported for a model with gated delta net layers; use --data-parallel-size "
            f"{parallel.ranks} --enable-expert-parallel, which divides the experts among the same GPUs"
        )
    _refuse_indivisible_experts(model, parallel)
    heads = _Partition.for_rank(rank, parallel, _attention_partitions(model, parallel))

    def layers(whole: Sequence[StoredLayer]) -> tuple[StoredLayer, ...]:
        return tuple(_shard_ffns(_shard_attention(layer, heads), parallel, rank) for layer in whole)

    config = _with_fewer_heads(model.config, heads.count)
    if parallel.is_expert_parallel:
        config = replace(config, experts=config.experts // parallel.ranks)
    if drafter := model.drafter:
        drafter = replace(drafter, config=_with_fewer_heads(drafter.config, heads.count), layers=layers(drafter.layers))
    return replace(model, config=config, layers=layers(model.layers), drafter=drafter)


def _attention_partitions(model: StoredModel, parallel: ParallelConfig) -> int:
    """Returns how many ways attention is partitioned. It is the same in all layers, since they share KV pages."""

    def fits(partitions: int) -> bool:
        return model.config.kv_heads % partitions == 0 and all(
            can_slice_columns(layer.attention.output, partitions, parallel.column_step)
            and all(can_slice_rows(matrix, partitions) for matrix in layer.attention.projections)
            for layer in model.all_layers
        )

    return _max_partitions(parallel, fits)


def _max_partitions(parallel: ParallelConfig, fits: Callable[[int], bool]) -> int:
    return max(count for count in range(1, parallel.tensor + 1) if parallel.tensor % count == 0 and fits(count))


def _with_fewer_heads(config: ModelConfig, partitions: int) -> ModelConfig:
    layers = tuple(replace(layer, heads=layer.heads // partitions) for layer in config.layers)
    return replace(config, layers=layers, kv_heads=config.kv_heads // partitions)


def _shard_attention(layer: StoredLayer, partition: _Partition) -> StoredLayer:
    if partition.count == 1 and not partition.is_duplicate:
        return layer
    whole = layer.attention
    assert isinstance(whole, StoredAttention)
    q, k, v = (slice_rows(matrix, partition.index, partition.count) for matrix in (whole.q, whole.k, whole.v))
    gate = whole.gate and slice_rows(whole.gate, partition.index, partition.count)
    output = slice_columns(whole.output, partition.index, partition.count)
    v = zeroed(v) if partition.is_duplicate else v
    return replace(layer, attention=replace(whole, q=q, k=k, v=v, gate=gate, output=output))


def _shard_ffns(layer: StoredLayer, parallel: ParallelConfig, rank: int) -> StoredLayer:
    if whole := layer.ffn:
        partitions = _max_partitions(parallel, lambda partitions: _can_shard(whole, partitions, parallel))
        layer = replace(layer, ffn=_shard_ffn(whole, _Partition.for_rank(rank, parallel, partitions)))
    if parallel.is_expert_parallel:
        local_experts = shard_range(len(layer.experts), rank, parallel.ranks)
        return replace(layer, experts=tuple(layer.experts[index] for index in local_experts))
    partition = _Partition.for_rank(rank, parallel, parallel.tensor)
    return replace(layer, experts=tuple(_shard_ffn(expert, partition) for expert in layer.experts))


def _can_shard(ffn: StoredFfn, partitions: int, parallel: ParallelConfig) -> bool:
    can_slice_inputs = can_slice_rows(ffn.gate, partitions) and can_slice_rows(ffn.up, partitions)
    return can_slice_inputs and can_slice_columns(ffn.down, partitions, parallel.column_step)


def _shard_ffn(ffn: StoredFfn, partition: _Partition) -> StoredFfn:
    gate, up = (slice_rows(matrix, partition.index, partition.count) for matrix in (ffn.gate, ffn.up))
    down = slice_columns(ffn.down, partition.index, partition.count)
    return StoredFfn(gate, zeroed(up) if partition.is_duplicate else up, down)


def _refuse_indivisible_experts(model: StoredModel, parallel: ParallelConfig) -> None:
    """Routed experts are nearly all of a model's bytes, so they must divide evenly: they are never duplicated."""
    count, experts = model.config.experts, [layer.experts[0] for layer in model.layers if layer.experts]
    ep_sizes = [ranks for ranks in range(1, count + 1) if count % ranks == 0]
    if parallel.is_expert_parallel:
        if parallel.ranks not in ep_sizes:
            raise TidegateError(
                f"{count} experts cannot be divided evenly among {parallel.ranks} ranks; use {_one_of(ep_sizes)}"
            )
    elif expert := next((each for each in experts if not _can_shard(each, parallel.tensor, parallel)), None):
        width = expert.gate.rows
        tp_sizes = [size for size in range(1, width + 1) if all(_can_shard(each, size, parallel) for each in experts)]
        raise TidegateError(
            f"{expert.down.format.name} experts of width {width} cannot be cut {parallel.tensor} ways; use "
            f"--tensor-parallel-size {_one_of(tp_sizes)}, or --enable-expert-parallel with {_one_of(ep_sizes)} ranks"
        )


def _one_of(sizes: list[int]) -> str:
    *most, last = map(str, sizes)
    return f"{', '.join(most)} or {last}" if most else last
