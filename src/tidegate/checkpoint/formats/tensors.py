"""Looks up a checkpoint's tensors by name, and groups a weight's codes and scales into one matrix with a format."""

import math
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from tidegate.checkpoint.names import WRAPPED_PREFIX
from tidegate.checkpoint.stored import Extent, StoredMatrix
from tidegate.errors import TidegateError
from tidegate.kernels.quant.formats import FP8_SCALES, Format

COLUMN_MULTIPLE = 32  # The kernels read a row in steps of at least this many columns.
FP8_BLOCK_SIDE = 128
NVFP4_GROUP = 16
FLOATS = ("F32", "F16", "BF16")
ROWWISE = {format.name: format for format in Format if format.is_rowwise}
FP8_BY_SCALE_TYPE = {scales.name: format for format, scales in FP8_SCALES.items()}
# The keys are the number of codes in a 32-bit word, and the group size.
PACKED_INTEGERS = {(8, 32): Format.INT4_G32, (8, 128): Format.INT4_G128, (4, 128): Format.INT8_G128}

Shape = tuple[int, ...]


@dataclass(slots=True)
class Tensor:
    name: str
    dtype: str  # as safetensors or GGUF spells it; the two agree on F32, F16 and BF16
    shape: Shape  # in PyTorch's order, with the outermost dimension first
    extent: Extent


