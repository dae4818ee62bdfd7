"""The kernels and the back end of an AMD GPU, on whatever GPU there is, or else on Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny
from tests.support.delta_nets import HYBRID_KERNELS
from tests.support.emulator import EmulatedGpu
from tests.support.engines import prompt_of, replies, worst_error
from tests.support.gpu_helpers import ROUTERS, assert_close
from tests.support.refusals import refused
from tests.support.tiny_drafter import write_drafter
from tests.support.weights import random_ffn, random_matrix
from tidegate.engine.backends.choose import choose_backend
from tidegate.engine.backends.rocm import RocmBackend
from tidegate.engine.load import build_engine
from tidegate.engine.settings import Settings
from tidegate.kernels import torch_gpu
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.operands import Ffn, Matrix, Router
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels
from tidegate.kernels.rocm.kernels import RocmKernels
from tidegate.planning.rocm_limits import ARCHITECTURES, FORMATS

REFERENCE, TOLERANCE = Kernels(), 0.08


class InterpretedGpu(EmulatedGpu):
    run_cuda = copy = None


@pytest.fixture
def gpu():
    device = torch_gpu.TorchGpu() if torch.cuda.is_available() else InterpretedGpu()
    yield device
    device.close()


@pytest.fixture
def ops(gpu):
    ops = RocmKernels(gpu)
    ops.workspace.move_to(gpu.empty(torch.uint8, 2**24).fill_(255))
    return ops


@pytest.fixture
def normal(gpu):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).bfloat16().to(gpu.torch_device)


@pytest.mark.parametrize("format", [format for format in Format if format in FORMATS])
def test_every_format_multiplies_and_embeds(gpu, ops, normal, format):
    weights = Matrix(random_matrix(format, 137, 512, seed=1).to(gpu.torch_device), format, 137, 512)
    for x in normal(3, 512), normal(70, 512):
        assert_close(ops.linear(x, [weights]), REFERENCE.linear(x, [weights]))
    x, logits = normal(17, 512), gpu.empty(torch.float32, 17, 137)
    ops.logits(x, weights, logits)
    assert_close(logits, REFERENCE.linear(x, [weights]), 4e-3)
    tokens = torch.tensor([136, 0, 77], device=gpu.torch_device)
    assert_close(ops.embed(tokens, weights), REFERENCE.embed(tokens, weights), 1e-6)


@pytest.mark.parametrize(("experts", "top_k", "is_softmax", "softcap", "bias_size"), ROUTERS)
def test_route(ops, normal, experts, top_k, is_softmax, softcap, bias_size):
    bias = bias_size and bias_size * normal(experts).float() - 1
    router, x = Router(normal(experts, 128).float() / 8, bias, top_k, is_softmax, softcap, 2.5), normal(2, 128)
    (ids, topk_weights), (expected_ids, expected_weights) = ops.route(x, router), REFERENCE.route(x, router)
    assert ids.tolist() == expected_ids.tolist()
    assert_close(topk_weights, expected_weights, 1e-4)


@pytest.mark.parametrize("rows", [2, 260])
def test_each_assignment_gets_its_own_expert_or_zero_on_every_replay(gpu, ops, normal, rows):
    layout, where = FfnLayout(128, 128, Format.FP8_BLOCK, Format.INT4_G32, Format.BF16), gpu.torch_device
    experts = [Ffn(random_ffn(layout, seed).to(where), layout) for seed in range(4)]
    addresses = torch.tensor([expert.data.data_ptr() for expert in experts], device=where)
    x, ids, expert_outputs = (
        1000 * normal(rows, 128),
        gpu.zeros(torch.int32, rows, 2),
        gpu.empty(torch.bfloat16, rows, 2, 128),
    )
    replay = gpu.capture(lambda: expert_outputs.copy_(ops.routed_ffn(x, layout, addresses, ids)))
    ids.copy_(torch.tensor([[0, -1 - row] if row % 3 else [3, 0] for row in range(rows)]))  # 1 and 2 go unused
    replay()
    each = torch.stack([REFERENCE.ffn(x, expert) for expert in experts])
    expected = each[ids.clamp(min=0), torch.arange(rows, device=where)[:, None]]
    assert expected.abs().max() > 65504
    assert_close(expert_outputs[ids >= 0], expected[ids >= 0], 2e-2)
    assert not expert_outputs[ids < 0].any()


def engine_on(gpu, model, **options):
    settings = Settings(model, **{"context": 1024, "max_sequences": 4, "fit_target_mib": 0} | options)
    return build_engine(settings, RocmBackend(settings, gpu), lambda line: None, lambda done, total: None)


def write_quantised(folder, config):
    """With FP8 and INT4 in its experts. Returns it, and the same values in fp32 for transformers."""
    plain = tiny.laguna_weights(config)
    stored = dict(plain)
    for name, weight in list(plain.items()):
        if ".experts." not in name or not name.endswith("_proj.weight"):
            continue
        (rows, columns), weight = weight.shape, weight.float()
        if "up_proj" in name:
            format, scales = Format.INT4_G32, (weight.view(rows, -1, 32).abs().amax(2) / 7).bfloat16()
            nibbles = (weight / scales.repeat_interleave(32, 1) + 8).round().byte()
            codes = stored[f"{name}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
            del stored[name]
        else:
            format, scales = Format.FP8_BLOCK, (1 + torch.arange(rows * columns // 128**2)).view(rows // 128, -1) / 256
            codes = stored[name] = (weight / scales.kron(torch.ones(128, 128))).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scales
        data = torch.cat([part.view(torch.uint8).flatten() for part in (codes, scales)])
        plain[name] = dequantize(data, format, rows, columns)
    return tiny.write_folder(folder / "stored", config, stored), tiny.write_folder(folder / "plain", config, plain)


@pytest.mark.parametrize(
    ("lengths", "count"), [([34, 1], 2), pytest.param([3000, 700, 40, 5], 40, marks=pytest.mark.gpu)]
)
def test_the_whole_engine_matches_transformers(gpu, tmp_path, lengths, count):
    model, reference = write_quantised(tmp_path, tiny.laguna_config(num_hidden_layers=2))
    engine, prompts = engine_on(gpu, model, context=4096), [prompt_of(length) for length in lengths]
    answers = replies(engine, prompts, count)
    engine.close()
    error = max(map(partial(worst_error, partial(tiny.reference_logits, reference)), prompts, answers))
    assert error < (TOLERANCE if count == 2 else 2 * TOLERANCE)


def test_other_formats_and_experts_that_do_not_fit_are_refused(tmp_path):
    with refused("no kernel for Q8_0"):
        engine_on(InterpretedGpu(), tiny.write_laguna_gguf(tmp_path / "model.gguf", num_hidden_layers=2))
    with refused("keeps all its experts"):
        engine_on(InterpretedGpu(), tiny.write_laguna(tmp_path, num_hidden_layers=2), expert_cache_percent=50)


def test_a_drafter_stays_in_a_format_that_has_a_kernel(gpu, tmp_path):
    model = tiny.write_laguna(tmp_path / "model", num_hidden_layers=3)
    engine = engine_on(gpu, model, draft=str(write_drafter(tmp_path / "drafter", model)))
    assert engine.plan.footprint.model.drafter.fc.format is Format.BF16


def test_rocm_chooses_this_back_end(monkeypatch):
    properties = SimpleNamespace(name="AMD Instinct MI300X", gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch_gpu, "TorchGpu", InterpretedGpu)
    assert isinstance(choose_backend(Settings(Path())), RocmBackend)
    properties.gcnArchName = "gfx1100"
    with refused("gfx942 or gfx950"):
        choose_backend(Settings(Path()))


def test_the_cuda_bindings_are_not_needed():
    imports = "import tidegate.engine.load, tidegate.engine.backends.rocm"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['cuda'] = None; {imports}"], check=True)


def test_every_kernel_compiles_for_amd():
    command = [sys.executable, "-m", "tests.support.compile_rocm"]
    run = partial(subprocess.Popen, stdout=subprocess.PIPE, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    compilers = [run([*command, architecture]) for architecture in ARCHITECTURES]
    shared = "add_norm decode_logits prefill_logits rope_and_cache prefill_attention decode_attention merge_splits"
    for compiled in [compiler.communicate()[0].split() for compiler in compilers]:
        assert set(compiled) == {*shared.split(), *HYBRID_KERNELS, "get_rows", "matmul", "topk", "sort_by_expert"}
