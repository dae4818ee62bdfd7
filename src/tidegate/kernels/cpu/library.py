"""Wraps the native CPU library, and checks every dtype and shape that it relies on."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_void_p
from functools import cache, partial

import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from tidegate.errors import TidegateError
from tidegate.kernels.cpu import bindings as c
from tidegate.kernels.cpu.host_cache import HostCache
from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer
from tidegate.kernels.layout import CONV_WIDTH, FfnLayout, KvType, StateLayout
from tidegate.kernels.operands import BatchRows, HeadNorms, KvLayer, ResidualUpdate, Rotation, Router
from tidegate.kernels.progress import note_progress
from tidegate.kernels.quant.formats import FP8_SCALES, Format

# These describe the mailbox, the struct in pinned memory through which a CUDA graph sends jobs to the CPU. They must
# agree with `cpu/csrc/mailbox.h`.
MAILBOX_ASSIGNMENTS = 8192
MAILBOX_BYTES = 98688
MAILBOX_FAILED = 132  # This is the offset of the `failed` flag.

SKIPPED = -1  # An assignment with this as its expert's address gets a result of zero.

F32, I64 = torch.float32, torch.int64
_KV_TYPE_IDS = {KvType.BF16: 0, KvType.FP8: 1, KvType.INT8: 2, KvType.F32: 3}
_PLANE_COLUMNS = {
    **dict.fromkeys(FP8_SCALES, 16),
    Format.INT4_G32: 32,
    Format.INT4_G128: 128,
    Format.INT8_G128: 128,
    Format.NVFP4: 16,
    Format.Q8_PLANES: 32,
}


class CpuLibrary:
    """Runs kernels on a pool of `threads` threads, of which the caller is one. Concurrent calls run one at a time.

    For weights that are integer codes, the activations are quantized to 8 bits in groups of 32; for other weights they
    stay in fp32. A method with no description does what the one of the same name in `reference.py` does.
    """

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        usable = instruction_sets()
        self.instruction_set = instruction_set or usable[0]
        if self.instruction_set not in usable:
            raise ValueError(f"this processor has {', '.join(usable)}, but not {instruction_set}")
        if threads < 1:
            raise ValueError(f"the library needs at least one thread, not {threads}")
        self._handle = c_void_p()
        _raise_failure(c.native().tg_open(threads, usable.index(self.instruction_set), byref(self._handle)))
        self._keep_alive: list[object] = []
        self._record: Callable[[Callable[[], None]], None] | None = None
        self._release = weakref.finalize(self, _release, self._handle, self._keep_alive)

    def close(self) -> None:
        """Stops all threads. No call may be under way."""
        self._release()

    def linear(self, x: Tensor, data: Tensor, format: Format, rows: int, out: Tensor) -> None:
        """Writes x [T, columns] times the transposed matrix to `out` [T, rows], whose rows may have any stride."""
        tokens, columns = x.shape
        matrix = _matrix(data, format, rows, columns)
        target = _columns("out", out, tokens, rows)
        self._call("tg_linear", _address("x", x, F32, tokens, columns), tokens, *matrix, target.data, target.stride)

    def get_rows(self, data: Tensor, format: Format, rows: int, columns: int, row_ids: Tensor, out: Tensor) -> None:
        """Dequantizes the matrix's rows `row_ids` [T] to `out` [T, columns]."""
        count = row_ids.numel()
        ids, target = _address("row_ids", row_ids, I64, count), _address("out", out, F32, count, columns)
        self._call("tg_get_rows", *_matrix(data, format, rows, columns), ids, count, target)

    def ffn(self, x: Tensor, layout: FfnLayout, addresses: Tensor, tokens: Tensor, out: Tensor) -> None:
        """Computes out[i] = down(silu(gate(v)) * up(v)), for v = x[tokens[i]] and the network at addresses[i].

        The caller keeps those networks in host memory. Assignments with the same address share one pass over it.
        """
        rows, count = x.shape[0], addresses.numel()
        source, target = _address("x", x, F32, rows, layout.hidden), _address("out", out, F32, count, layout.hidden)
        assignments = _address("addresses", addresses, I64, count), _address("tokens", tokens, I64, count), count
        self._call("tg_ffn", source, rows, _ffn_layout(layout), *assignments, target)

    def add_norm(
        self, residual: Tensor, update: ResidualUpdate | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        tokens, hidden = residual.shape
        _check_multiple("a norm", 16, hidden)
        c_update = c.ResidualUpdate(update.scale if update else 0.0)
        if update and update.dense is not None:
            c_update.dense = _address("dense", update.dense, F32, tokens, hidden)
        if update and update.expert_outputs is not None and update.topk_weights is not None:
            c_update.top_k = top_k = update.topk_weights.shape[1]
            c_update.expert_outputs = _address("expert_outputs", update.expert_outputs, F32, tokens, top_k, hidden)
            c_update.topk_weights = _address("topk_weights", update.topk_weights, F32, tokens, top_k)
        residual_arguments = _address("residual", residual, F32, tokens, hidden), tokens, hidden
        norm = _address("weight", weight, F32, hidden), eps
        self._call("tg_add_norm", *residual_arguments, c_update, *norm, _address("out", out, F32, tokens, hidden))

    def topk_experts(self, logits: Tensor, router: Router, ids: Tensor, topk_weights: Tensor) -> None:
        """Turns the router's logits, [T, E], into the top-k ids and weights, both [T, K]."""
        tokens, experts = logits.shape
        if not 0 < router.top_k <= experts:
            raise ValueError(f"cannot choose {router.top_k} of {experts} experts")
        bias = None if router.bias is None else _address("bias", router.bias, F32, experts)
        c_router = c.Router(bias, experts, router.top_k, router.is_softmax, router.softcap or 0.0, router.scale)
        chosen = (
            _address("ids", ids, I64, tokens, router.top_k),
            _address("topk_weights", topk_weights, F32, tokens, router.top_k),
        )
        self._call("tg_topk_experts", _address("logits", logits, F32, tokens, experts), tokens, c_router, *chosen)

    def rope_and_cache(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        norms: HeadNorms | None,
        rotation: Rotation,
        rows: BatchRows,
        kv: KvLayer,
        out: Tensor,
    ) -> None:
        (q, k, v), (tokens, heads, _) = qkv, out.shape
        head_dim, kv_width = kv.layout.head_dim, kv.layout.heads * kv.layout.head_dim
        projections = c.Projections(
            _columns("q", q, tokens, heads * head_dim),
            _columns("k", k, tokens, kv_width),
            _columns("v", v, tokens, kv_width),
            query_heads=heads,
        )
        if norms:
            projections.q_norm = _address("q's norm", norms.q, F32, head_dim)
            projections.k_norm = _address("k's norm", norms.k, F32, head_dim)
            projections.eps = norms.eps
        rope = c.Rotation(
            _address("cos", rotation.cos, F32, tokens, head_dim),
            _address("sin", rotation.sin, F32, tokens, head_dim),
            _address("partners", rotation.partners, torch.int32, head_dim),
        )
        target = _address("out", out, F32, tokens, heads, head_dim)
        self._call("tg_rope_and_cache", projections, rope, _rows(rows, tokens), _pages(kv), target)

    def attend(
        self, q: Tensor, gate: Tensor | None, scale: float, rows: BatchRows, kv: KvLayer, is_sigmoid: bool, out: Tensor
    ) -> None:
        (tokens, heads, _), head_dim = q.shape, kv.layout.head_dim
        if heads == 0 or heads % kv.layout.heads:
            raise ValueError(f"{heads} query heads do not share {kv.layout.heads} key-value heads evenly")
        queries = c.Queries(
            _address("q", q, F32, tokens, heads, head_dim), heads=heads, scale=scale, is_sigmoid=is_sigmoid
        )
        if gate is not None:
            queries.gates_per_head = 1 if gate.shape[-1] == heads else head_dim
            queries.gate = _columns("gate", gate, tokens, heads * queries.gates_per_head)
        target = _address("out", out, F32, tokens, heads * head_dim)
        self._call("tg_attend", queries, _rows(rows, tokens), _pages(kv), target)

    def delta_net(
        self, inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer, out: Tensor
    ) -> None:
        tokens, layout, entries = len(inputs), states.layout, len(segments)
        source = _columns("inputs", inputs, tokens, sum(layout.input_widths)), tokens
        table = _address("segments", segments, I64, entries, 4), entries
        target = _address("out", out, F32, tokens, layout.output_width)
        self._call("tg_delta_net", _delta_net(weights, layout), *source, *table, _states(states), target)

    def locate(self, cache: HostCache, first: int, ids: Tensor, evict_first: bool, addresses: Tensor) -> None:
        """Writes the addresses of the experts `first + ids`, valid until the next call, or SKIPPED for a negative id.

        Missing experts are read into the least recently used slots. With `evict_first`, they are the next to go.
        """
        experts = _address("ids", ids, I64, *addresses.shape), ids.numel(), first
        self._call("tg_locate", cache.native, *experts, evict_first, _address("addresses", addresses, I64, *ids.shape))

    def read(self, cache: HostCache, first: int, ids: Tensor, targets: Tensor) -> None:
        """Reads the experts `first + ids` to the addresses `targets`, bypassing the cache."""
        experts = _address("ids", ids, I64, len(targets)), len(ids), first
        self._call("tg_read", cache.native, *experts, _address("targets", targets, I64, len(ids)))

    def serve(
        self, mailbox: Tensor, x: Tensor, out: Tensor, layouts: Sequence[FfnLayout], cache: HostCache | None = None
    ) -> None:
        """Starts a native thread that answers each job in `mailbox` with `ffn` or `locate`, until `close`."""
        rows, hidden = x.shape
        mailbox_address = _address("mailbox", mailbox, torch.uint8, MAILBOX_BYTES)
        source, target = (
            _address("x", x, torch.bfloat16, rows, hidden),
            _address("out", out, F32, len(out), hidden),
        )
        if mailbox_address % 64:
            raise ValueError("the mailbox must start on a cache line")
        if {layout.hidden for layout in layouts} != {hidden}:
            raise ValueError(f"there must be at least one layout, and each must be as wide as x, {hidden}")
        table = (c.FfnLayout * len(layouts))(*map(_ffn_layout, layouts))
        buffers = mailbox_address, source, rows, target, len(out)
        self._call("tg_serve", *buffers, table, len(layouts), cache.native if cache else None)
        self._keep_alive.extend([mailbox, x, out, cache])

    def check_mailbox(self) -> None:
        """Raises the error of the mailbox job that failed, if one has."""
        self._call("tg_check_mailbox")

    @contextmanager
    def recording_calls(self, record: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """Passes `record` each native call, already checked, as a function that repeats it while its tensors live."""
        self._record = record
        try:
            yield
        finally:
            self._record = None

    def _call(self, function: str, *arguments: object) -> None:
        if not self._handle:
            raise RuntimeError("the CPU library is closed")
        _raise_failure(getattr(c.native(), function)(self._handle, *arguments))
        note_progress()
        if self._record:
            self._record(partial(self._call, function, *arguments))


def instruction_sets() -> list[str]:
    """Returns the instruction sets that both the library and this processor have, the fastest first."""
    names = map(c.native().tg_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def column_multiple(format: Format) -> int:
    """Returns the number of which a matrix's column count must be a multiple."""
    if format.is_rowwise:
        return max(16, GGML_QUANT_SIZES[GGMLQuantizationType(format.value)][0])
    return _PLANE_COLUMNS[format]


def _release(handle: c_void_p, keep_alive: list[object]) -> None:
    c.native().tg_close(handle)
    handle.value = None
    keep_alive.clear()


def _raise_failure(message: bytes | None) -> None:
    if message and message.startswith(b"an expert could not be read"):
        raise TidegateError(f"{message.decode()}; check the disk and the file, and start again")
    if message is not None:
        raise RuntimeError(message.decode())


def _address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous {dtype} {list(shape)} on the CPU, not {_described(tensor)}")
    return tensor.data_ptr()


def _columns(name: str, tensor: Tensor, *shape: int) -> c.Columns:
    if tensor.dtype != F32 or tensor.shape != shape or not tensor.is_cpu or (shape[1] > 1 and tensor.stride(1) != 1):
        raise ValueError(
            f"{name} must be {F32} {list(shape)} on the CPU with contiguous rows, not {_described(tensor)}"
        )
    return c.Columns(tensor.data_ptr(), tensor.stride(0))


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"


def _check_multiple(what: str, multiple: int, columns: int) -> None:
    if columns <= 0 or columns % multiple:
        raise ValueError(f"{what} needs a multiple of {multiple} columns, not {columns}")


@cache
def _matrix_bytes(format: Format, rows: int, columns: int) -> int:
    """Returns the matrix's size, and refuses a shape that the format cannot have."""
    _check_multiple(format.name, column_multiple(format), columns)
    return format.nbytes(rows, columns)


def _matrix(data: Tensor, format: Format, rows: int, columns: int) -> tuple[int, int, int, int]:
    """Returns the C arguments for the matrix at the start of `data`, which may be longer."""
    address = _address("data", data, torch.uint8, max(_matrix_bytes(format, rows, columns), data.numel()))
    if address % 2:
        raise ValueError("a matrix must start at an even address")
    return address, format.value, rows, columns


@cache
def _ffn_layout(layout: FfnLayout) -> c.FfnLayout:
    _matrix_bytes(layout.gate, layout.width, layout.hidden)
    _matrix_bytes(layout.up, layout.width, layout.hidden)
    _matrix_bytes(layout.down, layout.hidden, layout.width)
    formats = layout.gate.value, layout.up.value, layout.down.value
    return c.FfnLayout(layout.hidden, layout.width, *formats, layout.up_offset, layout.down_offset, layout.nbytes)


def _rows(rows: BatchRows, count: int) -> c.BatchRows:
    blocks = 0 if rows.blocks is None else rows.blocks.shape[0]
    return c.BatchRows(
        _address("positions", rows.positions, I64, count),
        _address("sequences", rows.sequences, I64, count),
        None if rows.blocks is None else _address("blocks", rows.blocks, I64, blocks, 2),
        count,
        rows.decode_rows,
        blocks,
    )


def _pages(kv: KvLayer) -> c.Pages:
    layout, pool_bytes, (sequences, width) = kv.layout, kv.pool.numel(), kv.table.shape
    _check_multiple("a head", 16, layout.head_dim)
    pool = _address("pool", kv.pool, torch.uint8, pool_bytes), pool_bytes
    table = _address("table", kv.table, I64, sequences, width), sequences, width
    shape = layout.heads, layout.head_dim, _KV_TYPE_IDS[layout.type]
    return c.Pages(*pool, *table, kv.offset, layout.nbytes, *shape, kv.window or 0)


def _delta_net(weights: DeltaNetWeights, layout: StateLayout) -> c.DeltaNet:
    _check_multiple("a key head", 16, layout.key_dim)
    _check_multiple("a value head", 16, layout.value_dim)
    if layout.value_heads % layout.key_heads:
        raise ValueError(f"{layout.value_heads} value heads do not share {layout.key_heads} key heads evenly")
    return c.DeltaNet(
        _address("conv", weights.conv, F32, layout.conv_channels, CONV_WIDTH),
        _address("decay", weights.decay, F32, layout.value_heads),
        _address("dt_bias", weights.dt_bias, F32, layout.value_heads),
        _address("norm", weights.norm, F32, layout.value_dim),
        weights.eps,
        layout.key_heads,
        layout.value_heads,
        layout.key_dim,
        layout.value_dim,
        weights.is_tiled,
    )


def _states(states: StateLayer) -> c.States:
    table, pool_bytes = states.table, states.pool.numel()
    if table.dtype != I64 or table.ndim != 1 or not table.is_cpu:
        raise ValueError(f"the table of states must be a vector of {I64} on the CPU, not {_described(table)}")
    pool = _address("pool", states.pool, torch.uint8, pool_bytes), pool_bytes
    return c.States(*pool, table.data_ptr(), table.stride(0), len(table))
