"""Tests the quantisation of BF16 and F16 weights to 8 bits as they load."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch

from tests.support import laguna_s
from tests.support.engines import engine_for, events_of, prompt_of, replies, worst_error
from tests.support.refusals import refused
from tests.support.tiny import reference_logits, write_granite, write_laguna
from tests.support.tiny_drafter import write_drafter
from tidegate.checkpoint.drafter import with_drafter
from tidegate.checkpoint.open import imply_model, read_model
from tidegate.checkpoint.stored import Extent, StoredMatrix
from tidegate.checkpoint.transforms import eight_bit
from tidegate.checkpoint.transforms.eight_bit import experts_in_eight_bits, in_eight_bits
from tidegate.checkpoint.transforms.slicing import slice_columns
from tidegate.engine.messages import Request
from tidegate.engine.settings import Settings
from tidegate.kernels.layout import KvType
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.quant.formats import Format
from tidegate.planning import planner
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import HOST_RESERVE, Machine, MemoryConfig
from tidegate.planning.planner import make_plan
from tidegate.planning.summary import describe
from tidegate.units import GIB


@pytest.fixture(scope="module")
def laguna(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("laguna"), num_hidden_layers=2)


@pytest.mark.parametrize("target", [Format.Q8_0, Format.Q8_PLANES])
@pytest.mark.parametrize(("source", "dtype"), [(Format.BF16, torch.bfloat16), (Format.F16, torch.float16)])
@pytest.mark.parametrize("partitions", [1, 2])
def test_quantisation_matches_the_gguf_library(tmp_path, monkeypatch, source, dtype, target, partitions):
    monkeypatch.setattr(eight_bit, "CHUNK_BYTES", 1000)
    weights = (
        torch.randn(22, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 1, 22)[:, None]
    ).to(dtype)
    weights[3] = 0
    (tmp_path / "weights").write_bytes(b"header" + weights.view(torch.uint8).numpy().tobytes())
    whole = StoredMatrix(source, 22, 128, (Extent(tmp_path / "weights", 6, weights.nbytes),))
    matrix = eight_bit._matrix(slice_columns(whole, partitions - 1, partitions), target)
    data = torch.empty(matrix.nbytes, dtype=torch.uint8)
    matrix.read_into(data.numpy())
    kind = gguf.GGMLQuantizationType.Q8_0
    expected = gguf.dequantize(gguf.quantize(weights[:, -matrix.columns :].float().numpy(), kind), kind)
    assert np.array_equal(dequantize(data, target, 22, matrix.columns).numpy(), expected)


def test_only_large_matrices_shrink_and_a_tied_head_stays_tied(tmp_path):
    before = read_model(write_granite(tmp_path, num_hidden_layers=2))
    after = in_eight_bits(before)
    assert after.head is after.embedding
    assert (after.layers[0].router, after.norm) == (before.layers[0].router, before.norm)
    sizes = [Footprint(model, KvType.BF16).expert_bytes for model in (after, before)]
    assert sizes[0] / sizes[1] == pytest.approx(34 / 64, rel=0.01)
    assert in_eight_bits(after) == after


def test_a_drafter_shrinks_too(laguna, tmp_path):
    model = read_model(laguna)
    drafter = in_eight_bits(with_drafter(model, write_drafter(tmp_path, laguna))).drafter
    assert (drafter.fc.format, drafter.layers[0].ffn.down.format) == (Format.Q8_0, Format.Q8_0)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_answers_stay_close(laguna, gpu, device):
    engine = engine_for(laguna, gpu if device == "gpu" else None, eight_bit=True, expert_cache_percent=50)
    prompt = prompt_of(3)
    (reply,) = replies(engine, [prompt], 2)
    engine.close()
    assert worst_error(partial(reference_logits, laguna), prompt, reply) < 0.08


def test_quantised_experts_are_not_left_in_the_file(laguna):
    footprint = Footprint(in_eight_bits(read_model(laguna)), KvType.BF16)
    with refused("converted to 8 bits .* cannot be left in the file"):
        make_plan(footprint, Machine(HOST_RESERVE + footprint.expert_bytes, None), MemoryConfig(64, 1))


@pytest.mark.parametrize(
    ("ram_gib", "eight_bit", "is_converted", "reads_the_file"),
    [(56, None, True, False), (56, False, False, True), (120, None, False, False), (30, None, False, True)],
)
def test_experts_are_converted_unasked_only_where_that_ends_file_reads(
    tmp_path, ram_gib, eight_bit, is_converted, reads_the_file
):
    stored = imply_model(laguna_s.write_config(tmp_path, laguna_s.NVFP4_WITH_BF16_LAYERS))
    settings = Settings(tmp_path, eight_bit=eight_bit)
    plan = make_plan(
        settings.footprint(stored), settings.machine((ram_gib + 6) * GIB, 31 * GIB), settings.memory_config()
    )
    assert (plan.unconverted is not None, plan.file_bytes > 0) == (is_converted, reads_the_file)
    assert any("--no-eight-bit" in line for line in describe(plan, "a GPU")) == is_converted
    assert plan.footprint.model.layers[0].attention.q.format is Format.BF16


def test_conversations_of_the_unconverted_model_open_but_not_the_reverse(laguna, tmp_path, monkeypatch):
    def cached_tokens(prompt, convert):
        def plan_for(footprint, *arguments):
            if not convert:
                return make_plan(footprint, *arguments)
            converted = replace(footprint, model=experts_in_eight_bits(footprint.model))
            return replace(make_plan(converted, *arguments), unconverted=footprint.model)

        monkeypatch.setattr(planner, "make_plan", plan_for)
        engine = engine_for(laguna, cache_dir=tmp_path)
        events = events_of(engine, [Request(1, prompt, 1)])
        engine.close()
        return events[0].cached

    prompt = prompt_of(300)
    assert cached_tokens(prompt[:150], convert=False) == 0
    assert cached_tokens(prompt, convert=True) == 128
    assert cached_tokens(prompt, convert=True) == 256
    assert cached_tokens(prompt, convert=False) == 128
