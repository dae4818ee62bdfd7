"""Cuts a quantized matrix into blocks of rows, so that the reference can multiply a large one in little memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tidegate.kernels.operands import Matrix
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels

BLOCK_ROWS = 512  # This is a multiple of the 128 rows that share an FP8 scale.
FOUR_BIT_PLANES = {Format.INT4_G32, Format.INT4_G128, Format.NVFP4}


class BlockwiseReference(Kernels):
    """Runs the reference kernels on the CPU, for weights that may be on a GPU."""

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor | None = None) -> Tensor:
        blocks = (row_block(matrix, first) for matrix in matrices for first in range(0, matrix.rows, BLOCK_ROWS))
        return torch.cat([Kernels.linear(self, x, [block]) for block in blocks], dim=1, out=out)


def row_block(matrix: Matrix, first: int) -> Matrix:
    """Returns up to BLOCK_ROWS rows from `first`, a multiple of that number, as a matrix on the CPU."""
    format, columns, end = matrix.format, matrix.columns, min(first + BLOCK_ROWS, matrix.rows)
    if format.is_rowwise:
        byte_ranges = [(format.nbytes(first, columns), format.nbytes(end, columns))]
    else:
        # All the codes come first, then all the scales, and last what the whole matrix shares.
        row_bytes, shared_bytes = columns // 2 if format in FOUR_BIT_PLANES else columns, format.nbytes(0, columns)
        scales_first, scales_end, total = (
            (matrix.rows - rows) * row_bytes + format.nbytes(rows, columns) - shared_bytes
            for rows in (first, end, matrix.rows)
        )
        byte_ranges = [(first * row_bytes, end * row_bytes), (scales_first, scales_end), (total, total + shared_bytes)]
    return Matrix(
        torch.cat([matrix.data[start:stop].cpu() for start, stop in byte_ranges]), format, end - first, columns
    )