class TensorTable:
    """Each lookup removes its tensors from the table, so that those left at the end are the unexpected ones."""

    def __init__(self, path: Path, tensors: list[Tensor]) -> None:
        self.path = path
        self._unused: dict[str, Tensor] = {}
        for tensor in tensors:
            if self._unused.setdefault(tensor.name, tensor) is not tensor:
                raise self._damaged(f"tensor {tensor.name!r} appears twice")

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def has_weight(self, stem: str) -> bool:
        return any(stem + suffix in self for suffix in ("", ".weight", ".weight_packed"))

    def is_wrapped(self) -> bool:
        """Tells whether the text model is stored as a part of a multimodal one."""
        return any(name.startswith(WRAPPED_PREFIX) for name in self._unused)

    def shape(self, name: str) -> Shape | None:
        return self._unused[name].shape if name in self else None

    def gate_rows(self, stem: str, heads: int, head_dim: int) -> int:
        """Returns an attention gate's rows. Only its shape tells whether it gates each head or each element."""
        shape = self.shape(f"{stem}.weight") or self.shape(f"{stem}.weight_packed")
        return heads * head_dim if shape and shape[0] == heads * head_dim else heads

    def vector(self, name: str, length: int) -> StoredMatrix:
        tensor = self._take(name, (length,), FLOATS)
        return StoredMatrix(Format[tensor.dtype], 1, length, (tensor.extent,))

    def small(self, name: str, rows: int, columns: int) -> StoredMatrix:
        """Returns a few floats. Files differ in where they put dimensions of 1, so those are not compared."""
        stored = self.shape(name) or ()
        is_alike = [size for size in stored if size != 1] == [size for size in (rows, columns) if size != 1]
        tensor = self._take(name, stored if is_alike else (rows, columns), FLOATS)
        return StoredMatrix(Format[tensor.dtype], rows, columns, (tensor.extent,))

    def floats(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        """Returns a matrix that must not be quantised."""
        tensor = self._take(f"{stem}.weight", (rows, columns), FLOATS)
        return self._matrix(stem, Format[tensor.dtype], rows, columns, tensor.extent)

    def matrix(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        """Returns a matrix in the format that its tensors show, since releases mix formats whatever they declare."""
        if packed := self._unused.get(f"{stem}.weight_packed"):
            read = self._nvfp4 if packed.dtype == "U8" else self._packed_integers
            return read(stem, rows, columns)
        if (weight := self._unused.get(f"{stem}.weight")) and weight.dtype == "F8_E4M3":
            return self._fp8(stem, rows, columns)
        tensor = self._take(f"{stem}.weight", (rows, columns), tuple(ROWWISE))
        return self._matrix(stem, ROWWISE[tensor.dtype], rows, columns, tensor.extent)

    def stack(self, stem: str, count: int, rows: int, columns: int, *, parts: int = 1) -> list[StoredMatrix]:
        """Splits a [count, parts * rows, columns] tensor into its [rows, columns] matrices, in the order stored."""
        name = stem if stem in self else f"{stem}.weight"  # transformers saves stacked experts without a suffix.
        tensor = self._take(name, (count, parts * rows, columns), (*ROWWISE, "F8_E4M3"))
        if tensor.dtype != "F8_E4M3":
            format, sources = ROWWISE[tensor.dtype], [tensor]
        elif parts > 1 and rows % FP8_BLOCK_SIDE:
            raise TidegateError(
                f"{self.path}: the gate and up rows of {name} share FP8 blocks, which is not supported; "
                "use a checkpoint that has a tensor for each expert"
            )
        else:
            scales = self._take_fp8_scales(name, (count, _fp8_blocks(parts * rows), _fp8_blocks(columns)))
            format, sources = FP8_BY_SCALE_TYPE[scales.dtype], [tensor, scales]
        chunks = [_equal_chunks(source.extent, count * parts) for source in sources]
        return [self._matrix(stem, format, rows, columns, *extents) for extents in zip(*chunks, strict=True)]

    def split_rows(self, stem: str, heights: list[int], columns: int) -> list[StoredMatrix]:
        """Splits an unquantised matrix into consecutive matrices, which have `heights` rows."""
        whole = self.floats(stem, sum(heights), columns)
        (extent,), format = whole.extents, whole.format
        sizes = [format.nbytes(rows, columns) for rows in heights]
        return [
            StoredMatrix(format, rows, columns, (Extent(extent.path, offset, size),))
            for rows, size, offset in zip(heights, sizes, accumulate(sizes, initial=extent.offset), strict=False)
        ]

    def ignore(self, name: str) -> None:
        self._unused.pop(name, None)

    def ignore_under(self, prefix: str) -> bool:
        """Ignores the tensors whose names start with `prefix`, and tells whether there were any."""
        names = [name for name in self._unused if name.startswith(prefix)]
        for name in names:
            del self._unused[name]
        return bool(names)

    def refuse_leftovers(self) -> None:
        if self._unused:
            others = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            raise TidegateError(
                f"{self.path} holds a tensor that is no part of this architecture ({min(self._unused)!r}{others}); "
                "use an unmodified release of the model"
            )

    def _fp8(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        codes = self._take(f"{stem}.weight", (rows, columns), ("F8_E4M3",))
        scales = self._take_fp8_scales(codes.name, (_fp8_blocks(rows), _fp8_blocks(columns)))
        return self._matrix(stem, FP8_BY_SCALE_TYPE[scales.dtype], rows, columns, codes.extent, scales.extent)

    def _take_fp8_scales(self, weight_name: str, shape: Shape) -> Tensor:
        # Despite the names, both spellings hold the factor to multiply by.
        suffix = "_scale_inv" if f"{weight_name}_scale_inv" in self else "_scale"
        return self._take(weight_name + suffix, shape, FLOATS)

    def _packed_integers(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        codes = self._take(f"{stem}.weight_packed", None, ("I32",))
        scales = self._take(f"{stem}.weight_scale", None, ("BF16",))
        self.ignore(f"{stem}.weight_shape")
        for (per_word, group), format in PACKED_INTEGERS.items():
            if (codes.shape, scales.shape) == ((rows, columns / per_word), (rows, columns / group)):
                return self._matrix(stem, format, rows, columns, codes.extent, scales.extent)
        raise TidegateError(
            f"{self.path}: {stem} packs {[rows, columns]} into {list(codes.shape)} with scales {list(scales.shape)}, "
            "which is not supported; use INT4 in groups of 32 or 128, or INT8 in groups of 128"
        )

    def _nvfp4(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        codes = self._take(f"{stem}.weight_packed", (rows, columns // 2), ("U8",))
        scales = self._take(f"{stem}.weight_scale", (rows, columns // NVFP4_GROUP), ("F8_E4M3",))
        name = f"{stem}.weight_global_scale"
        divisor = self._take(name, () if self.shape(name) == () else (1,), ("F32",))
        self.ignore(f"{stem}.input_global_scale")  # It is for engines that quantise activations to 4 bits.
        self.ignore(f"{stem}.weight_shape")
        return self._matrix(stem, Format.NVFP4, rows, columns, codes.extent, scales.extent, divisor.extent)

    def _matrix(self, stem: str, format: Format, rows: int, columns: int, *extents: Extent) -> StoredMatrix:
        if columns % COLUMN_MULTIPLE:
            raise TidegateError(
                f"{self.path}: {stem} has {columns} columns; use a model with widths in multiples of {COLUMN_MULTIPLE}"
            )
        return StoredMatrix(format, rows, columns, extents)

    def _take(self, name: str, shape: Shape | None, dtypes: tuple[str, ...]) -> Tensor:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            raise self._damaged(f"tensor {name} is missing")
        if tensor.dtype not in dtypes:
            raise TidegateError(
                f"{self.path}: tensor {name} is stored as {tensor.dtype}, which is not supported; "
                f"use a checkpoint that has it in {', '.join(dtypes)}"
            )
        if shape is not None and tensor.shape != shape:
            raise self._damaged(f"tensor {name} is {list(tensor.shape)} where the configuration implies {list(shape)}")
        return tensor

    def _damaged(self, cause: str) -> TidegateError:
        return TidegateError(f"{self.path}: {cause}; download the model again, all of it from one revision")


def _fp8_blocks(length: int) -> int:
    return math.ceil(length / FP8_BLOCK_SIDE)


def _equal_chunks(extent: Extent, count: int) -> list[Extent]:
    nbytes = extent.nbytes // count
    return [Extent(extent.path, extent.offset + index * nbytes, nbytes) for index in range(count)]


def refuse_truncated(path: Path, needed_bytes: int) -> None:
    if (size := path.stat().st_size) < needed_bytes:
        raise TidegateError(f"{path} is truncated ({size:,} of at least {needed_bytes:,} bytes); download it again")
