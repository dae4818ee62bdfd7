"""A hybrid model answers as one cold request alone does, whatever has happened to its recurrent state.

Most of these run on the CPU, and again on a GPU if there is one. The last ones are small enough for the emulator.
"""

import random
from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch

from tests.engine.test_failed_steps import spoil_logits
from tests.engine.test_speculative import accepted, drafting_from, texts_of
from tests.support.engines import GREEDY, engine_for, events_of, prompt_of, worst_error
from tests.support.tiny import reference_logits
from tests.support.tiny_qwen35 import write_qwen35
from tidegate.engine.messages import Constraints, Drafted, Failed, Prefilled, Request, Sampling, Token
from tidegate.engine.prompt_logits import logits_after_each
from tidegate.engine.runner import Runner
from tidegate.engine.speculative.draft_length import DraftLengthTuner
from tidegate.kernels.cpu.device import CpuDevice
from tidegate.kernels.layout import PAGE_TOKENS, KvType

SHAPE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
CPU_TOLERANCE, GPU_TOLERANCE = 0.002, 0.08  # RMS, in nats
CHECKPOINTS = (70, 150, 256, 325)  # The third ends one of the CPU's chunks.
CONVERSATION = prompt_of(330)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_qwen35(tmp_path_factory.mktemp("qwen35"), **SHAPE)


@pytest.fixture(scope="module")
def cold_logits(model):
    """Returns the logits after each token of a text, from an engine on the CPU that caches nothing."""
    with closing(engine_for(model, kv_type=KvType.F32, threads=1)) as engine:
        yield lambda tokens: torch.cat(list(logits_after_each(engine, tokens)))


class Bench:
    """Starts engines on one device, and compares their replies with a cold run's."""

    def __init__(self, model, cold_logits, gpu):
        self.model, self.cold_logits, self.gpu, self.engines = model, cold_logits, gpu, ExitStack()
        self.tolerance = GPU_TOLERANCE if gpu else CPU_TOLERANCE

    def engine(self, **options):
        defaults = {"threads": 1} | ({"cpu_share": 0} if self.gpu else {"kv_type": KvType.F32})
        engine = self.engines.enter_context(closing(engine_for(self.model, self.gpu, **defaults | options)))
        engine.overlaps = True
        return engine

    def error(self, request, events):
        reply = [event for event in events if isinstance(event, Token) and event.request == request.id]
        return worst_error(self.cold_logits, request.prompt, reply)

    def run(self, engine, requests):
        """Checks every reply, and returns the events."""
        events = events_of(engine, requests)
        assert max(self.error(request, events) for request in requests) < self.tolerance
        engine.scheduler.check_invariants()
        assert engine.stats().pages_in_use == 0
        return events

    def ask(self, engine, prompt, count=3, **options):
        """Returns how many tokens were cached, and the reply's."""
        events = self.run(engine, [request_for(prompt, count, **options)])
        return events[0].cached, texts_of(events)[0]


@pytest.fixture(params=["cpu", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("resident", "evicting"))])
def bench(request, model, cold_logits):
    bench = Bench(model, cold_logits, None if request.param == "cpu" else request.getfixturevalue("gpu"))
    if request.param == "evicting":
        bench.engine = partial(bench.engine, expert_cache_percent=50)
    with bench.engines:
        yield bench


@pytest.fixture
def on_cpu(model, cold_logits):
    bench = Bench(model, cold_logits, None)
    with bench.engines:
        yield bench


@pytest.fixture
def on_gpu(model, cold_logits, gpu):
    bench = Bench(model, cold_logits, gpu)
    with bench.engines:
        yield bench


