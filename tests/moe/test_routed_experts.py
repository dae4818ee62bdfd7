"""Wherever an expert's weights are, each token-expert assignment gets the reference's output."""

import os
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from tests.support.cpu_support import ffn_reference, normal
from tests.support.engines import engine_for, prompt_of, replies, worst_error
from tests.support.gpu_helpers import assert_close
from tests.support.refusals import refused
from tests.support.tiny import reference_logits, write_laguna
from tidegate.kernels.device import PinRefused
from tidegate.moe.experts import StepRows
from tidegate.moe.offload.cpu_split import CpuSplit

EXPERTS, TOP_K, LAYER = 8, 3, 2


@pytest.fixture(scope="module")
def laguna(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("laguna"), num_hidden_layers=3, num_experts=EXPERTS)


def check_outputs(engine, gpu, rows, seed=0, layer=LAYER, experts=EXPERTS):
    """A third of the assignments are skipped. Above 512 rows, a GPU may stream the experts, from the first layer on."""
    rng, stored = np.random.default_rng(seed), engine.plan.footprint.model.layers[layer].experts
    ids = np.array([rng.permutation(np.arange(-4, experts))[:TOP_K] for _ in range(rows)])
    ids[0, 0], ids[-1, -1] = -1, seed % EXPERTS
    x, layout = normal(rows, stored[0].layout.hidden, seed=seed).bfloat16(), stored[0].layout
    if gpu:
        engine.experts._ops.workspace.move_to(gpu.empty(torch.uint8, 2**25).fill_(255))
    engine.experts.begin_step(StepRows(rows, 0, rows - 8) if rows > 32 else StepRows())
    compute = engine.experts.on_demand if rows <= 32 else engine.experts.for_prefill(rows)
    inputs = (x.to(gpu.torch_device), gpu.tensor(ids).int()) if gpu else (x.float(), torch.from_numpy(ids))
    outputs = compute(layer, *inputs).cpu()
    engine.experts.check()
    if gpu:
        gpu.synchronize()
    engine.experts._store.check_invariants()
    networks = torch.empty(experts, layout.nbytes, dtype=torch.uint8)
    for expert, network in zip(stored, networks, strict=True):
        expert.read_into(network.numpy())
    each = torch.stack([ffn_reference(x.float(), network, layout) for network in networks])
    assert_close(outputs[ids >= 0], each[ids.clip(0), np.arange(rows)[:, None]][ids >= 0], 2e-2)
    assert not outputs[ids < 0].any()
    return len(set(ids[ids >= 0]))


@pytest.mark.parametrize("rows", [2, 40])
def test_negative_ids_are_skipped_on_the_cpu(laguna, rows):
    check_outputs(engine_for(laguna), None, rows)


@pytest.mark.parametrize("percent", [100, 25])
def test_negative_ids_are_skipped_on_a_gpu(laguna, gpu, percent):
    engine = engine_for(laguna, gpu, expert_cache_percent=percent, cpu_share=0.5)
    used = check_outputs(engine, gpu, 1) + check_outputs(engine, gpu, 12)
    counted = engine.experts.residency()
    assert counted.hits + counted.fetches + counted.on_cpu == (used if percent < 100 else 0)
    check_outputs(engine, gpu, 70)
    engine.close()


@pytest.mark.parametrize(("streams", "disk_experts"), [(False, 0), (True, 0), (True, 4)])
def test_a_long_prompt_is_served_on_demand_or_streamed(laguna, gpu, monkeypatch, streams, disk_experts):
    monkeypatch.setattr(CpuSplit, "prefers_streaming", lambda *prediction: streams)
    engine = engine_for(laguna, gpu, expert_cache_percent=25, cpu_share=0.5, disk_experts=disk_experts)
    clock = engine.experts._cache.counters()["clock"]
    check_outputs(engine, gpu, 520, layer=1)
    assert (engine.experts._cache.counters()["clock"] == clock) == streams
    engine.close()


def test_the_cpu_gets_the_right_rows_when_it_needs_few_of_them(laguna, gpu):
    engine = engine_for(laguna, gpu, expert_cache_percent=25, cpu_share=0.9)
    engine.experts._handoff.capacity = 30
    check_outputs(engine, gpu, 40)
    assert 0 < int(engine.experts._handoff._x.any(1).sum()) <= 30
    engine.close()


