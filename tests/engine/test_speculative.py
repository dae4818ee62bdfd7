"""Verification: whatever is proposed, the reply is the one that plain decoding gives."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from tests.support.engines import GREEDY, engine_for, events_of, prompt_of, replies, worst_error
from tests.support.tiny import reference_logits, write_laguna
from tests.support.tiny_drafter import write_drafter
from tidegate.checkpoint.drafter import with_drafter
from tidegate.checkpoint.open import read_model
from tidegate.checkpoint.transforms.eight_bit import drafter_in_eight_bits
from tidegate.engine import output_processor
from tidegate.engine.messages import Constraints, Drafted, Finish, Prefilled, Request, Sampling, Token
from tidegate.engine.speculative.draft_length import DraftLengthTuner
from tidegate.engine.speculative.ngram import Search
from tidegate.kernels.layout import KvType
from tidegate.planning import planner
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import HOST_RESERVE, Machine, MemoryConfig
from tidegate.planning.planner import make_plan


@pytest.fixture(scope="module")
def laguna(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("laguna"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def random_drafter(laguna, tmp_path_factory):
    return str(write_drafter(tmp_path_factory.mktemp("drafter"), laguna))


@pytest.fixture
def longest(monkeypatch):
    """Every step drafts all that fits."""
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda self, limits: min(32 // len(limits) - 1, 15))


def drafting_from(engine, texts, mistakes=0.2):
    """Has the look-up drafter propose from `texts`, by request, and spoil some tokens."""
    random = Random(0)

    def continuation(sequence):
        ahead = (texts[sequence.request.id][sequence.output_length :] + [0] * 15)[:15]
        return [token if random.random() > mistakes else random.randrange(512) for token in ahead]

    engine.speculation.drafter._continuation = continuation
    return engine


def texts_of(events):
    texts = {}
    for event in events:
        if isinstance(event, Token):
            texts.setdefault(event.request, []).append(event.id)
    return texts


def accepted(events):
    return sum(event.accepted for event in events if isinstance(event, Drafted))


def plain_and_drafted(model, requests, gpu=None, **options):
    plain = events_of(engine_for(model, gpu), requests)
    engine = drafting_from(engine_for(model, gpu, draft="lookup", **options), texts_of(plain))
    engine.overlaps = True
    drafted = events_of(engine, requests)
    assert engine.stats().pages_in_use == 0
    # Logits that are NaN give no tokens, or only token 0, and two such runs would agree.
    assert all(any(texts_of(plain).get(request.id, ())) for request in requests)
    return plain, drafted, engine


def test_every_sampling_option_gives_the_same_reply(laguna, longest):
    few = dict.fromkeys(range(100, 106), 12.0)  # so that tokens recur within one step's drafts
    samplings = [
        GREEDY,
        Sampling(seed=1, top_k=20),
        Sampling(seed=2, top_p=0.7, min_p=0.1, temperature=0.8),
        Sampling(temperature=0, logit_bias=few, frequency_penalty=0.7),
        Sampling(seed=3, logit_bias=few, presence_penalty=2, repetition_penalty=1.2, top_k=5),
    ]
    requests = [Request(n, prompt_of(40 + 9 * n, n), 40, sampling) for n, sampling in enumerate(samplings)]
    plain, drafted, _ = plain_and_drafted(laguna, requests)
    assert texts_of(drafted) == texts_of(plain)
    assert accepted(drafted) > 100


def test_a_grammar_and_a_reasoning_budget_bind_the_drafts(laguna, longest):
    constraints = Constraints(
        LLMatcher.grammar_from_regex("([a-f]{3}-[0-9]{2},){5}"), reasoning_end=19, reasoning_budget=7
    )
    requests = [
        Request(n, prompt_of(9, n), 60, Sampling(seed=n), frozenset({2, 24}), constraints=constraints) for n in (0, 1)
    ]
    plain, drafted, _ = plain_and_drafted(laguna, requests)
    assert texts_of(drafted) == texts_of(plain)
    assert drafted[-1].finish is Finish.STOP
    assert accepted(drafted) > 30


def test_a_stop_token_among_the_drafts_ends_the_reply(laguna, longest):
    prompt = prompt_of(20)
    text = texts_of(events_of(engine_for(laguna), [Request(0, prompt, 12, GREEDY)]))[0]
    engine = drafting_from(engine_for(laguna, draft="lookup"), {0: text}, mistakes=0)
    events = events_of(engine, [Request(0, prompt, 12, GREEDY, stop_tokens=frozenset({text[4]}))])
    assert events[2:] == [Drafted(0, 10, 3), *(Token(0, id) for id in text[1:4]), Token(0, text[4], Finish.STOP)]


def test_rejected_drafts_leave_nothing_in_pages_or_the_prefix_cache(laguna, longest):
    """With so few pages that sequences are preempted. The next turn starts from pages that drafts wrote."""
    prompts = [prompt_of(380, seed) for seed in range(4)]
    requests = [Request(n, prompt, 140, GREEDY) for n, prompt in enumerate(prompts)]
    _, drafted, engine = plain_and_drafted(laguna, requests, context=530, spare_pages=False)
    assert engine.stats().preemptions > 0
    assert accepted(drafted) > 200
    last = drafted[-1].request
    turn = prompts[last] + texts_of(drafted)[last]
    first, *tokens = (
        e for e in events_of(engine, [Request(0, turn, 3, GREEDY, logprobs=20)]) if type(e) is not Drafted
    )
    assert first == Prefilled(0, cached=519, done=520)
    assert worst_error(partial(reference_logits, laguna), turn, tokens) < 0.05


@pytest.mark.parametrize("percent", [100, 25])
def test_on_a_gpu_with_and_without_an_expert_cache(gpu, laguna, longest, percent):
    prompt = prompt_of(3)
    text = texts_of(events_of(engine_for(laguna), [Request(0, prompt, 5, GREEDY)]))
    engine = drafting_from(engine_for(laguna, gpu, draft="lookup", expert_cache_percent=percent), text, mistakes=0)
    events = events_of(engine, [Request(0, prompt, 5, GREEDY, logprobs=20)])
    engine.close()
    assert accepted(events) > 0
    assert worst_error(partial(reference_logits, laguna), prompt, [e for e in events if type(e) is Token]) < 0.08


def draft_if_plausible(drawn, drafts, stop_tokens):
    """A wrong rule: any draft that the sampler could have drawn is kept."""
    return [*drafts, drawn[len(drafts)]]


@pytest.mark.parametrize("is_right", [True, False])
def test_the_sampled_distribution_is_unchanged(laguna, longest, monkeypatch, is_right):
    """Pearson's test of the second and third tokens, of three that are allowed, against transformers."""
    if not is_right:
        monkeypatch.setattr(output_processor, "verified", draft_if_plausible)
    prompt, allowed, samples, temperature = prompt_of(2), [100, 200, 300], 480, 3.0
    expected = Counter()
    for text in itertools.product(allowed, repeat=3):
        chances = (reference_logits(laguna, [*prompt, *text[:2]])[1:, allowed] / temperature).softmax(1)
        expected[text[1:]] += samples * chances[torch.arange(3), [allowed.index(id) for id in text]].prod().item()
    engine = engine_for(laguna, draft="lookup", max_sequences=8)
    drafting_from(engine, dict.fromkeys(range(samples), [100] * 4), mistakes=0)
    bias = dict.fromkeys(allowed, 100.0)
    events = events_of(
        engine, [Request(n, prompt, 4, Sampling(temperature, logit_bias=bias, seed=n)) for n in range(samples)]
    )
    assert accepted(events) > samples / 10
    seen = Counter(tuple(text[1:3]) for text in texts_of(events).values())
    statistic = sum((seen[pair] - count) ** 2 / count for pair, count in expected.items())
    assert (statistic < 26.1) == is_right  # exceeded once in a thousand, with 8 degrees of freedom


