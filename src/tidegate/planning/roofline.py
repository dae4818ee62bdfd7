"""Roofline bounds on speed: the least that a step must read or compute, at the hardware's nominal rates.

With several GPUs, a footprint is one rank's, and the ranks are taken to be equally busy. No bound counts latency.
"""

import math
from dataclasses import dataclass

from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.stored import StoredFfn, StoredMatrix
from tidegate.checkpoint.transforms.shard import ParallelConfig
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.planning.footprint import Footprint

ONE_GPU = ParallelConfig()


@dataclass(frozen=True)
class Speeds:
    """A machine's nominal rates. `arithmetic` is in dense BF16 FLOP/s, and the others are in bytes per second."""

    memory: float  # the bandwidth of the device's own memory
    arithmetic: float
    pcie: float  # from RAM to the GPU
    host_memory: float
    peer: float = math.inf  # from one GPU to all the others
    disk: float = 3.5e9  # reading the model's files; the default is an NVMe drive on PCIe 3


@dataclass(frozen=True)
class Bound:
    tokens_per_s: float
    resource: str  # the bottleneck


def experts_touched(config: ModelConfig, tokens: int, split: ParallelConfig = ONE_GPU) -> float:
    """Returns how many of a layer's experts `tokens` tokens use if routed independently. Real tokens use fewer."""
    return config.experts * (1 - (1 - config.top_k / (config.experts * _expert_parallel_size(split))) ** tokens)


def non_expert_bytes_read(footprint: Footprint) -> int:
    """Returns the non-expert bytes that a step reads without drafting. The embedding counts only if it is the head."""
    model = footprint.model
    unread = footprint.drafter_bytes + (0 if model.head is model.embedding else model.embedding.nbytes)
    return footprint.non_expert_bytes - unread


def expert_bytes_read(footprint: Footprint, tokens: int, split: ParallelConfig = ONE_GPU) -> float:
    return experts_touched(footprint.model.config, tokens, split) * footprint.expert_bytes_across_layers


def kv_bytes_read(footprint: Footprint, depth: int) -> int:
    """Returns the bytes of KV cache that one token reads when `depth` tokens come before it."""
    layers = [layer for layer in footprint.model.config.layers if not layer.delta_net]
    positions = sum(min(depth, layer.window or depth) for layer in layers)
    return positions * footprint.kv_layout.nbytes // PAGE_TOKENS


def decode_bytes(footprint: Footprint, depth: int, streams: int = 1, split: ParallelConfig = ONE_GPU) -> float:
    """Returns the bytes that one decode step reads for `streams` concurrent requests.

    A recurrent state counts twice, since it is written back whole.
    """
    rows, routed = _step_rows(streams, split)
    weights = non_expert_bytes_read(footprint) + expert_bytes_read(footprint, routed, split)
    return weights + rows * (kv_bytes_read(footprint, depth) + 2 * footprint.state_bytes)


def collectives_per_step(footprint: Footprint, split: ParallelConfig) -> int:
    """Counts the collectives of a forward pass: two all-reduces per layer, and three all-to-alls per MoE layer."""
    all_reduces = 2 * len(footprint.model.layers) * (split.tensor > 1)
    return all_reduces + 3 * footprint.expert_sizes.total() * split.uses_all_to_all


def bytes_sent(footprint: Footprint, split: ParallelConfig, rows: int, other_rows: int = 0) -> float:
    """Returns the bytes that one rank sends in a forward pass. All-reduces are rings over the fp32 residual stream."""
    config = footprint.model.config
    sent = 2 * len(config.layers) * rows * 4 * config.hidden * 2 * (split.tensor - 1) / split.tensor
    if split.uses_all_to_all:
        row_bytes = 2 * config.hidden + 8 * config.top_k  # a hidden state, and its top-k ids and weights
        sent += footprint.expert_sizes.total() * ((split.data - 1) * rows * row_bytes + other_rows * 2 * config.hidden)
    return sent


def prefill_operations(footprint: Footprint, tokens: int, split: ParallelConfig = ONE_GPU) -> float:
    """Returns a prompt's FLOPs: two for each weight that a token uses, and for each key and value it attends to.

    A delta net uses each value of its state three times: for the key, the update and the query.
    """
    config, multiplications = footprint.model.config, 0.0
    for layer, shape in zip(footprint.model.layers, config.layers, strict=True):
        dense = _weights(*layer.attention.projections, layer.attention.output, layer.router, *_matrices(layer.ffn))
        routed = (
            _weights(*_matrices(layer.experts[0])) * config.top_k / _expert_parallel_size(split) if layer.experts else 0
        )
        window = min(shape.window or tokens, tokens)
        attended = window * (window + 1) // 2 + (tokens - window) * window
        multiplications += tokens * (dense + routed) + attended * 2 * shape.heads * config.head_dim
        if net := shape.delta_net:
            multiplications += tokens * 3 * net.value_heads * net.key_dim * net.value_dim
    return 2 * multiplications


def decode_bound(
    footprint: Footprint,
    speeds: Speeds,
    depth: int,
    streams: int = 1,
    hit_rate: float = 1.0,
    split: ParallelConfig = ONE_GPU,
) -> Bound:
    """Bounds the total speed of all streams. A cache miss is read from RAM, whether over PCIe or by the CPU."""
    rows, routed = _step_rows(streams, split)
    missed = (1 - hit_rate) * expert_bytes_read(footprint, routed, split)
    seconds = {
        "memory bandwidth": (decode_bytes(footprint, depth, streams, split) - missed) / speeds.memory,
        "RAM bandwidth": missed / speeds.host_memory,
        "the GPU interconnect": bytes_sent(footprint, split, rows, routed - rows) / speeds.peer,
    }
    return _slowest(streams, seconds)


def prefill_bound(
    footprint: Footprint,
    speeds: Speeds,
    tokens: int,
    chunk: int,
    gpu_share: float = 1.0,
    split: ParallelConfig = ONE_GPU,
) -> Bound:
    """Bounds the prefill speed. Each chunk reads the weights again, and copies its offloaded experts over PCIe."""
    chunks = [min(chunk, tokens - start) for start in range(0, tokens, chunk)]
    experts = sum(expert_bytes_read(footprint, length, split) for length in chunks)
    seconds = {
        "compute": prefill_operations(footprint, tokens, split) / speeds.arithmetic,
        "memory bandwidth": (len(chunks) * non_expert_bytes_read(footprint) + experts) / speeds.memory,
        "PCIe bandwidth": (1 - gpu_share) * experts / speeds.pcie,
        "the GPU interconnect": bytes_sent(footprint, split, tokens) / speeds.peer,
    }
    return _slowest(tokens, seconds)


def _expert_parallel_size(split: ParallelConfig) -> int:
    """Returns the number of ranks among which a layer's experts are divided."""
    return split.ranks if split.is_expert_parallel else 1


def _step_rows(streams: int, split: ParallelConfig) -> tuple[int, int]:
    """Returns the number of tokens in the busiest replica's step, and the number that reach its experts."""
    rows = -(-streams // split.data)
    return rows, streams if split.uses_all_to_all else rows


def _slowest(tokens: int, seconds: dict[str, float]) -> Bound:
    resource = max(seconds, key=seconds.__getitem__)
    return Bound(tokens / seconds[resource], resource)


def _matrices(network: StoredFfn | None) -> tuple[StoredMatrix, ...]:
    return network.matrices if network else ()


def _weights(*matrices: StoredMatrix | None) -> int:
    return sum(matrix.rows * matrix.columns for matrix in matrices if matrix)