def test_a_streamed_prompt_finds_its_dispatch_kernel_compiled(laguna, gpu, monkeypatch):
    monkeypatch.setattr(CpuSplit, "prefers_streaming", lambda *prediction: True)
    engine, launched = engine_for(laguna, gpu, expert_cache_percent=25, cpu_share=0.5), []
    experts, launch = engine.experts, gpu.run_cuda

    def only_dispatch(name, constants, *arguments, **options):
        if name == "dispatch":
            launched.append(constants)
            launch(name, constants, *arguments, **options)

    monkeypatch.setattr(gpu, "run_cuda", only_dispatch)
    experts.warm_up()
    experts._ops.workspace.move_to(gpu.empty(torch.uint8, 2**25))
    x, ids = experts._ops.activations(520, experts._store.layouts[1].hidden), gpu.zeros(torch.int32, 520, TOP_K)
    experts.for_prefill(len(x))(1, x, ids)
    assert launched[-1] in launched[:-1]
    engine.close()


def test_only_a_prompts_last_row_runs_the_last_layers_experts(laguna, monkeypatch):
    engine, prompt, computed = engine_for(laguna), prompt_of(40), {}
    compute = engine.experts._compute

    def counting(layer, x, ids, is_prefill):
        computed[layer] = int((ids >= 0).any(1).sum())
        return compute(layer, x, ids, is_prefill)

    monkeypatch.setattr(engine.experts, "_compute", counting)
    (reply,) = replies(engine, [prompt], 1)
    assert computed == {1: 40, 2: 1}
    assert worst_error(partial(reference_logits, laguna), prompt, reply) < 0.01


def test_a_streamed_prompt_copies_only_the_last_layers_chosen_experts(laguna, gpu, monkeypatch):
    monkeypatch.setattr(CpuSplit, "prefers_streaming", lambda *prediction: True)
    engine = engine_for(laguna, gpu, expert_cache_percent=25, cpu_share=0.5)
    experts, copy, sources = engine.experts, gpu.copy, []
    missing = int(np.flatnonzero(experts._cache.addresses()[LAYER] == 0)[0])
    monkeypatch.setattr(gpu, "copy", lambda target, source, size: sources.append(source) or copy(target, source, size))
    experts._ops.workspace.move_to(gpu.empty(torch.uint8, 2**25))
    experts.begin_step(StepRows())
    x, ids = normal(520, experts._store.layouts[LAYER].hidden).bfloat16(), np.full((520, TOP_K), -1, np.int32)
    compute = experts.for_prefill(len(x))
    compute(1, x.to(gpu.torch_device), gpu.tensor(ids))
    ids[-1, 0] = missing
    outputs = compute(LAYER, x.to(gpu.torch_device), gpu.tensor(ids)).cpu()
    assert set(sources) & set(experts._store.host[LAYER].tolist()) == {experts._store.host[LAYER, missing]}
    stored = engine.plan.footprint.model.layers[LAYER].experts[missing]
    network = torch.empty(stored.layout.nbytes, dtype=torch.uint8)
    stored.read_into(network.numpy())
    assert_close(outputs[-1, :1], ffn_reference(x[-1:].float(), network, stored.layout), 2e-2)
    engine.close()


@pytest.mark.parametrize("disk_experts", [0, 4])
def test_a_prompt_prefetches_for_every_layer_but_the_last_unless_experts_are_on_disk(
    tmp_path, gpu, monkeypatch, disk_experts
):
    model = write_laguna(tmp_path, num_hidden_layers=4, num_experts=EXPERTS)
    engine = engine_for(model, gpu, expert_cache_percent=63, cpu_share=0.5, disk_experts=disk_experts)
    experts, arrived = engine.experts, []
    # The first layer still goes by the speed of PCIe that was measured at start-up.
    seconds = 2 * experts._store.layouts[1].nbytes / experts._split.rates.pcie
    monkeypatch.setattr(CpuSplit, "prefetch_seconds", lambda *prediction: seconds)
    for layer in (1, 2):
        was_missing = experts._cache.addresses()[layer + 1] == 0
        check_outputs(engine, gpu, 40, layer=layer)
        experts._cache.check_invariants(experts._slabs.idle)
        arrived.append(np.count_nonzero(experts._cache.addresses()[layer + 1][was_missing]))
    assert arrived == [0 if disk_experts else 2, 0]
    engine.close()


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_experts_that_host_memory_lacks_are_read_from_the_file(laguna, gpu, device):
    gpu = gpu if device == "gpu" else None
    engine = engine_for(laguna, gpu, expert_cache_percent=13, cpu_share=0.5, disk_experts=4)
    store = engine.experts._store
    assert np.count_nonzero(store.host) == EXPERTS
    for seed, rows in enumerate([1, 12, 40, 2, 12]):
        check_outputs(engine, gpu, rows, seed, layer=1 + seed % 2)
    assert np.count_nonzero(store.host) == EXPERTS
    engine.close()


