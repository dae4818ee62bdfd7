"""How prompts share a step. On the CPU a step has 256 tokens."""

import pytest

from tests.support.engines import GREEDY, engine_for, prompt_of
from tests.support.tiny import write_laguna
from tidegate.engine.messages import Request, Token


@pytest.fixture
def engine(tmp_path):
    return engine_for(write_laguna(tmp_path, num_hidden_layers=2), max_sequences=32)


def submit(engine, number, length):
    engine.submit(Request(number, prompt_of(length, seed=number), 1, GREEDY))


def next_step(engine):
    return {span.sequence.request.id: span.count for span in engine.scheduler.plan({}).spans}


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([900], {0: 256}),
        ([900, 40], {0: 216, 1: 40}),
        ([900, 800, 300], {0: 64, 2: 192}),
        ([40, 900, 100], {0: 40, 2: 100, 1: 116}),
        ([200, 200], {0: 200, 1: 56}),
        ([1, 1, 1, 1, 900, 300], {0: 1, 1: 1, 2: 1, 3: 1, 4: 63, 5: 189}),
    ],
)
def test_the_shortest_prompts_go_first_but_leave_a_share_to_the_oldest(engine, lengths, expected):
    for number, length in enumerate(lengths):
        submit(engine, number, length)
    assert next_step(engine) == expected


def test_a_stream_of_short_prompts_does_not_starve_long_ones(engine):
    submit(engine, 0, 640)
    submit(engine, 1, 640)
    answered = []
    for number in range(2, 26):
        submit(engine, number, 256)
        answered += [event.request for event in engine.step() if isinstance(event, Token)]
    assert answered[0] == 2
    assert {0, 1} <= set(answered)
