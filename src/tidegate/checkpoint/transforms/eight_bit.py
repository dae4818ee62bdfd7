"""Quantises BF16 and F16 matrices to Q8_0 as they are read. Norms and routers stay as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tidegate.checkpoint.stored import (
    Bytes,
    Extent,
    Opener,
    StoredAttention,
    StoredDeltaNet,
    StoredFfn,
    StoredLayer,
    StoredMatrix,
    StoredModel,
    open_by_path,
)
from tidegate.kernels.cpu.bindings import native
from tidegate.kernels.quant.formats import Format

BLOCK = 32  # the weights that share one scale
Q8_0_BLOCK = np.dtype([("scale", np.float16), ("codes", np.int8, BLOCK)])
CHUNK_BYTES = 2**20  # This much is read at a time, so that it is quantised while still in the CPU's cache.


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizingExtent(Extent):
    """Reads the whole of `source` and quantises it to `format`. `nbytes` is the size after quantisation."""

    source: StoredMatrix
    format: Format

    def read_into(self, target: Bytes, opener: Opener = open_by_path) -> None:
        if self.format is Format.Q8_0:
            blocks = target[: self.nbytes].view(Q8_0_BLOCK)
            codes, scales = blocks["codes"], blocks["scale"]
        else:
            weights = self.source.rows * self.source.columns
            codes, scales = target[:weights].reshape(-1, BLOCK), target[weights : self.nbytes].view(np.float16)
        is_f16, first_block = self.source.format is Format.F16, 0
        for chunk in _chunks(self.source):
            block_count = chunk.nbytes // (2 * BLOCK)
            data, float_scales = np.empty(chunk.nbytes, np.uint8), np.empty(block_count, np.float32)
            chunk.read_into(data, opener)
            outputs = codes[first_block:].ctypes.data, codes.strides[0], float_scales.ctypes.data
            native().tg_quantize_q8_0(data.ctypes.data, is_f16, block_count, *outputs)
            scales[first_block : first_block + block_count] = float_scales
            first_block += block_count


def in_eight_bits(model: StoredModel) -> StoredModel:
    embedding = _matrix(model.embedding)
    head = embedding if model.head is model.embedding else _matrix(model.head)
    layers = tuple(map(_layer, model.layers))
    return drafter_in_eight_bits(replace(model, embedding=embedding, head=head, layers=layers))


def experts_in_eight_bits(model: StoredModel) -> StoredModel:
    return replace(model, layers=tuple(replace(layer, experts=_experts(layer)) for layer in model.layers))


def has_sixteen_bit_experts(model: StoredModel) -> bool:
    first_experts = (layer.experts[0] for layer in model.layers if layer.experts)
    return any(_can_convert(matrix) for expert in first_experts for matrix in expert.matrices)


def drafter_in_eight_bits(model: StoredModel) -> StoredModel:
    if drafter := model.drafter:
        drafter = replace(drafter, fc=_matrix(drafter.fc), layers=tuple(map(_layer, drafter.layers)))
    return replace(model, drafter=drafter)


def _layer(layer: StoredLayer) -> StoredLayer:
    return replace(
        layer,
        attention=_attention(layer.attention),
        ffn=layer.ffn and _ffn(layer.ffn, Format.Q8_0),
        experts=_experts(layer),
    )


def _attention(stored: StoredAttention | StoredDeltaNet) -> StoredAttention | StoredDeltaNet:
    output = _matrix(stored.output)
    if isinstance(stored, StoredDeltaNet):
        qkv, z, beta, alpha = map(_matrix, stored.projections)
        return replace(stored, qkv=qkv, z=z, beta=beta, alpha=alpha, output=output)
    q, k, v = map(_matrix, (stored.q, stored.k, stored.v))
    return replace(stored, q=q, k=k, v=v, gate=stored.gate and _matrix(stored.gate), output=output)


def _experts(layer: StoredLayer) -> Sequence[StoredFfn]:
    """Experts are quantised straight to Q8_PLANES, because the loader rearranges only the other weights."""
    if not (layer.experts and any(map(_can_convert, layer.experts[0].matrices))):
        return layer.experts
    return tuple(_ffn(expert, Format.Q8_PLANES) for expert in layer.experts)


def _ffn(ffn: StoredFfn, format: Format) -> StoredFfn:
    return StoredFfn(*(_matrix(matrix, format) for matrix in ffn.matrices))


def _can_convert(matrix: StoredMatrix) -> bool:
    return matrix.format in (Format.BF16, Format.F16) and matrix.columns % BLOCK == 0


def _matrix(matrix: StoredMatrix, format: Format = Format.Q8_0) -> StoredMatrix:
    if not _can_convert(matrix):
        return matrix
    first, nbytes = matrix.extents[0], format.nbytes(matrix.rows, matrix.columns)
    extent = QuantizingExtent(first.path, first.offset, nbytes, source=matrix, format=format)
    return StoredMatrix(format, matrix.rows, matrix.columns, (extent,))


def _chunks(matrix: StoredMatrix) -> Iterator[Extent]:
    """Yields the matrix in order, in chunks of whole rows."""
    row_bytes = 2 * matrix.columns
    for extent in matrix.extents:
        # A run of a strided extent is one row or several. A contiguous extent can be cut after any row.
        run_bytes, stride = (extent.nbytes // extent.runs, extent.stride) if extent.runs > 1 else (row_bytes, row_bytes)
        total, runs_per_chunk = extent.nbytes // run_bytes, max(CHUNK_BYTES // run_bytes, 1)
        for first in range(0, total, runs_per_chunk):
            count = min(runs_per_chunk, total - first)
            runs = count if stride > run_bytes else 1
            yield Extent(extent.path, extent.offset + first * stride, count * run_bytes, runs, stride)
