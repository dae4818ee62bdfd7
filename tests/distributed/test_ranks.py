"""Tests that several ranks give the same results as one."""

import multiprocessing
import time
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import gguf
import pytest
import torch

from tests.support.emulator import EmulatedGpu
from tests.support.engines import GREEDY, engine_for, events_of, prompt_of, replies, worst_error
from tests.support.tiny import laguna_config, laguna_weights, reference_logits, write_laguna
from tests.support.tiny_drafter import write_drafter
from tests.support.tiny_gguf import gguf_metadata, gguf_tensors, write_gguf
from tests.support.tiny_qwen35 import write_qwen35
from tidegate.checkpoint.transforms.shard import ParallelConfig
from tidegate.distributed import launcher
from tidegate.distributed.coordinator import Coordinator, merge_stats
from tidegate.distributed.load_balancer import BUSY_TOKENS, LoadBalancer
from tidegate.distributed.placement import require_same_settings
from tidegate.engine.backends.choose import choose_backend
from tidegate.engine.backends.cuda import CudaBackend
from tidegate.engine.messages import (
    Constraints,
    Drafted,
    Invalid,
    Prefilled,
    PromptLogprobs,
    Request,
    Sampling,
    Stats,
    Token,
)
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError

SHAPE = {"num_hidden_layers": 3, "num_key_value_heads": 4, "moe_intermediate_size": 256}
PROMPTS = [prompt_of(length, seed) for seed, length in enumerate([300, 1, 40, 7, 3])]
# It dictates the reply, so that no near-tie can make two runs diverge. Log-probabilities are reported without it.
DICTATED = Sampling(temperature=0, logit_bias={100 + 9 * i: 300 - 40 * i for i in range(6)}, presence_penalty=1000)
TOLERANCES = {"bf16": 0.02, "q4_0": 0.06}  # RMS, in nats. Matmuls with 4-bit weights round their inputs to 8 bits
SPLITS = {
    "tp2": ParallelConfig(2),
    "tp4": ParallelConfig(4),
    "tep2": ParallelConfig(2, 1, True),
    "tep4": ParallelConfig(4, 1, True),
    "dp2": ParallelConfig(1, 2),
    "dp2-tp2": ParallelConfig(2, 2),
    "dep2": ParallelConfig(1, 2, True),
    "dep4": ParallelConfig(1, 4, True),
    "dep2-tp2": ParallelConfig(2, 2, True),
}


@pytest.fixture(scope="module", autouse=True)
def torch_is_imported_once():
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tidegate.distributed.worker"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "PROCESSES", processes)
        yield


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("bf16"), **SHAPE)


@pytest.fixture(scope="module")
def q4_0(tmp_path_factory):
    def type_of(name, tensor):
        is_exact = tensor.ndim == 1 or "ffn_gate_inp" in name or "token_embd" in name
        return gguf.GGMLQuantizationType.F32 if is_exact else gguf.GGMLQuantizationType.Q4_0

    config, path = laguna_config(**SHAPE), tmp_path_factory.mktemp("q4_0") / "model.gguf"
    return write_gguf(path, gguf_metadata(config), gguf_tensors(config, laguna_weights(config)), type_of=type_of)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_qwen35(tmp_path_factory.mktemp("hybrid"), num_hidden_layers=3, full_attention_interval=2)


def ranks_for(model, split, choose=choose_backend, **options):
    sizes = {"tensor_parallel_size": split.tensor, "data_parallel_size": split.data}
    options = {"context": 1024, "threads": 1, "max_sequences": 4, "device": "cpu"} | sizes | options
    settings = Settings(model, expert_parallel=split.is_expert_parallel, **options)
    return closing(Coordinator(settings, lambda line: None, lambda done, total: None, choose))


@cache
def on_one_rank(model, is_dictated=True):
    return replies(engine_for(model), PROMPTS, 6, DICTATED if is_dictated else GREEDY)