def test_a_drafter_that_matches_nothing_gives_right_text_and_one_warning(laguna, random_drafter, longest, caplog):
    engine, prompts = engine_for(laguna, draft=random_drafter), [prompt_of(300), prompt_of(5, 1), prompt_of(9, 2)]
    with caplog.at_level(logging.WARNING, "tidegate"):
        replies(engine, prompts[1:2], 60)
        assert not caplog.messages, "one request is too little evidence"
        answers = replies(engine, prompts, 30)
    assert max(map(partial(worst_error, partial(reference_logits, laguna)), prompts, answers)) < 0.05
    assert ["another release" in message for message in caplog.messages] == [True]


def test_the_plan_counts_the_drafter(laguna, random_drafter):
    plain, drafting = (engine_for(laguna, draft=draft).plan.footprint for draft in (None, random_drafter))
    assert drafting.non_expert_bytes - plain.non_expert_bytes == drafting.drafter_bytes > 0
    extra = len(drafting.model.drafter.layers) * plain.kv_layout.nbytes
    assert (
        drafting.global_page_bytes + drafting.window_page_bytes
        == plain.global_page_bytes + plain.window_page_bytes + extra
    )


def test_a_gpu_holds_a_drafter_in_eight_bits_unless_told_not_to(laguna, random_drafter):
    footprint = Footprint(with_drafter(read_model(laguna), Path(random_drafter)), KvType.BF16)
    as_stored, converted = (
        make_plan(footprint, Machine(2**35, 2**33), MemoryConfig(1024, 1, may_convert_weights=may_convert)).footprint
        for may_convert in (False, True)
    )
    assert as_stored == footprint
    assert converted.drafter_bytes < 0.6 * footprint.drafter_bytes
    assert converted.model.layers == footprint.model.layers


