"""The CPU library's matmuls match the reference, on every instruction set that this machine has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

from tests.support.cpu_support import (  # noqa: F401
    FLOAT_FORMATS,
    each_library,
    exact_in_8_bits,
    ffn_reference,
    normal,
    worst_row_error,
)
from tests.support.weights import random_ffn, random_matrix
from tidegate.kernels.cpu.library import CpuLibrary, column_multiple
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.quant.formats import Format

every_format = pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
few_and_many_tokens = pytest.mark.parametrize("tokens", [2, 14])

Q4_K_LAYOUT = FfnLayout(512, 256, Format.Q4_K, Format.Q4_K, Format.Q6_K)
LAYOUTS = [
    Q4_K_LAYOUT,
    FfnLayout(48, 80, Format.BF16, Format.F16, Format.F32),
    FfnLayout(256, 96, Format.BF16, Format.IQ2_XS, Format.Q8_0),
    FfnLayout(256, 384, Format.NVFP4, Format.INT4_G128, Format.FP8_BLOCK),
]


def linear(library: CpuLibrary, x: Tensor, data: Tensor, format: Format, rows: int) -> Tensor:
    out = torch.full((len(x), rows), torch.nan)
    library.linear(x, data, format, rows, out)
    return out


def ffn_error(library: CpuLibrary, x: Tensor, layout: FfnLayout, experts: Tensor, tokens: Tensor) -> float:
    networks = [random_ffn(layout, seed) for seed in range(int(experts.max()) + 1)]
    addresses = torch.tensor([network.data_ptr() for network in networks])[experts]
    out = torch.full((len(tokens), layout.hidden), torch.nan)
    library.ffn(x, layout, addresses, tokens, out)
    expected = torch.stack([ffn_reference(x, network, layout) for network in networks])[experts, tokens]
    return worst_row_error(out, expected)


@every_format
def test_linear_matches_reference(library: CpuLibrary, format: Format) -> None:
    for rows, columns in [(131, 768), (29, 3 * column_multiple(format)), (50, 256 + column_multiple(format))]:
        data = random_matrix(format, rows, columns, seed=3)
        weights = dequantize(data, format, rows, columns)
        for tokens in (1, 2, 3, 4, 5, 7, 8, 10, 11, 12, 17):
            x = exact_in_8_bits(tokens, columns)
            error = worst_row_error(linear(library, x, data, format, rows), x @ weights.T)
            assert error < 5e-5, (rows, columns, tokens)


@pytest.mark.parametrize("name", ["Q4_K", "Q4_0", "Q8_0", "IQ1_M", "IQ2_S", "NVFP4", "FP8_BLOCK", "BF16"])
@pytest.mark.parametrize("extra_blocks", [0, 1])
def test_long_rows_are_summed_over_several_blocks_of_columns(library: CpuLibrary, name: str, extra_blocks: int) -> None:
    format = Format[name]
    rows, columns = 27, 7168 + extra_blocks * column_multiple(format)
    data = random_matrix(format, rows, columns, seed=3)
    weights = dequantize(data, format, rows, columns)
    for tokens in (1, 6, 17, 33):
        x = exact_in_8_bits(tokens, columns)
        assert worst_row_error(linear(library, x, data, format, rows), x @ weights.T) < 5e-5, tokens


@every_format
@few_and_many_tokens
def test_activations_that_are_all_at_their_limit_do_not_overflow(
    library: CpuLibrary, format: Format, tokens: int
) -> None:
    data, x = random_matrix(format, 256, 512, seed=5), torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 512)
    assert worst_row_error(linear(library, x, data, format, 256), x @ dequantize(data, format, 256, 512).T) < 5e-5


@every_format
@pytest.mark.parametrize("copies", [1, 5])
def test_activations_far_beyond_f16_lose_only_their_rounding(library: CpuLibrary, format: Format, copies: int) -> None:
    data = random_matrix(format, 128, 512, seed=4)
    x = (normal(3, 512) * torch.tensor([[1e-12], [1e6], [1e12]])).repeat(copies, 1)
    error = worst_row_error(linear(library, x, data, format, 128), x @ dequantize(data, format, 128, 512).T)
    assert error < (1e-5 if format in FLOAT_FORMATS else 8e-3)


@pytest.mark.parametrize("format", [Format.Q8_0, Format.Q6_K, Format.Q5_K, Format.Q4_K, Format.INT8_G128])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@few_and_many_tokens
def test_extreme_codes_do_not_saturate(library: CpuLibrary, format: Format, byte: int, tokens: int) -> None:
    data = random_matrix(format, 1, 256, seed=5)
    codes = {Format.Q8_0: slice(2, 34), Format.Q6_K: slice(192), Format.INT8_G128: slice(256)}
    data[codes.get(format, slice(16, None))] = byte
    x = torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 256)
    expected = x @ dequantize(data, format, 1, 256).T
    torch.testing.assert_close(linear(library, x, data, format, 1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", [Format.Q4_K, Format.Q8_0, Format.BF16])
@few_and_many_tokens
def test_zeros_give_zeros_and_a_nan_stays_in_its_token(library: CpuLibrary, format: Format, tokens: int) -> None:
    x = torch.zeros(tokens, 256)
    x[-1, 53] = torch.nan
    out = linear(library, x, random_matrix(format, 8, 256, seed=6), format, 8)
    assert out[:-1].eq(0).all()
    assert out[-1].isnan().all()


def test_linear_fills_only_its_columns_of_a_wider_output(library: CpuLibrary) -> None:
    data, x = random_matrix(Format.Q8_0, 7, 256, seed=7), exact_in_8_bits(515, 256)
    wide = torch.zeros(515, 12)
    library.linear(x, data, Format.Q8_0, 7, wide[:, 2:9])
    assert worst_row_error(wide[:, 2:9], x @ dequantize(data, Format.Q8_0, 7, 256).T) < 5e-5
    assert not wide[:, :2].any()
    assert not wide[:, 9:].any()


def test_get_rows_dequantizes_the_named_rows(library: CpuLibrary) -> None:
    data, row_ids = random_matrix(Format.Q8_0, 40, 96, seed=8), torch.tensor([39, 0, 7, 7, 21, 3])
    out = torch.empty(6, 96)
    library.get_rows(data, Format.Q8_0, 40, 96, row_ids, out)
    assert torch.equal(out, dequantize(data, Format.Q8_0, 40, 96)[row_ids])


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.up.name)
@pytest.mark.parametrize("assignments", [1, 7, 40, 1500])
def test_ffn_matches_reference(library: CpuLibrary, layout: FfnLayout, assignments: int) -> None:
    generator = torch.Generator().manual_seed(assignments)
    experts, tokens = (
        torch.randint(3, (assignments,), generator=generator),
        torch.randint(9, (assignments,), generator=generator),
    )
    error = ffn_error(library, normal(9, layout.hidden), layout, experts, tokens)
    assert error < (1e-5 if {layout.gate, layout.up, layout.down} <= FLOAT_FORMATS else 0.02)


def test_ffn_carries_inner_activations_beyond_f16(library: CpuLibrary) -> None:
    x = 3000 * normal(2, Q4_K_LAYOUT.hidden)
    assert ffn_error(library, x, Q4_K_LAYOUT, torch.tensor([0, 1]), torch.tensor([1, 0])) < 0.02


def test_no_tokens_is_no_work(library: CpuLibrary) -> None:
    nothing = torch.empty(0, dtype=torch.int64)
    library.ffn(normal(1, 512), Q4_K_LAYOUT, nothing, nothing, torch.empty(0, 512))
    assert linear(library, torch.empty(0, 256), random_matrix(Format.Q4_K, 4, 256, 0), Format.Q4_K, 4).shape == (0, 4)


def test_results_do_not_depend_on_threads_or_on_who_else_calls() -> None:
    data, x = random_matrix(Format.Q4_K, 1000, 256, seed=9), normal(2, 256)
    expected = linear(CpuLibrary(threads=1), x, data, Format.Q4_K, 1000)
    crowded = CpuLibrary(threads=7)
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda _: linear(crowded, x, data, Format.Q4_K, 1000), range(600)))
    assert all(torch.equal(result, expected) for result in results)


def test_bad_arguments_are_refused() -> None:
    library = CpuLibrary(threads=1)
    data, x, out = random_matrix(Format.Q4_K, 4, 256, seed=0), normal(2, 256), torch.empty(2, 4)
    with pytest.raises(ValueError, match="x must be"):
        library.linear(x.bfloat16(), data, Format.Q4_K, 4, out)
    with pytest.raises(ValueError, match="x must be"):
        library.linear(normal(256, 2).T, data, Format.Q4_K, 4, out)
    with pytest.raises(ValueError, match="data must be"):
        library.linear(x, data[:-144], Format.Q4_K, 4, out)
    with pytest.raises(ValueError, match="out must be"):
        library.linear(x, data, Format.Q4_K, 4, torch.empty(4, 2).T)
    with pytest.raises(ValueError, match="multiple of 256"):
        library.linear(normal(2, 128), data, Format.Q4_K, 4, out)
    with pytest.raises(RuntimeError, match="row 4 is not"):
        library.get_rows(data, Format.Q4_K, 4, 256, torch.tensor([0, 4]), x)
    with pytest.raises(RuntimeError, match="token -1 is not"):
        library.ffn(normal(1, 512), Q4_K_LAYOUT, torch.tensor([0]), torch.tensor([-1]), torch.empty(1, 512))
    with pytest.raises(RuntimeError, match="address is null"):
        library.ffn(normal(1, 512), Q4_K_LAYOUT, torch.tensor([0]), torch.tensor([0]), torch.empty(1, 512))
    with pytest.raises(ValueError, match="but not mmx"):
        CpuLibrary(threads=1, instruction_set="mmx")
    library.close()
    with pytest.raises(RuntimeError, match="closed"):
        library.linear(x, data, Format.Q4_K, 4, out)