def assert_alike(actual, expected, tolerance):
    for reply, expected_reply in zip(actual, expected, strict=True):
        assert reply and [token.id for token in reply] == [token.id for token in expected_reply]
        for token, expected_token in zip(reply, expected_reply, strict=True):
            ours, theirs = dict(token.alternatives), dict(expected_token.alternatives)
            errors = torch.tensor([ours[id] - theirs[id] for id in ours if id in theirs])
            assert len(errors) > 15 and errors.square().mean().sqrt() < tolerance


def cached_by(engine, request, prompt):
    events = events_of(engine, [Request(request, prompt, 3, GREEDY)])
    cached = next(event.cached for event in events if isinstance(event, Prefilled))
    return cached, [event.id for event in events if isinstance(event, Token)]


@pytest.mark.parametrize("weights", ["bf16", "q4_0"])
@pytest.mark.parametrize("name", SPLITS)
def test_parity_with_one_rank(request, name, weights):
    model, tolerance = request.getfixturevalue(weights), TOLERANCES[weights]
    with ranks_for(model, SPLITS[name]) as ranks:
        assert_alike(replies(ranks, PROMPTS, 6, DICTATED), on_one_rank(model), tolerance)
        alone = replies(ranks, PROMPTS[2:3], 6, DICTATED)  # while the other replicas are idle
        assert_alike(alone, on_one_rank(model)[2:3], tolerance)
        stats = ranks.stats()
    assert (stats.running, stats.pages_in_use, stats.resident_experts) == (0, 0, (b"\1" * 8,) * 2)


@pytest.mark.parametrize("name", ["dp2", "dep2"])
def test_a_hybrid_models_replicas_agree_with_one_rank_and_resume_from_their_states(hybrid, name):
    with ranks_for(hybrid, SPLITS[name]) as ranks:
        assert_alike(replies(ranks, PROMPTS, 6, DICTATED), on_one_rank(hybrid), TOLERANCES["bf16"])
        alone = replies(ranks, PROMPTS[:1], 6, DICTATED)  # from a snapshot, while the other replica is idle
        assert_alike(alone, on_one_rank(hybrid)[:1], TOLERANCES["bf16"])
        assert cached_by(ranks, 9, PROMPTS[0])[0] == len(PROMPTS[0]) - 1


@pytest.mark.parametrize("name", ["tp2", "dep2"])
def test_a_prompt_is_scored_beside_a_reply(bf16, name):
    """With all-to-all, the replica that only decodes must run the scoring step without a graph too."""
    requests = [Request(0, PROMPTS[3], 1, prompt_logprobs=0), Request(1, PROMPTS[4], 4, GREEDY)]
    with ranks_for(bf16, SPLITS[name]) as ranks:
        actual = [event for event in events_of(ranks, requests) if isinstance(event, PromptLogprobs)]
    expected = [event for event in events_of(engine_for(bf16), requests) if isinstance(event, PromptLogprobs)]
    assert actual[0].logprobs == pytest.approx(expected[0].logprobs, abs=0.05)


def test_choices_go_to_the_replica_of_their_prompt():
    balancer = LoadBalancer(2)
    assert len({balancer.place(Request(index, [5], 1, parent=0 if index else None)) for index in range(4)}) == 1


def real_or_emulated_gpu(settings):
    return choose_backend(settings) if torch.cuda.is_available() else CudaBackend(settings, EmulatedGpu())


@pytest.mark.parametrize(
    ("split", "percent", "collectives"),
    [
        (SPLITS["tp2"], 100, "gloo"),
        (SPLITS["dep2"], 50, "gloo"),
        pytest.param(SPLITS["tep2"], 50, "gloo", marks=pytest.mark.gpu),
        pytest.param(ParallelConfig(), 50, "nccl", marks=pytest.mark.gpu),
    ],
    ids=["tp2", "dep2", "tep2", "nccl"],
)
def test_ranks_on_the_gpus_kernels(tmp_path, split, percent, collectives):
    whole = laguna_config()  # each shard has its shapes, for which other tests compile the kernels too
    sizes = {name: split.tensor * whole[name] for name in whole if name.endswith(("_heads", "intermediate_size"))}
    model = write_laguna(tmp_path, num_hidden_layers=2, **sizes)
    prompts = [prompt_of(33), prompt_of(2)]
    options = {"device": "cuda", "collectives": collectives, "expert_cache_percent": percent, "cpu_share": 0}
    with ranks_for(model, split, real_or_emulated_gpu, **options) as ranks:
        answers = replies(ranks, prompts, 2)
        assert (ranks.stats().expert_fetches > 0) == (percent < 100)
    assert max(map(partial(worst_error, partial(reference_logits, model)), prompts, answers)) < 0.08


