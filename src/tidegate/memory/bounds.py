"""Upper bounds on speed: the least that a step must move or compute, over the most that the hardware can."""

from dataclasses import dataclass

from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.stored import StoredFfn, StoredMatrix
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.memory.footprint import Footprint, projections


@dataclass(frozen=True)
class Speeds:
    """Bytes a second, but for `arithmetic`, which is dense BF16 operations a second."""

    memory: float  # the device's own
    arithmetic: float
    link: float  # from host memory to the device
    host_memory: float


@dataclass(frozen=True)
class Bound:
    tokens_per_s: float
    resource: str  # the one that sets it


def experts_touched(config: ModelConfig, tokens: int) -> float:
    """In one layer, if the tokens choose independently. Real ones overlap more."""
    return config.experts * (1 - (1 - config.top_k / config.experts) ** tokens)


def trunk_bytes_read(footprint: Footprint) -> int:
    """By any step. It only looks rows up in the embedding, unless that is the head too."""
    model = footprint.model
    return footprint.trunk_bytes - (0 if model.head is model.embedding else model.embedding.nbytes)


def expert_bytes_read(footprint: Footprint, tokens: int) -> float:
    return experts_touched(footprint.model.config, tokens) * footprint.expert_column_bytes


def kv_bytes_read(footprint: Footprint, depth: int) -> int:
    """By one token that has `depth` before it."""
    positions = sum(min(depth, layer.window or depth) for layer in footprint.model.config.layers)
    return positions * footprint.kv_layout.nbytes // PAGE_TOKENS


def decode_bytes(footprint: Footprint, depth: int, streams: int = 1) -> float:
    """Read by a step that gives each stream one token."""
    weights = trunk_bytes_read(footprint) + expert_bytes_read(footprint, streams)
    return weights + streams * kv_bytes_read(footprint, depth)


def prefill_operations(footprint: Footprint, tokens: int) -> int:
    """A multiplication and an addition for each weight that a token meets, and for each key and value it sees."""
    config, products = footprint.model.config, 0
    for layer, shape in zip(footprint.model.layers, config.layers, strict=True):
        routed = layer.experts[: config.top_k]
        matrices = [*projections(layer), layer.output, layer.router]
        matrices += [matrix for network in (layer.ffn, *routed) if network for matrix in _matrices(network)]
        window = min(shape.window or tokens, tokens)
        pairs = window * (window + 1) // 2 + (tokens - window) * window
        products += tokens * sum(matrix.rows * matrix.columns for matrix in matrices if matrix)
        products += pairs * 2 * shape.heads * config.head_dim
    return 2 * products


def decode_bound(footprint: Footprint, speeds: Speeds, depth: int, streams: int = 1, hit_rate: float = 1.0) -> Bound:
    """For all streams together. An expert that misses is read from host memory, whether by the link or by the CPU."""
    missed = (1 - hit_rate) * expert_bytes_read(footprint, streams)
    seconds = {
        "memory bandwidth": (decode_bytes(footprint, depth, streams) - missed) / speeds.memory,
        "host memory bandwidth": missed / speeds.host_memory,
    }
    return _slowest(streams, seconds)


def prefill_bound(footprint: Footprint, speeds: Speeds, tokens: int, chunk: int, resident_share: float = 1.0) -> Bound:
    """Each chunk reads the weights again, and brings over the link those of its experts that are not resident."""
    chunks = [min(chunk, tokens - start) for start in range(0, tokens, chunk)]
    experts = sum(expert_bytes_read(footprint, length) for length in chunks)
    seconds = {
        "arithmetic": prefill_operations(footprint, tokens) / speeds.arithmetic,
        "memory bandwidth": (len(chunks) * trunk_bytes_read(footprint) + experts) / speeds.memory,
        "the link": (1 - resident_share) * experts / speeds.link,
    }
    return _slowest(tokens, seconds)


def _slowest(tokens: int, seconds: dict[str, float]) -> Bound:
    resource = max(seconds, key=seconds.__getitem__)
    return Bound(tokens / seconds[resource], resource)


def _matrices(network: StoredFfn) -> tuple[StoredMatrix, ...]:
    return network.gate, network.up, network.down
