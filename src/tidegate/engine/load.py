"""Loads a model and builds an engine that is ready to answer."""

from collections.abc import Callable

import torch

from tidegate.checkpoint.drafter import locate_drafter, with_drafter
from tidegate.checkpoint.open import read_model
from tidegate.checkpoint.stored import StoredModel
from tidegate.checkpoint.transforms.eight_bit import drafter_in_eight_bits
from tidegate.engine.backends.base import Backend
from tidegate.engine.backends.choose import choose_backend
from tidegate.engine.engine import Engine
from tidegate.engine.graphs import MAX_UNPADDED_ROWS
from tidegate.engine.messages import Request, Sampling
from tidegate.engine.rank import Rank
from tidegate.engine.runner import Runner
from tidegate.engine.sampling.constraints import Matchers
from tidegate.engine.sampling.sampler import Sampler
from tidegate.engine.scheduler import Scheduler
from tidegate.engine.self_test.run import run_self_test
from tidegate.engine.sequence import Batch
from tidegate.engine.settings import Settings
from tidegate.engine.sleep import Sleeper
from tidegate.engine.speculative.drafter import DFlashDrafter
from tidegate.engine.speculative.ngram import NgramDrafter
from tidegate.engine.speculative.speculation import Speculation
from tidegate.errors import TidegateError
from tidegate.kernels.device import Device
from tidegate.kernels.layout import MAX_GRAPH_ROWS
from tidegate.kvcache.hybrid_manager import HybridCacheManager
from tidegate.kvcache.manager import KvCacheManager
from tidegate.kvcache.page_pool import PagePool
from tidegate.memory.page_cache import dropping_cached_pages
from tidegate.memory.pool import SlabPool
from tidegate.memory.weight_loader import WeightLoader
from tidegate.models.loading import build_decoder, build_drafter
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import Plan
from tidegate.planning.planner import make_plan
from tidegate.planning.summary import describe
from tidegate.units import MIB

Announce = Callable[[str], None]
Progress = Callable[[int, int], None]


def load_engine(settings: Settings, announce: Announce, progress: Progress) -> Engine:
    """`announce` gets the memory plan, a line at a time. `progress` gets the bytes read so far, and their total."""
    if settings.split.ranks > 1:
        raise TidegateError("only serve and the Python API run on several GPUs; leave -tp and -dp out")
    backend = choose_backend(settings)
    engine = build_engine(settings, backend, announce, progress)
    if backend.device.is_gpu:
        warm_up(engine, announce)
        if settings.self_test:
            run_self_test(engine, backend.device, backend.ops, announce)
    return engine


