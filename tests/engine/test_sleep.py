"""An engine that has slept answers as it did before, and one that cannot wake up tries again later."""

import shutil
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from tests.support.engines import GREEDY, engine_for, events_of, prompt_of, replies
from tests.support.tiny import write_laguna
from tidegate import LLM
from tidegate.engine.messages import Prefilled, Request, Token
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.kernels import progress
from tidegate.kernels.releasable import HostBuffer, OutOfMemory
from tidegate.kvcache.tier import PageHash, PageKind
from tidegate.memory.host import HostMemory
from tidegate.memory.weight_loader import _run_on_threads
from tidegate.units import GIB, MIB

OFFLOADED = {"expert_cache_percent": 75, "cpu_share": 0}  # Some experts are resident, some cached, and some neither.


@pytest.fixture(scope="module")
def laguna(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("sleep") / "model", num_hidden_layers=2)


@pytest.fixture(scope="module")
def deeper(tmp_path_factory):
    """RAM holds at least one layer's experts, so leaving some on disk takes two MoE layers."""
    return write_laguna(tmp_path_factory.mktemp("sleep") / "model", num_hidden_layers=3)


def sleepy(model, gpu=None, **options):
    return closing(engine_for(model, gpu, enable_sleep_mode=True, **options))


def answer(engine, count=1):
    return replies(engine, [prompt_of(1)], count)


def cached_and_answer(engine, prompt):
    events = events_of(engine, [Request(0, prompt, 1, GREEDY, logprobs=5)])
    cached = next(event.cached for event in events if isinstance(event, Prefilled))
    return cached, [event for event in events if isinstance(event, Token)]


@pytest.mark.parametrize("disk_experts", [0, 4])
def test_the_cpu_keeps_its_answers_and_its_conversations(deeper, disk_experts):
    with sleepy(deeper, disk_experts=disk_experts) as engine:
        cached_and_answer(engine, prompt_of(130))
        before = cached_and_answer(engine, prompt_of(130))
        for _ in range(2):
            engine.sleep()
            engine.sleep()
            assert not any(buffer.tensor.any() for buffer in engine.sleeper.loader.buffers)
            assert cached_and_answer(engine, prompt_of(130)) == before and before[0] >= 128
            engine.sleeper.store.check_invariants()


def test_a_gpu_wakes_with_the_same_experts_in_its_cache(laguna, gpu, monkeypatch):
    with sleepy(laguna, gpu, **OFFLOADED) as engine:
        assert engine.plan.resident_experts and engine.plan.cache_limit
        before, awake = answer(engine), engine.stats()
        engine.sleep()
        with monkeypatch.context() as asleep:
            asleep.delattr(type(engine.experts), "residency")  # Statistics must leave a sleeping GPU alone.
            stats = engine.stats()
        assert (stats.non_expert_bytes, stats.kv_bytes, stats.expert_bytes) == (0, 0, 0)
        assert stats.expert_hits == awake.expert_hits
        engine.wake_up()
        assert engine.stats().resident_experts == awake.resident_experts
        assert answer(engine) == before


def test_a_gpu_drops_the_cached_experts_that_ram_no_longer_has(deeper, gpu):
    with sleepy(deeper, gpu, expert_cache_percent=50, cpu_share=0, disk_experts=4) as engine:
        before, awake = answer(engine), engine.stats()
        engine.sleep()
        engine.release_memory()  # Another program has taken RAM too.
        engine.wake_up()
        assert 0 < engine.stats().expert_bytes < awake.expert_bytes
        engine.experts._cache.check_invariants(engine.pages._slabs.idle)
        assert answer(engine) == before


@pytest.mark.parametrize("tier", ["host", "disk", None])
def test_a_gpus_cached_pages_survive_in_a_lower_tier(laguna, gpu, tmp_path, tier):
    tiers = {"host_kv_slabs": 4 * (tier == "host"), "cache_dir": tmp_path if tier == "disk" else None}
    with sleepy(laguna, gpu, **tiers, **OFFLOADED) as engine:
        pages, kinds = engine.pages, (PageKind.GLOBAL, PageKind.WINDOW)  # Laguna has no recurrent state.
        hashes = [PageHash(kind, bytes([kind]) * 32) for kind in kinds]
        for page_hash in hashes:
            (page,) = pages.allocate(page_hash.kind, 1)
            engine.experts.sync_with_pool()
            pages._gpu_bytes(page_hash.kind, page).fill_(page_hash.kind + 1)
            pages.publish(page_hash, page)
            pages.free(page_hash.kind, [page])
        engine.sleep()
        engine.wake_up()
        assert [page_hash in pages for page_hash in hashes] == [tier is not None] * 2
        for kind, page in zip(kinds, pages.acquire(hashes), strict=True) if tier else ():
            assert (pages._gpu_bytes(kind, page) == kind + 1).all()


