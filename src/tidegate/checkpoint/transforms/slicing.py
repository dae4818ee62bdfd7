"""Slices a stored matrix by rows or columns, without reading it. A quantisation block is never split."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from tidegate.checkpoint.stored import Extent, StoredMatrix
from tidegate.errors import TidegateError
from tidegate.kernels.quant.formats import FP8_SCALES, Format

ZEROS = Path("/dev/zero")


@dataclass(frozen=True)
class _Plane:
    """The layout of a matrix's codes or scales: a row-major grid of cells, each covering `rows` x `columns` weights."""

    rows: int
    columns: int
    cell_bytes: int

    def sliced(self, extent: Extent, columns: int, kept_rows: range, kept_columns: range) -> Extent:
        cell_rows, cell_columns = _cells(kept_rows, self.rows), _cells(kept_columns, self.columns)
        row_bytes = len(_cells(range(columns), self.columns)) * self.cell_bytes
        kept_bytes = len(cell_columns) * self.cell_bytes
        offset = extent.offset + cell_rows.start * row_bytes + cell_columns.start * self.cell_bytes
        if kept_bytes == row_bytes:
            return Extent(extent.path, offset, len(cell_rows) * kept_bytes)
        return Extent(extent.path, offset, len(cell_rows) * kept_bytes, runs=len(cell_rows), stride=row_bytes)


def can_slice_rows(matrix: StoredMatrix, partitions: int) -> bool:
    """Each partition must be whole blocks, or lie inside one block, whose scale it then keeps."""
    block, rows = max(plane.rows for plane in _planes(matrix.format)), matrix.rows // partitions
    return matrix.rows % partitions == 0 and (
        rows % block == 0 or block % rows == 0 or matrix.rows <= block or partitions == 1
    )


def can_slice_columns(matrix: StoredMatrix, partitions: int, step: int) -> bool:
    blocks = step, *(plane.columns for plane in _planes(matrix.format))
    return partitions == 1 or all(matrix.columns % (partitions * block) == 0 for block in blocks)


def slice_rows(matrix: StoredMatrix, partition: int, partitions: int) -> StoredMatrix:
    return _slice(matrix, shard_range(matrix.rows, partition, partitions), range(matrix.columns))


def slice_columns(matrix: StoredMatrix, partition: int, partitions: int) -> StoredMatrix:
    return _slice(matrix, range(matrix.rows), shard_range(matrix.columns, partition, partitions))


def deinterleave_rows(matrix: StoredMatrix, run: int) -> tuple[StoredMatrix, StoredMatrix]:
    """Returns the two matrices whose rows take turns in `matrix`, `run` rows at a time."""
    if (block := max(plane.rows for plane in _planes(matrix.format))) > 1 and run % block:
        raise TidegateError(
            f"{matrix.extents[0].path}: a head's {run} rows share {matrix.format.name} blocks with those of its gate, "
            "which is not supported; use a checkpoint in another format"
        )
    runs, count = matrix.rows // (2 * run), len(_planes(matrix.format))

    def half(index: int) -> StoredMatrix:
        extents = []
        for whole in matrix.extents[:count]:
            run_bytes = whole.nbytes // (2 * runs)
            extents.append(Extent(whole.path, whole.offset + index * run_bytes, runs * run_bytes, runs, 2 * run_bytes))
        return StoredMatrix(matrix.format, runs * run, matrix.columns, (*extents, *matrix.extents[count:]))

    return half(0), half(1)


def zeroed(matrix: StoredMatrix) -> StoredMatrix:
    """Returns a matrix of zeros with the same shape. In every format, codes and scales of zero bits mean zero."""
    count = len(_planes(matrix.format))
    blank = (Extent(ZEROS, 0, extent.nbytes) for extent in matrix.extents[:count])
    return replace(matrix, extents=(*blank, *matrix.extents[count:]))


def shard_range(count: int, partition: int, partitions: int) -> range:
    """Returns the indices, out of `count`, that belong to one partition."""
    return range(count * partition // partitions, count * (partition + 1) // partitions)


def _slice(matrix: StoredMatrix, rows: range, columns: range) -> StoredMatrix:
    extents, planes = matrix.extents, _planes(matrix.format)
    if extents[0].nbytes:  # A placeholder from a config.json has no bytes to slice.
        slices = (
            plane.sliced(extent, matrix.columns, rows, columns) for plane, extent in zip(planes, extents, strict=False)
        )
        extents = (*slices, *extents[len(planes) :])
    return StoredMatrix(matrix.format, len(rows), len(columns), extents)


def _cells(kept: range, per_cell: int) -> range:
    return range(kept.start // per_cell, -(-kept.stop // per_cell))


@cache
def _planes(format: Format) -> tuple[_Plane, ...]:
    """Returns the layout of each extent, except NVFP4's global scale, which every slice keeps whole."""
    nibbles, octets = _Plane(1, 2, 1), _Plane(1, 1, 1)
    if format in FP8_SCALES:
        return octets, _Plane(128, 128, FP8_SCALES[format].nbytes(1, 1))
    match format:
        case Format.INT4_G32:
            return nibbles, _Plane(1, 32, 2)
        case Format.INT4_G128:
            return nibbles, _Plane(1, 128, 2)
        case Format.INT8_G128:
            return octets, _Plane(1, 128, 2)
        case Format.NVFP4:
            return nibbles, _Plane(1, 16, 1)
    return (_Plane(1, *GGML_QUANT_SIZES[GGMLQuantizationType(format.value)]),)
