"""What the tests of the CPU library share."""

from collections.abc import Iterator

import pytest
import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.nn.utils.rnn import pad_sequence

from tests.support.weights import ffn_weights
from tidegate.kernels.cpu.library import CpuLibrary, instruction_sets
from tidegate.kernels.layout import PAGE_TOKENS, FfnLayout, KvLayout
from tidegate.kernels.operands import PREFILL_BLOCK_ROWS, TRANSIENT, BatchRows, KvLayer
from tidegate.kernels.quant.formats import FP8_SCALES, Format
from tidegate.kernels.reference import write_page

FLOAT_FORMATS = {Format.F32, Format.F16, Format.BF16, *FP8_SCALES}


@pytest.fixture(name="library", scope="module", params=instruction_sets())
def each_library(request: pytest.FixtureRequest) -> Iterator[CpuLibrary]:
    library = CpuLibrary(threads=3, instruction_set=request.param)
    yield library
    library.close()


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact_in_8_bits(tokens: int, columns: int) -> Tensor:
    """Returns activations that quantizing leaves unchanged, so that a matmul can be checked to fp32's precision."""
    blocks = normal(tokens, columns, seed=tokens).split(32, dim=-1)
    steps = [block.abs().amax(dim=-1, keepdim=True) / 127 for block in blocks]
    return torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], dim=-1)


def ffn_reference(x: Tensor, network: Tensor, layout: FfnLayout) -> Tensor:
    gate, up, down = ffn_weights(network, layout)
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """Relative to each row's length. NaN, which fails every comparison, if any value is."""
    return ((found.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)).max().item()


def filled_layer(layout: KvLayout, lengths: list[int], window: int | None) -> KvLayer:
    """The second of two layers, with sequences of these lengths on shuffled pages. All other bytes read as NaN."""
    page_counts = [-(-length // PAGE_TOKENS) for length in lengths]
    pages = torch.randperm(sum(page_counts), generator=torch.Generator().manual_seed(0))
    entries = 2 * layout.nbytes * pages + TRANSIENT * (pages % 3 == 0)
    table = pad_sequence(list(entries.split(page_counts)), batch_first=True)
    pool = torch.full((2 * layout.nbytes * len(pages),), 255, dtype=torch.uint8)
    kv = KvLayer(pool, table, layout.nbytes, layout, window)
    for sequence, length in enumerate(lengths):
        for page, slots in enumerate((torch.arange(length) % PAGE_TOKENS).split(PAGE_TOKENS)):
            entry = int(table[sequence, page])
            write_page(kv, entry, slots, normal(2, layout.heads, len(slots), layout.head_dim, seed=entry))
    return kv


def rows_of(step: list[tuple[int, int, int]]) -> BatchRows:
    """Builds a batch from (sequence, first position, count) triples, of which those with one row come first."""
    positions, sequences, blocks = [], [], []
    for sequence, first, count in step:
        if count > 1:
            starts = range(0, count, PREFILL_BLOCK_ROWS)
            blocks += [(len(positions) + start, min(PREFILL_BLOCK_ROWS, count - start)) for start in starts]
        positions += range(first, first + count)
        sequences += [sequence] * count
    decode_rows = sum(count == 1 for *_, count in step)
    return BatchRows(
        torch.tensor(positions), torch.tensor(sequences), decode_rows, torch.tensor(blocks) if blocks else None
    )
