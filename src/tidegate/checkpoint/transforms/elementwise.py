"""Converts small weights as they are read, where a checkpoint stores another form than the model computes with."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tidegate.checkpoint.stored import Bytes, Extent, Opener, StoredMatrix, open_by_path
from tidegate.kernels.quant.formats import Format

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True, kw_only=True)
class MappedExtent(Extent):
    """Reads the floats of `source` and applies `function` to them. The result is fp32, so it loses nothing."""

    source: StoredMatrix
    function: Callable[[Floats], Floats]

    def read_into(self, target: Bytes, opener: Opener = open_by_path) -> None:
        data = np.empty(self.source.nbytes, np.uint8)
        self.source.read_into(data, opener)
        target[: self.nbytes].view(np.float32)[:] = self.function(_as_floats(data, self.source.format))


def plus_one(weights: StoredMatrix) -> StoredMatrix:
    return _mapped(weights, _plus_one)


def negative_exp(weights: StoredMatrix) -> StoredMatrix:
    return _mapped(weights, _negative_exp)


def _plus_one(values: Floats) -> Floats:
    return values + np.float32(1)


def _negative_exp(values: Floats) -> Floats:
    return -np.exp(values)


def _mapped(source: StoredMatrix, function: Callable[[Floats], Floats]) -> StoredMatrix:
    first, nbytes = source.extents[0], Format.F32.nbytes(source.rows, source.columns)
    extent = MappedExtent(first.path, first.offset, nbytes, source=source, function=function)
    return StoredMatrix(Format.F32, source.rows, source.columns, (extent,))


def _as_floats(data: Bytes, format: Format) -> Floats:
    if format is Format.BF16:  # NumPy has no such type. It is the upper half of an fp32.
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if format is Format.F16 else np.float32).astype(np.float32)
