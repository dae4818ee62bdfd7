"""The self-test passes on right kernels, is remembered, and stops the engine on a wrong one."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.engines import engine_for
from tests.support.tiny import write_laguna
from tests.support.tiny_qwen35 import write_qwen35_gguf
from tests.support.weights import random_matrix
from tidegate.engine.self_test import run as self_test
from tidegate.engine.self_test.checks import KernelChecks
from tidegate.engine.self_test.run import run_self_test
from tidegate.errors import TidegateError
from tidegate.kernels.blockwise_reference import BlockwiseReference
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.kernels.operands import Matrix
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels


@pytest.fixture(scope="module")
def laguna(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("laguna"), num_hidden_layers=2)


@pytest.fixture
def self_tested(gpu, laguna, tmp_path, monkeypatch):
    """Runs the self-test on an engine that offloads experts, and returns what it announced."""
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    engine = engine_for(laguna, gpu, expert_cache_percent=50, cpu_share=0.5)

    def run(*token_counts):
        monkeypatch.setattr(self_test, "TOKEN_COUNTS", token_counts)
        lines = []
        run_self_test(engine, gpu, engine.runner._ops, lines.append)
        return lines

    yield run
    engine.close()


def report_of(self_tested):
    with pytest.raises(TidegateError, match="fail their self-test") as caught:
        self_tested(1)
    return str(caught.value).splitlines()[2:]


def test_a_pass_is_remembered_for_this_gpu(self_tested, gpu):
    assert "match their references" in self_tested(1, 33)[0]
    assert self_tested(1) == []
    gpu.name = "another GPU"
    assert self_tested(1)


def test_a_mistake_in_a_matmul_is_reported_at_every_start(self_tested, monkeypatch):
    linear = CudaKernels.linear

    def with_a_lost_tile(ops, x, matrices):
        out = linear(ops, x, matrices)
        out[:, -16:] = 0
        return out

    monkeypatch.setattr(CudaKernels, "linear", with_a_lost_tile)
    assert all(line.startswith("  matmul, BF16") for line in report_of(self_tested))
    assert report_of(self_tested)


def test_a_mistake_in_the_experts_gemm_is_reported_although_the_steps_are_too_short_for_it(self_tested, monkeypatch):
    # Only the GEMM reads its activations in this order.
    monkeypatch.setattr("tidegate.kernels.cuda.kernels.to_mma_order", lambda x, out: x)
    (line,) = report_of(self_tested)
    assert line.startswith("  routed experts")


@pytest.mark.parametrize(("wrong_scale", "factor"), [(0.5, 1), (None, float("nan"))])
def test_a_mistake_in_attention_is_reported(self_tested, monkeypatch, wrong_scale, factor):
    attend = CudaKernels.rope_and_attend

    def with_a_wrong_scale(ops, qkv, gate, norms, rotation, scale, *rest):
        return attend(ops, qkv, gate, norms, rotation, wrong_scale or scale, *rest) * factor

    monkeypatch.setattr(CudaKernels, "rope_and_attend", with_a_wrong_scale)
    assert all(line.startswith("  attention") for line in report_of(self_tested))


def test_a_hybrid_models_kernels_are_tested(gpu, tmp_path, monkeypatch):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_qwen35_gguf(tmp_path / "hybrid.gguf", num_hidden_layers=2, full_attention_interval=2, **heads)
    with closing(engine_for(model, gpu)) as engine:
        ops = engine.runner._ops
        engine.runner.reserve_workspace(40)
        checks = KernelChecks(gpu, ops, engine.experts, engine.plan.footprint, [1, 4, 40]).by_name(
            engine.runner.decoders
        )
        hybrid = {name: check for name, check in checks.items() if "gate" in name}
        assert len(hybrid) == 2 and not list(self_test._failures(hybrid, ops))

        delta_net = CudaKernels.delta_net

        def with_lost_states(ops, inputs, weights, segments, states):
            return delta_net(ops, inputs, weights, segments, replace(states, pool=states.pool.clone()))

        monkeypatch.setattr(CudaKernels, "delta_net", with_lost_states)
        monkeypatch.setattr(CudaKernels, "gate_rows", lambda *_: None)
        assert len(list(self_test._failures(hybrid, ops))) == 2


@pytest.mark.parametrize("format", [Format.Q4_K, *(format for format in Format if not format.is_rowwise)])
def test_the_reference_gives_the_same_in_blocks_of_rows(format):
    matrix, x = Matrix(random_matrix(format, 1100, 256, seed=0), format, 1100, 256), torch.randn(2, 256)
    torch.testing.assert_close(BlockwiseReference().linear(x, [matrix]), Kernels().linear(x, [matrix]))