def test_the_cpu_converts_a_drafter_only_where_it_would_push_experts_to_disk(laguna, random_drafter):
    footprint = Footprint(with_drafter(read_model(laguna), Path(random_drafter)), KvType.BF16)
    roomy = make_plan(footprint, Machine(2**35, None), MemoryConfig(64, 1))
    assert roomy.footprint == footprint
    ram, tight = HOST_RESERVE + roomy.device_bytes, roomy
    while tight.footprint == footprint and not tight.disk_experts:
        ram -= footprint.drafter_bytes // 4
        tight = make_plan(footprint, Machine(ram, None), MemoryConfig(64, 1))
    assert tight.footprint.drafter_bytes < 0.6 * footprint.drafter_bytes
    assert tight.footprint.model.layers == footprint.model.layers
    assert not tight.disk_experts


@pytest.mark.parametrize("writer_converts", [False, True])
def test_stored_conversations_open_with_the_drafter_in_either_width(
    laguna, random_drafter, tmp_path, monkeypatch, writer_converts
):
    def cached_tokens(converts):
        def plan_for(footprint, *arguments):
            model = drafter_in_eight_bits(footprint.model) if converts else footprint.model
            return make_plan(replace(footprint, model=model), *arguments)

        monkeypatch.setattr(planner, "make_plan", plan_for)
        engine = engine_for(laguna, draft=random_drafter, cache_dir=tmp_path)
        events = events_of(engine, [Request(1, prompt_of(150), 1)])
        engine.close()
        return events[0].cached

    assert cached_tokens(writer_converts) == 0
    assert cached_tokens(not writer_converts) >= 128


def test_look_up_prefers_the_longest_match_and_then_the_latest():
    ending, start = [1, 2, 3, 4], list(range(50, 58))
    tokens = [*start, *ending, 70, 71, *ending, 80, 81, *ending, 90]
    assert Search().continuation([*tokens, *ending])[:1] == [90]
    assert Search().continuation([*tokens, *start, *ending])[:2] == [70, 71]
    assert Search().continuation(tokens) == Search().continuation([7]) == []


def test_look_up_keeps_up_with_a_growing_text():
    search, tokens = Search(), np.random.default_rng(0).choice([0, 0xD800, 100351], 300).tolist()
    assert all(search.continuation(tokens[:end]) == Search().continuation(tokens[:end]) for end in range(1, 300, 3))
    assert search.found