@pytest.mark.gpu
def test_a_gpus_conversation_continues_after_sleep(laguna, gpu):
    with sleepy(laguna, gpu, host_kv_slabs=4, **OFFLOADED) as engine:
        cached_and_answer(engine, prompt_of(65))
        before = cached_and_answer(engine, prompt_of(65))
        engine.sleep()
        assert cached_and_answer(engine, prompt_of(65)) == before and before[0] == 64


def test_a_gpu_that_is_taken_is_tried_again(laguna, gpu, monkeypatch):
    def refuse():
        raise OutOfMemory("the GPU is out of memory")

    with sleepy(laguna, gpu, **OFFLOADED) as engine:
        before, buffers = answer(engine), engine.sleeper.loader.buffers
        engine.sleep()
        for owner, name, replacement, reason in [
            (gpu, "free_bytes", lambda: 0, "GiB of GPU memory, but other programs"),
            (buffers[-1], "acquire", refuse, "out of memory"),  # The other program came just after the check.
            (HostMemory, "available_bytes", lambda self: 0, "GiB of RAM, but other programs"),
        ]:
            with monkeypatch.context() as taken, pytest.raises(TidegateError, match=reason):
                taken.setattr(owner, name, replacement)
                engine.wake_up()
            assert engine.sleeper.is_sleeping and not any(buffer.is_mapped for buffer in buffers)
        assert answer(engine) == before


def test_the_models_files_may_be_deleted_but_not_changed(laguna, tmp_path):
    folder = shutil.copytree(laguna, tmp_path / "model")
    with sleepy(folder) as engine, next(folder.glob("*.safetensors")).open("ab", buffering=0) as weights:
        before = answer(engine)
        engine.sleep()
        shutil.rmtree(folder)
        assert answer(engine) == before
        engine.sleep()
        weights.write(b"more")
        with pytest.raises(TidegateError, match="has changed since the model was loaded"):
            engine.wake_up()


def test_twenty_cycles_leak_no_file_or_thread_and_each_job_is_progress(laguna):
    with sleepy(laguna) as engine:
        held = psutil.Process().num_fds(), threading.active_count()
        for _ in range(20):
            engine.sleep()
            before = progress._count
            engine.wake_up()
            assert progress._count - before >= len(engine.sleeper.loader._jobs)
        assert psutil.Process().num_fds() <= held[0] and threading.active_count() <= held[1]


def test_a_host_buffer_returns_its_memory_to_the_system():
    buffer = HostBuffer(64 * MIB)
    buffer.tensor.fill_(1)
    before = psutil.Process().memory_info().rss
    buffer.release()
    assert before - psutil.Process().memory_info().rss > 48 * MIB


def test_jobs_that_run_together_keep_within_their_budget():
    running, peaks = [], []

    def job(nbytes):
        running.append(nbytes)
        peaks.append(list(running))
        time.sleep(0.002)
        running.remove(nbytes)

    sizes = [3, 4, 3, 25, 2, 9, 1] * 3
    assert sorted(_run_on_threads([(size, lambda size=size: job(size)) for size in sizes], 10)) == sorted(sizes)
    assert all(sum(together) <= 10 or together == [25] for together in peaks)


def test_the_plan_leaves_ram_for_waking_up(laguna):
    with_sleep, without = (Settings(laguna, enable_sleep_mode=on).memory_config() for on in (True, False))
    assert with_sleep.host_reserve - without.host_reserve == GIB


def test_what_cannot_sleep_is_refused_at_the_start(laguna, gpu, monkeypatch):
    for options in {"tensor_parallel_size": 2}, {"data_parallel_size": 2}:
        with pytest.raises(TidegateError, match="sleep mode does not work with several GPUs"):
            Settings(laguna, enable_sleep_mode=True, **options)
    monkeypatch.setattr(type(gpu), "has_releasable_buffers", False)
    with pytest.raises(TidegateError, match="virtual memory API"):
        sleepy(laguna, gpu)


def test_the_python_api(laguna):
    with LLM(laguna, device="cpu", threads=1, context=256, enable_sleep_mode=True) as llm:
        before = llm.generate([prompt_of(5)], max_tokens=3, temperature=0)[0].text
        llm.sleep()
        assert llm.generate([prompt_of(5)], max_tokens=3, temperature=0)[0].text == before
    with LLM(laguna, device="cpu", threads=1, context=256) as llm, pytest.raises(TidegateError, match="mode is off"):
        llm.sleep()


@pytest.mark.gpu
def test_vram_is_freed_and_twenty_cycles_leak_none(laguna, gpu):
    with sleepy(laguna, gpu, expert_cache_percent=50, cpu_share=0) as engine:
        before, free_asleep = answer(engine, 8), []
        for _ in range(20):
            free_awake = torch.cuda.mem_get_info()[0]
            engine.sleep()
            free_asleep.append(torch.cuda.mem_get_info()[0])
            assert free_asleep[-1] - free_awake >= engine.plan.pool_bytes
            assert answer(engine, 8) == before
        assert free_asleep[-1] >= free_asleep[1]
