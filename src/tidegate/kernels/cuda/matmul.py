"""Launches the matmuls with quantized weights: `gemv.cu`, `gemm.cu` and `dequantize.cu`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tidegate.kernels.cuda.compiler import Constants
from tidegate.kernels.cuda.device import Argument, CudaDevice
from tidegate.kernels.layout import (
    GPU_COLUMN_STEP,
    MAX_DENSE_GEMV_ROWS,
    MAX_GEMV_ROWS,
    MAX_GEMV_TOKENS_PER_EXPERT,
    MAX_GRAPH_ROWS,
    FfnLayout,
)
from tidegate.kernels.operands import Matrix
from tidegate.kernels.quant.formats import Format

GEMV_TILE, SMALL_GEMM_TILE, LARGE_GEMM_TILE = 8, 64, 128
MAX_GEMV_IDS = 64  # The GEMV can search this many of the router's choices itself, with a bit for each.
MANY_TILES = 32  # So many tiles fill the GPU several times over.
SHORT_ROW_COLUMNS, LONG_ROW_COLUMNS = 1024, 4096  # An expert's width is short, and all of attention's heads are long.
# A table has room for more tiles than most steps use, and starting a block for each of those would waste time. So
# beyond this many, the GEMV's blocks take several tiles in turn.
MAX_GRID_TILES = 160
MAX_GEMV_WARPS = 12
MAX_GEMM_CHUNKS = 15  # With more chunks in a staged row, a thread block would need over 99 KB of shared memory.
FLOATS = {Format.F32, Format.F16, Format.BF16}
ALIGNED_ROWS = {*FLOATS, Format.Q4_K, Format.Q5_K}  # These allow 16-byte loads as they are stored.

DENSE: Constants = {"ROUTED": False, "ASSIGNMENTS_PER_INPUT": 1, "READS_IDS": False, "EXPERT_BYTES": 0}

Inputs = tuple[Argument, ...]  # weights, tokens, tiles, assignments, x


@dataclass(frozen=True)
class MatmulShape:
    """Describes a [rows, columns] matrix that starts `top_offset` bytes after the weights' address.

    With `bottom`, `top` is a gate projection and `bottom` an up projection, and the kernel fuses them with SiLU.
    """

    rows: int
    columns: int
    top: Format
    top_offset: int = 0
    bottom: Format | None = None
    bottom_offset: int = 0

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.top, self.bottom or self.top

    @property
    def constants(self) -> Constants:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "GATED": self.bottom is not None,
            "Top": self.top,
            "Bottom": self.bottom or self.top,
            "TOP_OFFSET": self.top_offset,
            "BOTTOM_OFFSET": self.bottom_offset if self.bottom else self.top_offset,
        }


def ffn_shapes(layout: FfnLayout) -> tuple[MatmulShape, MatmulShape]:
    gate_and_up = MatmulShape(layout.width, layout.hidden, layout.gate, 0, layout.up, layout.up_offset)
    return gate_and_up, MatmulShape(layout.hidden, layout.width, layout.down, layout.down_offset)


@dataclass(frozen=True)
class Tiles:
    """A tile is some token-expert assignments to one expert, which one thread block multiplies (`moe_tables.cuh`)."""

    table: Tensor  # [tiles, 2], int64: the weights' address, then first | count << 32
    assignments: Tensor  # int32
    tokens: int  # A tile has at most this many: GEMV_TILE, or one of the GEMM's two sizes.


@dataclass(frozen=True)
class ResidentChoices:
    """Takes the place of `Tiles` in a step of a few tokens whose experts are all in VRAM (`block_work.cuh`)."""

    ids: Tensor  # [T, K], int32, with at most GEMV_TILE rows and MAX_GEMV_IDS entries
    first_expert: int  # This is the address of the layer's experts, which follow one another.
    expert_bytes: int


def gemm_tile(gpu: CudaDevice, *formats: Format) -> int:
    """Returns the number of tokens in the GEMM tile of a long prompt.

    A larger tile dequantizes each weight less often, but needs Hopper, and more registers than some formats leave.
    """
    return LARGE_GEMM_TILE if gpu.uses_wgmma and {*FLOATS, Format.Q8_0}.isdisjoint(formats) else SMALL_GEMM_TILE


def routed_tile(gpu: CudaDevice, layout: FfnLayout, rows: int, tokens_per_expert: float) -> int:
    """Returns the number of tokens in a tile of routed experts, which also chooses their kernel."""
    if rows <= MAX_GEMV_ROWS or tokens_per_expert <= MAX_GEMV_TOKENS_PER_EXPERT:
        return GEMV_TILE
    # Steps without a graph all take the same tile, because the warm-up runs only one of them.
    if rows <= MAX_GRAPH_ROWS and tokens_per_expert <= SMALL_GEMM_TILE / 2:
        return SMALL_GEMM_TILE
    return gemm_tile(gpu, layout.gate, layout.up, layout.down)


def to_mma_order(x: Tensor, out: Tensor) -> Tensor:
    """Permutes the columns of x to MMA order, in which `gemm.cu` reads its activations."""
    # The dimensions are the K step, lane / 2, the fragment, lane % 2, and the BF16 pair within the fragment.
    pairs = x.view(torch.int32).view(-1, 2, 2, 2, 8)
    out.view(torch.int32).view(-1, 2, 8, 2, 2).copy_(pairs.permute(0, 2, 4, 1, 3))
    return out


def matmul(gpu: CudaDevice, shape: MatmulShape, weights: Tensor, x: Tensor, out: Tensor) -> None:
    """Multiplies every row of x by the same weights, with the GEMV kernel up to MAX_DENSE_GEMV_ROWS."""
    count = x.shape[0]
    if count <= MAX_DENSE_GEMV_ROWS:
        launch, tokens = _gemv, next((tile for tile in (GEMV_TILE, 16) if count <= tile), MAX_GEMV_ROWS)
    else:
        launch, tokens = _gemm, gemm_tile(gpu, *shape.formats)
    constants = {**shape.constants, **DENSE, "TOKENS": tokens}
    launch(gpu, shape, constants, -(-count // tokens), (weights, count, None, None, x), out)


def routed_matmul(gpu: CudaDevice, shape: MatmulShape, work: Tiles | ResidentChoices, x: Tensor, out: Tensor) -> None:
    """Multiplies each assignment by its expert. `out` has a row for each, and x for each assignment or token."""
    constants = {**shape.constants, **DENSE, "ROUTED": True, "ASSIGNMENTS_PER_INPUT": len(out) // len(x)}
    if isinstance(work, ResidentChoices):
        constants |= {"READS_IDS": True, "EXPERT_BYTES": work.expert_bytes, "TOKENS": GEMV_TILE}
        _gemv(gpu, shape, constants, len(out), (work.first_expert, len(out), None, work.ids, x), out)
    else:
        launch, tiles = _gemv if work.tokens == GEMV_TILE else _gemm, len(work.table)
        inputs = None, tiles, work.table, work.assignments, x
        launch(gpu, shape, constants | {"TOKENS": work.tokens}, tiles, inputs, out)


def get_rows(gpu: CudaDevice, matrix: Matrix, row_ids: Tensor | None, out: Tensor) -> None:
    """Dequantizes the rows `row_ids` of the matrix, or all of them."""
    constants: Constants = {
        "Stored": matrix.format,
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
        "Output": out.dtype,
    }
    gpu.run_cuda("dequantize", constants, (-(-out.numel() // (16 * 256)), 1), 256, matrix.data, row_ids, len(out), out)


class GemvSplit(NamedTuple):
    warps: int  # These share a row's K steps,
    unroll: int  # and each loads this many steps at once,
    row_tiles: int  # for this many times 16 rows.


def gemv_split(shape: MatmulShape, tokens: int, tiles: int, is_routed: bool) -> GemvSplit:
    """These choices measured best on an H100. Fewer warps suit a launch that has thread blocks to spare.

    With many tokens or tiles, reading x costs more than reading the weights, so each load of x serves twice as many
    rows. Staged formats lack the shared memory for that, and floats the registers.
    """
    steps = shape.columns // GPU_COLUMN_STEP
    unroll = 1 if steps % 2 else 2
    has_many_tokens, has_many_tiles = tokens > GEMV_TILE, tiles >= MANY_TILES
    has_room = not any(format in FLOATS or _staged_chunks(format, unroll) for format in shape.formats)
    most_warps = min(max(steps // unroll // 4, 2) if has_many_tiles else max(steps // unroll // 2, 4), MAX_GEMV_WARPS)
    row_tiles = 2 if (has_many_tokens or has_many_tiles) and has_room else 1
    if has_room and unroll == 2:
        is_short, is_long = shape.columns <= SHORT_ROW_COLUMNS, shape.columns > LONG_ROW_COLUMNS
        is_projection = not is_routed and shape.bottom is None
        if has_many_tokens and is_long:  # Such a matrix has few rows, so each of its few blocks must fill an SM.
            most_warps, unroll, row_tiles = MAX_GEMV_WARPS, 1, tokens // 16
        elif has_many_tokens and not is_short:  # Their sums leave no registers for a second K step.
            most_warps, unroll = 4, 1
        elif (is_projection and not is_short and not is_long) or (has_many_tiles and shape.bottom):
            most_warps = 4
    warps = max(warps for warps in range(1, most_warps + 1) if steps // unroll % warps == 0)
    return GemvSplit(warps, unroll, row_tiles)


def _staged_chunks(format: Format, steps: int) -> int:
    """Returns how many 16-byte chunks a row takes in `staging.cuh`. The number is odd, to avoid bank conflicts."""
    if format in ALIGNED_ROWS or not format.is_rowwise:
        return 0
    return -(-(format.nbytes(1, steps * GPU_COLUMN_STEP) + 14) // 16) | 1


def _gemv(gpu: CudaDevice, shape: MatmulShape, constants: Constants, tiles: int, inputs: Inputs, out: Tensor) -> None:
    tokens, is_routed = constants["TOKENS"], bool(constants["ROUTED"])
    assert isinstance(tokens, int)
    warps, unroll, row_tiles = gemv_split(shape, tokens, tiles, is_routed)
    top, bottom = (_staged_chunks(format, unroll) for format in shape.formats)
    split = {"WARPS": warps, "UNROLL": unroll, "ROW_TILES": row_tiles, "TOP_CHUNKS": top, "BOTTOM_CHUNKS": bottom}
    stride = 32 if Format.Q4_K in shape.formats else 64  # `packed_weights.cuh` says why.
    constants = {**constants, **split, "FRAGMENT_STRIDE": stride, "Output": out.dtype}
    constants["TAKES_SEVERAL_TILES"] = several = is_routed and tiles > MAX_GRID_TILES
    grid = -(-shape.rows // (row_tiles * (8 if shape.bottom else 16))), MAX_GRID_TILES if several else tiles
    shared = warps * 8 * (top + bottom) * 16
    gpu.run_cuda("gemv", constants, grid, 32 * warps, *inputs, out, out.stride(0), shared=shared)


def _gemm(gpu: CudaDevice, shape: MatmulShape, constants: Constants, tiles: int, inputs: Inputs, out: Tensor) -> None:
    tokens = constants["TOKENS"]
    assert isinstance(tokens, int)
    top, bottom = (_staged_chunks(format, 2) for format in shape.formats)
    if shape.columns % (2 * GPU_COLUMN_STEP) or min(top, bottom) == 0 or max(top, bottom) > MAX_GEMM_CHUNKS:
        top = bottom = 0
    stages = 2 if top else 3
    # A tile that could be larger leaves registers for three small thread blocks, which hide each other's waits.
    warps, blocks_per_sm = (4, 3) if tokens < gemm_tile(gpu, *shape.formats) else (8, 1)
    constants = {**constants, "WARPS": warps, "BLOCKS_PER_SM": blocks_per_sm, "STAGES": stages}
    constants |= {"TOP_CHUNKS": top, "BOTTOM_CHUNKS": bottom}
    constants["FRAGMENT_STRIDE"] = 32  # MMA order rests on this.
    grid = -(-shape.rows // (warps * (16 if shape.bottom else 32))), tiles
    shared = stages * tokens * GPU_COLUMN_STEP * 2 + warps * 16 * (top + bottom) * 16
    gpu.run_cuda("gemm", constants, grid, 32 * warps, *inputs, out, shared=shared)
