"""The ways in which a weight matrix can be stored, and how many bytes each takes."""

from enum import Enum

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType


class Format(Enum):
    """A matrix is one run of bytes. Each name is also a struct in `native/formats`; the value is its id there."""

    # Row after row, as GGUF stores them and under its ids.
    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    BF16 = 30
    # All the codes, then all the scales, each row-major.
    FP8_BLOCK = 100  # E4M3; an F32 scale for each 128 x 128 block
    INT4_G32 = 101  # offset binary, low nibble first; a BF16 scale for each 32 columns
    INT4_G128 = 102
    INT8_G128 = 103
    NVFP4 = 104  # E2M1; an E4M3 scale for each 16 columns; last, the matrix's F32 divisor
    Q8_PLANES = 105  # Q8_0 rearranged for aligned loads: the signed codes, then the F16 scales

    @property
    def is_rowwise(self) -> bool:
        """Whether two matrices laid end to end are one taller matrix."""
        return self.value < Format.FP8_BLOCK.value

    def nbytes(self, rows: int, columns: int) -> int:
        weights = rows * columns
        match self:
            case Format.FP8_BLOCK:
                return weights + 4 * -(-rows // 128) * -(-columns // 128)
            case Format.INT4_G32:
                return weights // 2 + weights // 16
            case Format.INT4_G128:
                return weights // 2 + weights // 64
            case Format.INT8_G128:
                return weights + weights // 64
            case Format.NVFP4:
                return weights // 2 + weights // 16 + 4
            case Format.Q8_PLANES:
                return Format.Q8_0.nbytes(rows, columns)
        block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(self.value)]
        return weights // block_weights * block_bytes