@pytest.mark.parametrize(("name", "drafter"), [("tp2", "lookup"), ("tp2", "dflash"), ("dep2", "dflash")])
def test_drafts_change_nothing(bf16, tmp_path, name, drafter):
    draft = "lookup" if drafter == "lookup" else str(write_drafter(tmp_path, bf16))
    looping = Sampling(temperature=0, logit_bias={100: 3, 101: 3, 102: 3})
    requests = [Request(index, [100, 101, 102] * 4 + PROMPTS[index + 2], 40, looping) for index in range(2)]
    with ranks_for(bf16, SPLITS[name], draft=draft) as ranks:
        drafted = events_of(ranks, requests)
    plain = events_of(engine_for(bf16), requests)
    assert any(isinstance(event, Drafted) for event in drafted)
    for request in requests:
        tokens = ([e.id for e in each if isinstance(e, Token) and e.request == request.id] for each in (drafted, plain))
        ours, expected = tokens
        assert ours == expected and len(ours) == 40 and any(ours)  # logits that are NaN give no tokens, or only 0


def held_by_a_file(gate, settings):
    """A prompt's step lasts until the file exists."""
    backend = choose_backend(settings)
    embed = backend.ops.embed

    def held(tokens, table):
        while len(tokens) > 32 and not gate.exists():
            time.sleep(0.01)
        return embed(tokens, table)

    backend.ops.embed = held
    return backend


def test_asking_for_stats_does_not_wait_for_a_replica_in_a_long_step(bf16, tmp_path):
    with ranks_for(bf16, SPLITS["dp2"], partial(held_by_a_file, tmp_path / "open"), graphs=False) as ranks:
        ranks.submit(Request(0, prompt_of(40), 1, GREEDY))
        ranks.submit(Request(1, prompt_of(3), 5, GREEDY))
        events = []
        while sum(isinstance(event, Token) for event in events) < 5:
            assert ranks.stats().non_expert_bytes > 0
            events += ranks.step()
        assert {event.request for event in events} == {1}
        (tmp_path / "open").touch()
        assert events_of(ranks, [])[-1].request == 0
        assert ranks.stats().pages_in_use == 0
    with pytest.raises(TidegateError, match="closed"):
        ranks.submit(Request(2, [70], 1))


def noisy(settings):
    """Acts as if each rank had a different kind of GPU."""
    backend, generator = choose_backend(settings), torch.Generator().manual_seed(torch.distributed.get_rank())
    exact = backend.ops.logits

    def logits(x, head, out):
        exact(x, head, out)
        out.add_(torch.randn(out.shape, generator=generator), alpha=torch.distributed.get_rank())

    backend.ops.logits = logits
    return backend


def test_every_rank_uses_the_tokens_that_the_first_sampled(bf16):
    with ranks_for(bf16, ParallelConfig(2), noisy) as ranks:
        assert_alike(replies(ranks, PROMPTS, 6), on_one_rank(bf16, is_dictated=False), TOLERANCES["bf16"])


def test_a_cancelled_request_leaves_nothing(bf16):
    with ranks_for(bf16, ParallelConfig(2, 2, True)) as ranks:
        ranks.submit(Request(0, PROMPTS[0], 700))
        while not any(isinstance(event, Token) for event in ranks.step()):
            pass
        assert ranks.stats().running == 1
        assert ranks.stats(may_lag=True).non_expert_bytes > 0
        ranks.cancel(0)
        assert {event.request for event in events_of(ranks, [Request(1, PROMPTS[1], 3)])} == {1}
        assert ranks.stats().pages_in_use == 0