def test_on_wsl2_short_kernels_wait_in_turn_for_the_file_and_the_cpu(laguna, gpu, monkeypatch):
    """Every launch but a wait's last runs out of time at once, which must lose nothing."""
    launch, asked_ns = gpu.run_cuda, set()

    def run_cuda(name, constants, *arguments, **options):
        if name.startswith("handoff"):
            asked_ns.add(constants["TIMEOUT_NS"])
            constants = constants | {"TIMEOUT_NS": 60 * 10**9 if constants["LAST"] else 0}
        launch(name, constants, *arguments, **options)

    monkeypatch.setattr("tidegate.kernels.cuda.handoff.is_wsl", lambda: True)
    monkeypatch.setattr(gpu, "run_cuda", run_cuda)
    engine = engine_for(laguna, gpu, expert_cache_percent=13, cpu_share=0.5, disk_experts=4)
    for seed, rows in enumerate([1, 12]):
        check_outputs(engine, gpu, rows, seed, layer=1 + seed)
    engine.close()
    assert max(asked_ns) < 10**9


def test_an_expert_is_read_once_and_outlasts_a_prompt(tmp_path):
    engine = engine_for(write_laguna(tmp_path, num_hidden_layers=5, num_experts=EXPERTS), disk_experts=5)
    experts, layout = engine.experts, engine.experts._store.layouts[1]
    x, wanted = normal(4, layout.hidden), torch.tensor([[6, 7]])

    def experts_read(compute, layer, ids):
        before = bytes_read()
        compute(layer, x[: len(ids)], ids)
        return (bytes_read() - before) // layout.nbytes

    assert [experts_read(experts.on_demand, 1, wanted) for _ in range(2)] == [2, 0]
    assert all(experts_read(experts.for_prefill(4), layer, torch.arange(3, 7).view(4, 1)) for layer in (2, 3, 4))
    assert experts_read(experts.on_demand, 1, wanted) == 0


def test_decode_steps_read_the_file_too(laguna):
    prompt = prompt_of(40)
    (reply,) = replies(engine_for(laguna, disk_experts=4), [prompt], 12)
    assert worst_error(partial(reference_logits, laguna), prompt, reply) < 0.01


@pytest.mark.parametrize(("device", "rows"), [("cpu", 12), ("gpu", 12), ("gpu", 520)])
def test_a_file_that_shrinks_is_an_error(tmp_path, gpu, device, rows):
    gpu = gpu if device == "gpu" else None
    engine = engine_for(write_laguna(tmp_path, num_hidden_layers=3), gpu, expert_cache_percent=13, disk_experts=4)
    for path in tmp_path.glob("*.safetensors"):
        os.truncate(path, 1000)
    with refused("could not be read from the model's file: it has shrunk; check"):
        check_outputs(engine, gpu, rows)
    engine.close()


def test_the_hosts_cache_is_given_back_while_a_layer_still_fits(tmp_path):
    engine = engine_for(write_laguna(tmp_path, num_hidden_layers=5, num_experts=EXPERTS), disk_experts=4)
    held = []
    for seed in range(3):
        check_outputs(engine, None, 12, seed, layer=1 + seed)
        engine.experts._store.release_memory()
        held.append(np.count_nonzero(engine.experts._store.host))
    assert held == [12, 8, 8]
    check_outputs(engine, None, 12)


@pytest.mark.parametrize(("allowed", "disk_experts"), [(0, 0), (3, 4)])
def test_experts_run_where_pinning_is_refused(laguna, gpu, monkeypatch, allowed, disk_experts):
    """Three pins cover the loader's reserve, the staging buffer and one layer."""
    pin, grants, lines = gpu.pin, iter(range(allowed)), []

    def capped(memory):
        if next(grants, None) is None:
            raise PinRefused("over the cap")
        return pin(memory)

    monkeypatch.setattr(gpu, "pin", capped)
    monkeypatch.setattr("tidegate.memory.weight_loader.READERS", 1)
    engine = engine_for(
        laguna, gpu, expert_cache_percent=25, cpu_share=0, disk_experts=disk_experts, announce=lines.append
    )
    for seed, rows in enumerate([12, 40, 12]):
        check_outputs(engine, gpu, rows, seed, layer=1 + seed % 2)
    counted = engine.experts.residency()
    assert (counted.on_cpu > 0, counted.fetches > 0) == (True, bool(allowed))
    assert any(line.startswith("pinning  refused for") for line in lines)
    engine.close()


@pytest.mark.parametrize(("percent", "cpu_share", "sleeps"), [(50, 0.5, True), (50, 0, False), (100, 0.5, False)])
def test_the_engine_sleeps_in_its_waits_only_if_the_cpu_computes_experts(tmp_path, gpu, percent, cpu_share, sleeps):
    model = write_laguna(tmp_path, num_hidden_layers=2, num_experts=EXPERTS)
    engine = engine_for(model, gpu, expert_cache_percent=percent, cpu_share=cpu_share)
    assert gpu.sleeps_while_waiting == sleeps
    engine.close()