def build_engine(
    settings: Settings,
    backend: Backend,
    announce: Announce,
    progress: Progress,
    rank: Rank | None = None,
) -> Engine:
    """Plans the memory, loads the weights and puts the engine's parts together. Without a `rank`, it runs alone."""
    rank = rank or Rank()
    torch.set_num_threads(1)  # PyTorch's threads would spin on the cores that the CPU kernels need
    footprint = settings.footprint(_read_checkpoint(settings), rank.index)
    disk_cache = rank.open_disk_cache(settings.cache_dir, settings.cache_dir_mib * MIB) if settings.cache_dir else None
    plan = make_plan(footprint, backend.machine_for(footprint), settings.memory_config())
    stored, device = plan.footprint.model, backend.device
    for line in describe(plan, device.name):
        announce(line)
    if settings.enable_sleep_mode and not device.has_releasable_buffers:
        raise TidegateError(
            f"sleep mode needs CUDA's virtual memory API, which {device.name} does not offer; "
            "leave out --enable-sleep-mode and --sleep-idle-seconds"
        )

    loader = WeightLoader(device, plan.footprint.non_expert_bytes, may_sleep=settings.enable_sleep_mode)
    # The CPU has no lower tier in memory to move its cached KV pages to, so it keeps its pool while it sleeps.
    pool_bytes = plan.pool_bytes + plan.graph_workspace_bytes
    pool = loader.allocate(pool_bytes) if device.is_gpu else device.empty(torch.uint8, pool_bytes)
    model = build_decoder(stored, loader, device.torch_device)
    store = ExpertStore(device, plan, loader)
    drafter = build_drafter(stored.drafter, model, loader, device.torch_device) if stored.drafter else None
    host_pool = loader.pinned(plan.host_kv_slabs, plan.slab_bytes)
    matchers = Matchers(settings.model, stored.config.vocab)  # this prepares its tokenizer while the weights load
    loader.run(dropping_cached_pages(settings.model, progress) if plan.machine.is_unified else progress)

    slabs = SlabPool(plan.slab_bytes, plan.kv_slabs, plan.workspace_slabs)
    experts = backend.experts(plan, store, slabs, pool, announce)
    pages = PagePool(device, plan, slabs, pool, host_pool, disk_cache, sync_experts=experts.sync_with_pool)
    fingerprints = _fingerprints(stored, footprint)
    runner = Runner(settings, rank, device, backend.ops, model, drafter, experts, plan, slabs, pool)
    return Engine(
        plan,
        Scheduler(_cache_manager(plan, pages, fingerprints), plan.max_sequences, plan.chunk_tokens),
        pages,
        runner,
        Sampler(device, rank, runner.logits, runner.next_tokens, settings.graphs),
        experts,
        matchers,
        _speculation(settings, stored, device, runner),
        rank,
        Sleeper(settings, plan.machine, device, loader, store, experts, pages),
        overlaps=device.is_gpu,
        bind_thread=device.bind_thread,
        close_backend=backend.close,
        shrink_host_cache=store.release_memory,
    )


def _read_checkpoint(settings: Settings) -> StoredModel:
    model = read_model(settings.model)
    return with_drafter(model, locate_drafter(settings.dflash, settings.model)) if settings.dflash else model


def _fingerprints(loaded: StoredModel, unconverted: Footprint) -> list[bytes]:
    """Returns the loaded model's fingerprint, and then the others whose cached pages it may use.

    Those are of the model before the plan converted it, with its drafter in either width, which changes no reply.
    """
    variants = [loaded]
    if unconverted.model is not loaded:
        variants.append(unconverted.model)
    if loaded.drafter:
        variants.append(drafter_in_eight_bits(unconverted.model))
    return list(dict.fromkeys(variant.fingerprint() + unconverted.kv_type.value.encode() for variant in variants))


def _cache_manager(plan: Plan, pages: PagePool, fingerprints: list[bytes]) -> KvCacheManager:
    window = plan.footprint.model.config.window
    if not plan.footprint.state_bytes:
        return KvCacheManager(pages, window, fingerprints)
    assert window is None, "no family has both sliding windows and recurrent state"
    return HybridCacheManager(pages, len(plan.footprint.state_layouts), plan.max_step_snapshots, fingerprints)


def _speculation(settings: Settings, stored: StoredModel, device: Device, runner: Runner) -> Speculation | None:
    if stored.drafter:
        return Speculation(DFlashDrafter(runner, stored.drafter.max_drafts), settings.draft_tokens)
    return Speculation(NgramDrafter(device, runner.next_tokens), settings.draft_tokens) if settings.draft else None


def warm_up(engine: Engine, announce: Announce) -> None:
    """Compiles the kernels and captures the graphs of every size of step, so that no request waits for them."""
    announce("kernels  compiled at the first start, which takes about a minute, and kept for the next")
    config = engine.plan.footprint.model.config
    powers_of_two = [2**power for power in range(MAX_GRAPH_ROWS.bit_length() + 1)]  # the last takes the prefill path
    for length in sorted({*range(1, MAX_UNPADDED_ROWS), *powers_of_two}):
        prompt = [length % config.vocab] * min(length, engine.context - 1)
        engine.submit(Request(-length, prompt, 1, Sampling(top_k=20 if length % 2 else 1), is_cacheable=False))
        while engine.busy:
            engine.step()
    engine.experts.warm_up()
    if engine.speculation and engine.runner.has_recurrent_state:
        engine.runner.accept_drafts(Batch([], []), [])
