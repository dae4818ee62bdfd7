from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.laguna_s import FP8, NVFP4, write_config
from tests.support.tiny import write_laguna
from tests.support.tiny_gguf import stored_bytes
from tests.support.weights import random_matrix
from tidegate.checkpoint.open import imply_model, read_model
from tidegate.checkpoint.stored import Extent, StoredMatrix
from tidegate.checkpoint.transforms.shard import ParallelConfig, shard
from tidegate.checkpoint.transforms.slicing import can_slice_columns, can_slice_rows, slice_columns, slice_rows, zeroed
from tidegate.errors import TidegateError
from tidegate.kernels.layout import KvType
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.quant.formats import Format
from tidegate.planning.footprint import Footprint

STORED_FORMATS = [format for format in Format if format is not Format.Q8_PLANES]


def stored(folder, format, rows, columns):
    path, nbytes = folder / "matrix", format.nbytes(rows, columns)
    path.write_bytes(b"header" + random_matrix(format, rows, columns, seed=0).numpy().tobytes())
    codes = rows * columns // (2 if "4" in format.name else 1)
    ends = [nbytes] if format.is_rowwise else [codes, nbytes - 4, nbytes] if format is Format.NVFP4 else [codes, nbytes]
    extents = (Extent(path, 6 + start, end - start) for start, end in zip([0, *ends], ends, strict=False))
    return StoredMatrix(format, rows, columns, tuple(extents))


def values(matrix):
    assert sum(extent.nbytes for extent in matrix.extents) == matrix.nbytes
    return dequantize(torch.from_numpy(stored_bytes(matrix)), matrix.format, matrix.rows, matrix.columns)


@pytest.mark.parametrize("format", STORED_FORMATS, ids=lambda format: format.name)
def test_slices_hold_exactly_the_weights_of_the_whole(tmp_path, format):
    whole = stored(tmp_path, format, 256, 512)
    for partitions in (2, 8):
        assert can_slice_rows(whole, partitions)
        assert torch.equal(
            torch.cat([values(slice_rows(whole, i, partitions)) for i in range(partitions)]), values(whole)
        )
    assert can_slice_columns(whole, 2, 128)
    assert torch.equal(torch.cat([values(slice_columns(whole, i, 2)) for i in range(2)], dim=1), values(whole))
    assert not values(zeroed(slice_rows(whole, 1, 2))).any()


def test_no_slice_splits_a_block():
    assert not can_slice_columns(StoredMatrix(Format.Q4_K, 8, 1024, ()), 8, 128)
    assert not can_slice_columns(StoredMatrix(Format.BF16, 8, 512, ()), 8, 128)
    assert not can_slice_rows(StoredMatrix(Format.FP8_BLOCK, 384, 128, ()), 2)


@pytest.mark.parametrize(
    "parallel",
    [ParallelConfig(2), ParallelConfig(4, column_step=32), ParallelConfig(4, 1, True), ParallelConfig(2, 2, True)],
)
def test_the_ranks_blocks_add_up_to_the_whole_ones(tmp_path, parallel):
    """With four ranks, the two KV heads and the 128-wide shared expert have fewer partitions than there are ranks."""
    model = read_model(write_laguna(tmp_path, moe_intermediate_size=256, num_hidden_layers=2))
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))

    def through(ffn):
        return (F.silu(x @ values(ffn.gate).T) * (x @ values(ffn.up).T)) @ values(ffn.down).T

    def attention_of_one_token(layer):
        heads = (
            (x @ values(layer.attention.v).T)
            .unflatten(1, (-1, 128))
            .repeat_interleave(layer.attention.q.rows // layer.attention.v.rows, 1)
        )
        return (heads * (x @ values(layer.attention.gate).T)[..., None]).flatten(1) @ values(layer.attention.output).T

    layers = [shard(model, parallel, rank).layers[1] for rank in range(parallel.ranks)]
    for block, ranks in [
        (attention_of_one_token, layers[-parallel.tensor :]),
        (lambda layer: through(layer.ffn), layers[-parallel.tensor :]),
        (lambda layer: sum(map(through, layer.experts)), layers),
    ]:
        torch.testing.assert_close(sum(map(block, ranks)), block(model.layers[1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("quantization", [None, FP8, NVFP4], ids=["bf16", "fp8", "nvfp4"])
def test_laguna_s_goes_on_eight_ranks_of_equal_size(tmp_path, quantization):
    model = imply_model(write_config(tmp_path, quantization))
    for parallel in (ParallelConfig(8), ParallelConfig(8, 1, True), ParallelConfig(1, 8, True)):
        first, last = (Footprint(shard(model, parallel, rank), KvType.BF16) for rank in (0, 7))
        assert first.non_expert_bytes == last.non_expert_bytes and first.model.config == last.model.config
        assert first.expert_bytes == pytest.approx(Footprint(model, KvType.BF16).expert_bytes / 8, rel=0.01)
        assert first.model.config.kv_heads == 8 // parallel.tensor


def test_a_parallel_size_that_does_not_fit_is_refused_with_those_that_do(tmp_path):
    model = read_model(write_laguna(tmp_path, moe_intermediate_size=1024, num_hidden_layers=2))
    layer = model.layers[1]
    experts = [replace(expert, down=replace(expert.down, format=Format.Q4_K)) for expert in layer.experts]
    model = replace(model, layers=(model.layers[0], replace(layer, experts=experts)))
    with pytest.raises(TidegateError, match=r"Q4_K .* 8 ways; use \S+ 1, 2 or 4, or \S+ with 1, 2, 4 or 8 ranks"):
        shard(model, ParallelConfig(8), 0)
    with pytest.raises(TidegateError, match="8 experts cannot be divided evenly among 3 ranks; use 1, 2, 4 or 8"):
        shard(model, ParallelConfig(1, 3, True), 0)