def test_a_grammar_joins_the_same_step_on_every_rank(bf16):
    """The first request keeps the ranks stepping while each compiles at its own pace."""
    words = " | ".join(f'"w{index}"' for index in range(3000))
    steerings = [None, Constraints(f"start: {words}"), Constraints("start: missing")]
    requests = [
        Request(index, [70], 12, GREEDY, constraints=constraints) for index, constraints in enumerate(steerings)
    ]
    with ranks_for(bf16, SPLITS["tp2"]) as ranks:
        assert {event.request: type(event) for event in events_of(ranks, requests)} == {0: Token, 1: Token, 2: Invalid}


def test_a_conversation_returns_to_its_replica(bf16):
    prompts = [prompt_of(200, seed) for seed in range(2)]
    with ranks_for(bf16, ParallelConfig(1, 2)) as ranks:
        cached = [cached_by(ranks, request, prompts[index])[0] for request, index in enumerate([0, 1, 1, 0])]
    assert cached == [0, 0, 199, 199]


@pytest.mark.parametrize("harm", [None, "damaged", "missing"])
def test_ranks_agree_on_what_their_folders_hold(bf16, tmp_path, harm):
    with ranks_for(bf16, ParallelConfig(2), cache_dir=tmp_path) as ranks:
        _, expected = cached_by(ranks, 0, PROMPTS[0])
    page = min(tmp_path.glob("rank-1-*/*global*"))
    if harm == "damaged":
        page.write_bytes(bytes(page.stat().st_size))
    elif harm == "missing":
        page.unlink()
    with ranks_for(bf16, ParallelConfig(2), cache_dir=tmp_path) as ranks:
        assert cached_by(ranks, 0, PROMPTS[0]) == (0 if harm else 256, expected)


def test_a_ranks_refusal_is_passed_on(bf16):
    with pytest.raises(TidegateError, match="cannot be cut 3 ways"):
        ranks_for(bf16, ParallelConfig(3))
    with pytest.raises(TidegateError, match="NCCL needs GPUs"):
        ranks_for(bf16, ParallelConfig(), collectives="nccl")
    assert not multiprocessing.active_children()


def test_nodes_must_have_the_same_flags_but_not_the_same_paths(tmp_path):
    first = Settings(tmp_path / "a", cache_dir=tmp_path / "a")
    require_same_settings([first, Settings(tmp_path / "b", cache_dir=tmp_path / "b", threads=3)])
    for name, value in [("cache_dir", None), ("max_sequences", 2)]:
        with pytest.raises(TidegateError, match=name):
            require_same_settings([first, replace(first, **{name: value})])


def test_a_common_prefix_does_not_fill_one_replica():
    balancer, system = LoadBalancer(2), prompt_of(2 * BUSY_TOKENS + 64)
    placed = [balancer.place(Request(index, system + prompt_of(100, index + 1), 1)) for index in range(8)]
    assert placed[:4] == [0, 0, 0, 1] and sum(placed) == 4


def test_stats_count_a_request_once_and_every_ranks_bytes():
    ranks = [Stats(1, 2, 0, 5, 10, 20, 30, (bytes([1, rank % 2]),), 7, 0, 0) for rank in range(4)]
    tensor_parallel, expert_parallel = (merge_stats(ranks, ParallelConfig(2, 2, is_ep)) for is_ep in (False, True))
    assert (
        tensor_parallel.running,
        tensor_parallel.waiting,
        tensor_parallel.pages_in_use,
        tensor_parallel.kv_bytes,
        tensor_parallel.expert_hits,
    ) == (2, 4, 10, 80, 28)
    assert (tensor_parallel.resident_experts, expert_parallel.resident_experts) == ((b"\1\0",), (b"\1\0\1\1" * 2,))
