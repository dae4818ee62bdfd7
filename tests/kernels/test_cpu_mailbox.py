"""The CPU answers the jobs in its mailbox, the queue that a CUDA graph writes to. The tests play the GPU."""

import time
from collections.abc import Iterator

import pytest
import torch

from tests.support.cpu_support import ffn_reference, normal, worst_row_error
from tests.support.weights import random_ffn
from tidegate.kernels.cpu.library import MAILBOX_ASSIGNMENTS, MAILBOX_BYTES, CpuLibrary
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.quant.formats import Format

ROWS, HIDDEN, CAPACITY = 6, 256, 1200
LAYOUTS = [
    FfnLayout(HIDDEN, 256, Format.Q4_K, Format.Q4_K, Format.Q4_K),
    FfnLayout(HIDDEN, 64, Format.BF16, Format.BF16, Format.BF16),
]
POSTED, ANSWERED, NANOSECONDS, LAYOUT, COUNT, ADDRESSES = 0, 32, 34, 64, 65, 66  # in words of 4 bytes
TOKENS = ADDRESSES + 2 * MAILBOX_ASSIGNMENTS


class Client:
    def __init__(self) -> None:
        self.library = CpuLibrary(threads=2)
        self.networks = [[random_ffn(layout, seed) for seed in range(3)] for layout in LAYOUTS]
        self.words = torch.zeros(MAILBOX_BYTES // 4, dtype=torch.int32)
        self.x = normal(ROWS, HIDDEN).bfloat16()
        self.out = torch.zeros(CAPACITY, HIDDEN)
        self.library.serve(self.words.view(torch.uint8), self.x, self.out, LAYOUTS)

    def write(self, layout: int, experts: list[int], tokens: list[int]) -> None:
        addresses = torch.tensor([self.networks[layout][expert].data_ptr() for expert in experts], dtype=torch.int64)
        self.words[LAYOUT], self.words[COUNT] = layout, len(experts)
        self.words[ADDRESSES:TOKENS].view(torch.int64)[: len(experts)] = addresses
        self.words[TOKENS : TOKENS + len(tokens)] = torch.tensor(tokens)

    def post_and_wait(self) -> None:
        self.words[POSTED] += 1
        deadline = time.monotonic() + 60
        while self.words[ANSWERED] != self.words[POSTED]:
            self.library.check_mailbox()  # raises if the server has given up
            assert time.monotonic() < deadline, "no answer"
            time.sleep(0.0005)

    def error_of_job(self, layout: int, experts: list[int], tokens: list[int]) -> float:
        self.write(layout, experts, tokens)
        self.post_and_wait()
        every_output = [ffn_reference(self.x.float(), network, LAYOUTS[layout]) for network in self.networks[layout]]
        return worst_row_error(self.out[: len(tokens)], torch.stack(every_output)[experts, tokens])


@pytest.fixture
def client() -> Iterator[Client]:
    client = Client()
    yield client
    client.library.close()


def test_each_job_reads_the_input_afresh(client: Client) -> None:
    for job in range(8):
        client.x.copy_(normal(ROWS, HIDDEN, seed=job))
        assert client.error_of_job(job % 2, [2, 0, 2, 1], [5, 5, 0, job % ROWS]) < 0.025


def test_a_full_mailbox_is_answered(client: Client) -> None:
    indices = range(CAPACITY)
    assert client.error_of_job(0, [i % 3 for i in indices], [i % 5 for i in indices]) < 0.025


def test_a_job_after_a_long_silence_is_answered(client: Client) -> None:
    assert client.error_of_job(1, [0], [0]) < 1e-5
    time.sleep(0.2)
    assert client.error_of_job(1, [1], [3]) < 1e-5


def test_each_answer_says_how_long_it_took(client: Client) -> None:
    client.write(0, [1, 1, 2], [0, 1, 0])
    began = time.monotonic_ns()
    client.post_and_wait()
    assert 0 < int(client.words[NANOSECONDS]) % 2**32 < time.monotonic_ns() - began


def test_direct_calls_share_the_pool_with_jobs(client: Client) -> None:
    network, x, out = client.networks[1][0], normal(1, HIDDEN, seed=9), torch.empty(1, HIDDEN)
    for _ in range(20):
        assert client.error_of_job(0, [0, 1], [1, 2]) < 0.025
        client.library.ffn(x, LAYOUTS[1], torch.tensor([network.data_ptr()]), torch.tensor([0]), out)
        assert worst_row_error(out, ffn_reference(x, network, LAYOUTS[1])) < 1e-5


@pytest.mark.parametrize(
    ("word", "value", "cause"),
    [(LAYOUT, 2, "layout"), (COUNT, CAPACITY + 1, "than fit"), (TOKENS, ROWS, "row"), (TOKENS, -1, "row")],
)
def test_a_malformed_job_is_reported_and_not_answered(client: Client, word: int, value: int, cause: str) -> None:
    client.write(0, [0], [0])
    client.words[word] = value
    with pytest.raises(RuntimeError, match=cause):
        client.post_and_wait()
    assert client.words[ANSWERED] == 0


def test_a_library_serves_one_mailbox(client: Client) -> None:
    with pytest.raises(RuntimeError, match="already serves"):
        client.library.serve(client.words.view(torch.uint8), client.x, client.out, LAYOUTS)
