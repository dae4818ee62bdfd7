"""What the tests of the CPU library share."""

from collections.abc import Iterator

import pytest
import torch
from torch import Tensor
from torch.nn.functional import silu

from tidegate.kernels.cpu_library import CpuLibrary, instruction_sets
from tidegate.kernels.formats import Format
from tidegate.kernels.layout import FfnLayout
from weights import ffn_weights

FLOAT_FORMATS = {Format.F32, Format.F16, Format.BF16, Format.FP8_BLOCK}


@pytest.fixture(name="library", scope="module", params=instruction_sets())
def each_library(request: pytest.FixtureRequest) -> Iterator[CpuLibrary]:
    library = CpuLibrary(threads=3, instruction_set=request.param)
    yield library
    library.close()


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact_in_8_bits(tokens: int, columns: int) -> Tensor:
    """Activations that quantizing leaves unchanged, so that a product can be checked to fp32's precision."""
    groups = normal(tokens, columns // 16, 16, seed=tokens)
    step = groups.abs().amax(dim=-1, keepdim=True) / 127
    return ((groups / step).round() * step).view(tokens, columns)


def ffn_twin(x: Tensor, network: Tensor, layout: FfnLayout) -> Tensor:
    gate, up, down = ffn_weights(network, layout)
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """Relative to each row's length. NaN, which fails every comparison, if any value is."""
    return ((found.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)).max().item()