@pytest.fixture
def longest_drafts(monkeypatch):
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda self, limits: min(32 // len(limits) - 1, 15))


def request_for(prompt, count, id=0, **options):
    return Request(id, prompt, count, GREEDY, logprobs=20, **options)


def edited_at(position):
    return CONVERSATION[:position] + prompt_of(9, seed=position)


def assert_branches_are_cached(bench, engine, reply):
    assert bench.ask(engine, CONVERSATION + reply + prompt_of(9))[0] == len(CONVERSATION + reply) - 1, "the next turn"
    assert bench.ask(engine, CONVERSATION, checkpoints=CHECKPOINTS)[0] == 325, "a retry"
    assert bench.ask(engine, edited_at(327))[0] == 325, "a next turn whose template has dropped the reasoning"
    assert [bench.ask(engine, edited_at(position))[0] for position in (300, 150, 100)] == [256, 150, 70], "edits"


def test_the_cold_run_is_that_of_transformers(model, cold_logits):
    error = cold_logits(CONVERSATION).log_softmax(1) - reference_logits(model, CONVERSATION).log_softmax(1)
    assert error.square().mean(1).sqrt().max() < CPU_TOLERANCE


@pytest.mark.parametrize("tier", ["device", "host", "disk", "sleep"])
def test_a_new_turn_a_retry_and_an_edit_resume_from_the_nearest_snapshot(bench, tmp_path, tier):
    options = {"disk": {"cache_dir": tmp_path}, "sleep": {"enable_sleep_mode": True}}.get(tier, {})
    engine = bench.engine(host_kv_slabs=8, **options)
    cached, reply = bench.ask(engine, CONVERSATION, 9, checkpoints=CHECKPOINTS)
    assert cached == 0
    if tier == "host":
        engine.pages.clear_idle()
    elif tier == "disk":
        engine = bench.engine(**options)
    elif tier == "sleep":
        engine.sleep()
    assert_branches_are_cached(bench, engine, reply)


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_turn_after_a_stop_token_resumes_where_the_state_had_got_to(bench, overlaps):
    """An overlapped step has computed the stop token before the host learns of it."""
    engine, prompt = bench.engine(), prompt_of(58)
    engine.overlaps = overlaps
    _, text = bench.ask(engine, prompt, 9, is_cacheable=False)
    _, reply = bench.ask(engine, prompt, 9, stop_tokens=frozenset({text[5]}))
    assert len(reply) == 6
    assert bench.ask(engine, prompt + reply + prompt_of(4))[0] == (64 if overlaps else 63)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_cancelled_request_leaves_the_state_of_its_last_step(bench, steps):
    engine, prompt = bench.engine(), prompt_of(300)
    engine.submit(request_for(prompt, 20))
    events = [event for _ in range(steps) for event in engine.step()]
    computed = engine.scheduler.running[0].computed
    engine.cancel(0)
    assert bench.ask(engine, prompt + texts_of(events).get(0, []) + prompt_of(2))[0] == computed


def test_prompts_in_chunks_beside_each_other_and_beside_replies(bench):
    engine = bench.engine(context=2048)
    engine.scheduler._chunk_tokens = 600 if bench.gpu else 100
    lengths = 700, 1, 37, 130, 5, 18
    bench.run(engine, [request_for(prompt_of(n, n), 3 + n % 7, n, checkpoints=(100, 200)) for n in lengths])
    assert bench.ask(engine, prompt_of(700, 700)[:150])[0] == 100


@pytest.mark.parametrize("host_kv_slabs", [0, 8])
def test_preempted_requests(bench, host_kv_slabs, monkeypatch):
    """The prompts fill the KV cache, and their replies outgrow it. With a host tier, nothing is computed twice."""
    engine = bench.engine(context=1024, spare_pages=False, host_kv_slabs=host_kv_slabs)
    manager, plan, cached = engine.scheduler._kv_cache, engine.plan, []
    admit = manager.admit
    monkeypatch.setattr(manager, "admit", lambda sequence: cached.append(admit(sequence)) or cached[-1])
    length = plan.slab_bytes // plan.footprint.global_page_bytes // 4 * PAGE_TOKENS - 10
    bench.run(engine, [request_for(prompt_of(length, id), 90, id) for id in range(4)])
    assert engine.scheduler.preemptions > 0 and (cached[-1] > length or not host_kv_slabs)


def test_choices_share_the_snapshot_of_their_prompt(bench):
    requests = [request_for(prompt_of(40), 3, id, parent=0 if id else None) for id in range(3)]
    events = bench.run(bench.engine(), requests)
    assert [event.cached for event in events if isinstance(event, Prefilled)] == [0, 39, 39]


def test_a_scored_prompt_is_computed_whole_and_leaves_its_snapshots(bench):
    engine, prompt = bench.engine(), prompt_of(40)
    for _ in range(2):
        events = bench.run(engine, [request_for(prompt, 2, prompt_logprobs=0)])
        assert len(events[0].logprobs) == 39 and events[1].cached == 0
    assert bench.ask(engine, prompt)[0] == 39


def drafted(bench, requests, mistakes):
    texts = texts_of(events_of(bench.engine(), requests))
    return drafting_from(bench.engine(draft="lookup"), texts, mistakes), texts


@pytest.mark.parametrize("mistakes", [0.3, 1])
def test_wrong_drafts_leave_nothing_in_the_state_or_its_snapshot(bench, longest_drafts, mistakes):
    requests = [request_for(prompt_of(50 + id, id), 20, id) for id in range(3)]
    engine, _ = drafted(bench, requests, mistakes)
    events = bench.run(engine, requests)
    proposed = sum(event.proposed for event in events if isinstance(event, Drafted))
    assert proposed > 2 * accepted(events) and (accepted(events) > 8) == (mistakes < 1)
    assert bench.ask(engine, requests[0].prompt + texts_of(events)[0] + prompt_of(4), 1)[0] == 69


def test_the_drafts_after_a_stop_token_stay_out_of_the_snapshot(on_cpu, longest_drafts):
    prompt = prompt_of(20)
    engine, texts = drafted(on_cpu, [request_for(prompt, 12)], mistakes=0)
    _, reply = on_cpu.ask(engine, prompt, 12, stop_tokens=frozenset({texts[0][4]}))
    assert on_cpu.ask(engine, prompt + reply + prompt_of(4), 1)[0] == 24


def test_a_request_whose_grammar_fails_after_drafts_leaves_no_wrong_snapshot(on_cpu, longest_drafts, monkeypatch):
    prompt = prompt_of(20)
    engine, texts = drafted(on_cpu, [request_for(prompt, 12)], mistakes=0)
    engine.submit(request_for(prompt, 12, constraints=Constraints(reasoning_end=1, reasoning_budget=99)))
    while not texts_of(engine.step()):
        pass
    monkeypatch.setattr(type(engine.scheduler.running[0].matcher), "failure", "too slow")
    assert isinstance(events_of(engine, [])[-1], Failed)
    on_cpu.ask(engine, prompt + texts[0], 1)


def test_forgetting_the_accepted_drafts_is_noticed(bench, longest_drafts, monkeypatch):
    request = request_for(prompt_of(50), 20)
    engine, _ = drafted(bench, [request], 0.3)
    monkeypatch.setattr(Runner, "accept_drafts", lambda *arguments: None)
    assert bench.error(request, events_of(engine, [request])) > 2 * GPU_TOLERANCE


@pytest.fixture
def graphs_as_on_a_gpu(monkeypatch):
    """A capture runs its work once, and steps are padded."""
    capture = CpuDevice.capture
    monkeypatch.setattr(CpuDevice, "capture", lambda self, work: (work(), capture(self, work))[1])
    monkeypatch.setattr("tidegate.engine.runner.graph_rows", lambda device, rows: 1 << (rows - 1).bit_length())


def test_captures_padding_and_dummy_runs_change_no_state(on_cpu, graphs_as_on_a_gpu):
    engine, events = on_cpu.engine(), []
    requests = [request_for(prompt_of(5 + id, id), 4 + 2 * id, id) for id in range(3)]
    for request in requests:
        engine.submit(request)
    while engine.busy:
        events += engine.step()
        for rows in (1, 2, 4):
            engine.runner.dummy_run(rows)
    assert max(on_cpu.error(request, events) for request in requests) < CPU_TOLERANCE


def test_a_step_that_runs_twice_is_noticed(bench, monkeypatch):
    engine, request = bench.engine(), request_for(prompt_of(50), 9)
    replay = Runner._replay
    monkeypatch.setattr(Runner, "_replay", lambda *arguments: [replay(*arguments) for _ in range(2)])
    assert bench.error(request, events_of(engine, [request])) > 2 * GPU_TOLERANCE


@pytest.mark.parametrize("good_tokens", [0, 3])
def test_logits_that_are_not_finite_remove_the_snapshots_that_led_to_them(on_cpu, tmp_path, good_tokens):
    engine, prompt = on_cpu.engine(cache_dir=tmp_path), prompt_of(40)
    on_cpu.ask(engine, prompt[:20], 1)
    spoil_logits(engine, 1, len(prompt) - 1 + good_tokens)
    events = events_of(engine, [request_for(prompt, 9, id=1)])
    assert events[0].cached == 20 and isinstance(events[-1], Failed)
    assert on_cpu.ask(engine, prompt + texts_of(events).get(1, []) + prompt_of(2))[0] == 19


def test_a_step_after_the_stop_that_is_not_finite_leaves_no_snapshot(on_cpu):
    engine, prompt = on_cpu.engine(), prompt_of(20)
    _, text = on_cpu.ask(engine, prompt, 3, is_cacheable=False)
    spoil_logits(engine, 1, len(prompt) + 2)
    on_cpu.run(engine, [request_for(prompt, 9, id=1, stop_tokens=frozenset({text[2]}))])
    assert on_cpu.ask(engine, prompt + text + prompt_of(2))[0] == 19


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_failed_hand_off_saves_no_snapshot_of_its_step(on_cpu, tmp_path, good_steps):
    engine, prompt, outcomes = on_cpu.engine(cache_dir=tmp_path), prompt_of(20), iter([True] * good_steps)
    _, text = on_cpu.ask(engine, prompt, 9, is_cacheable=False)

    def check():
        if not next(outcomes, False):
            raise RuntimeError("the CPU's workers did not answer")

    engine.experts.check = check
    with pytest.raises(RuntimeError):
        events_of(engine, [request_for(prompt, 9)])
    engine.cancel(0)
    assert engine.stats().pages_in_use == 0
    on_cpu.engines.close()
    assert on_cpu.ask(on_cpu.engine(cache_dir=tmp_path), prompt + text)[0] == (19 if good_steps else 0)


def test_a_damaged_snapshot_is_computed_again(on_cpu, tmp_path, caplog):
    on_cpu.ask(on_cpu.engine(cache_dir=tmp_path), CONVERSATION[:100])
    for file in tmp_path.glob("v1-state-*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert on_cpu.ask(on_cpu.engine(cache_dir=tmp_path), CONVERSATION[:100])[0] == 0 and "damaged" in caplog.text


@pytest.mark.parametrize("seed", range(2))
def test_random_traffic_in_small_tiers(bench, tmp_path, longest_drafts, seed):
    rng, requests, events, cancelled = random.Random(seed), [], [], set()
    options = {"cache_dir": tmp_path, "cache_dir_mib": 2, "draft": "lookup" if seed else None}
    engine = bench.engine(context=256, spare_pages=False, host_kv_slabs=2, **options)
    while len(requests) < 20 or engine.busy:
        if len(requests) < 20 and rng.random() < 0.2:
            texts = [earlier.prompt + texts_of(events).get(earlier.id, []) for earlier in requests]
            stem = rng.choice([CONVERSATION, *texts])[: rng.choice([rng.randrange(170), 170])]
            prompt, stops = stem + prompt_of(rng.randrange(1, 6), len(requests)) * 3, frozenset(range(0, 512, 20))
            requests.append(request_for(prompt, 40, len(requests), checkpoints=(70, 140), stop_tokens=stops))
            engine.submit(requests[-1])
        if requests and rng.random() < 0.03:
            engine.cancel(id := rng.choice(requests[-3:]).id)
            cancelled.add(id)
        events += engine.step()
        engine.scheduler.check_invariants()
    engine.pages.clear_idle()
    assert engine.stats().kv_bytes == 0
    assert sum(event.cached > 0 for event in events if isinstance(event, Prefilled)) > 5
    assert max(bench.error(request, events) for request in requests if request.id in texts_of(events)) < bench.tolerance


def test_a_gpu_pads_a_step_takes_a_snapshot_in_it_and_resumes_from_the_host(on_gpu):
    engine = on_gpu.engine(expert_cache_percent=50, host_kv_slabs=4)
    prompts = prompt_of(4), prompt_of(1, seed=1)
    events = on_gpu.run(engine, [request_for(prompt, 2, id) for id, prompt in enumerate(prompts)])
    engine.pages.clear_idle()
    turns = prompts[0], prompts[1] + texts_of(events)[1]
    events = on_gpu.run(engine, [request_for(prompt, 1, id) for id, prompt in enumerate(turns)])
    assert sorted(event.cached for event in events if isinstance(event, Prefilled)) == [2, 3]


@pytest.mark.parametrize("rows", [4, pytest.param(64, marks=pytest.mark.gpu)])
def test_a_gpu_keeps_the_right_drafts_and_not_the_wrong_one(on_gpu, longest_drafts, monkeypatch, rows):
    """Under expert parallelism, a step is padded to the rows of the busiest replica."""
    monkeypatch.setattr("tidegate.engine.runner.graph_rows", lambda device, count: rows if count == 4 else count)
    dictated = Sampling(temperature=0, logit_bias={100 + n: 300 - 40 * n for n in range(5)}, presence_penalty=1000)
    request = Request(0, prompt_of(2), 5, dictated, logprobs=20)
    engine = drafting_from(on_gpu.engine(draft="lookup"), {0: [100, 101, 102, 400, 104]}, mistakes=0)
    assert Drafted(0, proposed=3, accepted=2) in on_gpu.run(engine, [request])
