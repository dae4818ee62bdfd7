"""Products with stored weights on the GPU: launches of `narrow.cu`, `wide.cu` and `expand.cu`."""

from dataclasses import dataclass

from torch import Tensor

from tidegate.kernels.compiler import Constants
from tidegate.kernels.formats import Format
from tidegate.kernels.gpu_device import Gpu
from tidegate.kernels.layout import FEW_ROWS, GPU_COLUMN_STEP, FfnLayout
from tidegate.kernels.operands import Matrix

NARROW_TILE = 8
EAGER = False
WIDE_WARPS, WIDE_STAGES = 8, 3


@dataclass(frozen=True)
class Shape:
    """[rows, columns] at `top_offset` from the weights' address; with `bottom`, a gate and an up projection."""

    rows: int
    columns: int
    top: Format
    top_offset: int = 0
    bottom: Format | None = None
    bottom_offset: int = 0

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


def ffn_shapes(layout: FfnLayout) -> tuple[Shape, Shape]:
    gate_and_up = Shape(layout.width, layout.hidden, layout.gate, 0, layout.up, layout.up_offset)
    return gate_and_up, Shape(layout.hidden, layout.width, layout.down, layout.down_offset)


@dataclass(frozen=True)
class Tiles:
    """Routed work, as `tile.cuh` describes it."""

    table: Tensor  # [tiles, 2], int64: the weights' address, then first | count << 32
    pairs: Tensor  # int32
    tokens: int  # the most in a tile: NARROW_TILE, or a `wide_tile`


def wide_tile(layout: FfnLayout, tokens_per_expert: float) -> int:
    """Larger tiles unpack each weight less often, as far as the registers that the weights leave allow."""
    if tokens_per_expert <= 32:
        return 32
    return 96 if {layout.gate, layout.up, layout.down} <= {Format.Q4_K, Format.Q8_PLANES} else 64


def multiply(gpu: Gpu, shape: Shape, weights: Tensor, x: Tensor, out: Tensor) -> None:
    """Every row of x with the same weights."""
    count = len(x)
    tokens = next((tile for tile in (NARROW_TILE, 16, FEW_ROWS) if count <= tile), 64)
    constants = {"ROUTED": False, "PAIRS_PER_INPUT": 1, "TOKENS": tokens}
    launch = _narrow if count <= FEW_ROWS else _wide
    launch(gpu, shape, constants, -(-count // tokens), weights, count, None, None, x, out)


def multiply_routed(gpu: Gpu, shape: Shape, tiles: Tiles, x: Tensor, out: Tensor) -> None:
    """`out` has a row for each pair, and x one for each pair or for each token."""
    constants = {"ROUTED": True, "PAIRS_PER_INPUT": len(out) // len(x), "TOKENS": tiles.tokens}
    launch = _narrow if tiles.tokens == NARROW_TILE else _wide
    launch(gpu, shape, constants, len(tiles.table), None, 0, tiles.table, tiles.pairs, x, out)


def expand(gpu: Gpu, matrix: Matrix, row_ids: Tensor | None, out: Tensor) -> None:
    constants: Constants = {
        "Stored": matrix.format,
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
        "Output": out.dtype,
    }
    gpu.run_cuda("expand", constants, (-(-out.numel() // (16 * 256)), 1), 256, matrix.data, row_ids, len(out), out)


def narrow_split(shape: Shape) -> tuple[int, int]:
    """How many warps share a row's steps, and how many steps each loads at once."""
    steps = shape.columns // GPU_COLUMN_STEP
    in_flight = next(n for n in (4, 2, 1) if steps % n == 0 and (n < 4 or shape.top is Format.Q4_K))
    return next(n for n in range(12, 0, -1) if steps // in_flight % n == 0), in_flight


def _narrow(gpu: Gpu, shape: Shape, constants: Constants, tiles: int, *arguments: Tensor | int | None) -> None:
    out = arguments[-1]
    assert isinstance(out, Tensor)
    warps, in_flight = narrow_split(shape)
    constants = {
        **shape.constants,
        **constants,
        "WARPS": warps,
        "IN_FLIGHT": in_flight,
        "EAGER": EAGER,
        "Output": out.dtype,
    }
    grid = -(-shape.rows // (8 if shape.bottom else 16)), tiles
    gpu.run_cuda("narrow", constants, grid, 32 * warps, *arguments, out.stride(0))


def _wide(gpu: Gpu, shape: Shape, constants: Constants, tiles: int, *arguments: Tensor | int | None) -> None:
    tokens = constants["TOKENS"]
    assert isinstance(tokens, int)
    constants = {**shape.constants, **constants, "WARPS": WIDE_WARPS, "STAGES": WIDE_STAGES}
    grid = -(-shape.rows // (WIDE_WARPS * (16 if shape.bottom else 32))), tiles
    shared = WIDE_STAGES * tokens * GPU_COLUMN_STEP * 2
    gpu.run_cuda("wide", constants, grid, 32 * WIDE_WARPS, *arguments, shape.rows, shared=shared)
