"""The CPU back end's attention and norms match the reference, on every instruction set that this machine has."""

from dataclasses import replace

import pytest
import torch

from tests.support.cpu_support import each_library, filled_layer, normal, rows_of  # noqa: F401
from tidegate.checkpoint.config import Rope
from tidegate.kernels.cpu.kernels import CpuKernels
from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.layout import KvLayout, KvType
from tidegate.kernels.operands import HeadNorms, ResidualUpdate, Rotation, Router
from tidegate.kernels.reference import Kernels, read_positions
from tidegate.models.rope import Rotary

REFERENCE = Kernels()
LENGTHS = [1, 64, 65, 2300, 333]
# A sequence, its first position and a number of rows: decode rows, mostly at the edges of pages, then two prompts.
STEP = [(0, 0, 1), (1, 63, 1), (2, 64, 1), (3, 2299, 1), (3, 128, 1), (4, 190, 143), (1, 0, 5)]


@pytest.mark.parametrize("kv_type", KvType)
@pytest.mark.parametrize(
    ("group", "head_dim", "window", "gates_per_head"),
    [(9, 128, 512, 1), (6, 128, None, 1), (2, 64, None, 0), (1, 48, 5, 48), (3, 16, 64, 1)],
)
def test_attend_matches_reference(
    library: CpuLibrary, kv_type: KvType, group: int, head_dim: int, window: int | None, gates_per_head: int
) -> None:
    kv, rows, heads = filled_layer(KvLayout(2, head_dim, kv_type), LENGTHS, window), rows_of(STEP), 2 * group
    q = 3 * normal(len(rows.positions), heads, head_dim, seed=1)
    gate = 15 * normal(len(q), heads * gates_per_head + 3, seed=2) if gates_per_head else None
    arguments = q, None if gate is None else gate[:, 3:], head_dim**-0.5, rows, kv
    torch.testing.assert_close(
        CpuKernels(library).attend(*arguments), REFERENCE.attend(*arguments), rtol=1e-3, atol=5e-4
    )


@pytest.mark.parametrize("kv_type", KvType)
def test_attend_with_heads_of_256_and_a_sigmoid_gate(library: CpuLibrary, kv_type: KvType) -> None:
    kv, rows = filled_layer(KvLayout(1, 256, kv_type), LENGTHS, None), rows_of(STEP)
    q, gate = 3 * normal(len(rows.positions), 3, 256, seed=1), 40 * normal(len(rows.positions), 3 * 256, seed=2)
    arguments = q, gate, 1 / 16, rows, kv, True
    torch.testing.assert_close(
        CpuKernels(library).attend(*arguments), REFERENCE.attend(*arguments), rtol=1e-3, atol=5e-5
    )


def test_gate_rows_matches_reference(library: CpuLibrary) -> None:
    found, expected, x, gate = normal(7, 48), normal(7, 48), normal(7, 48, seed=1), normal(48, seed=2) / 4
    CpuKernels(library).gate_rows(found, x, gate)
    REFERENCE.gate_rows(expected, x, gate)
    torch.testing.assert_close(found, expected)


def test_attend_survives_scores_far_apart(library: CpuLibrary) -> None:
    kv, rows = filled_layer(KvLayout(1, 64, KvType.BF16), LENGTHS, None), rows_of(STEP)
    arguments = normal(len(rows.positions), 2, 64), None, 50.0, rows, kv
    torch.testing.assert_close(CpuKernels(library).attend(*arguments), REFERENCE.attend(*arguments), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kv_type", KvType)
def test_stored_bytes_equal_the_references(library: CpuLibrary, kv_type: KvType) -> None:
    kv, rows = filled_layer(KvLayout(2, 32, kv_type), LENGTHS, None), rows_of(STEP)
    reference_kv, count = replace(kv, pool=kv.pool.clone()), len(rows.positions)
    q, k, v = (normal(count, 192) * (4 * normal(count, 192, seed=1)).exp()).split(64, dim=1)  # down to FP8's subnormals
    unrotated = Rotation(torch.ones(count, 32), torch.zeros(count, 32), torch.arange(32, dtype=torch.int32))
    CpuKernels(library).rope_and_cache(q, k, v, None, unrotated, rows, kv)
    REFERENCE.rope_and_cache(q, k, v, None, unrotated, rows, reference_kv)
    assert torch.equal(kv.pool, reference_kv.pool)


def test_norms_and_rope_match_reference(library: CpuLibrary) -> None:
    kv, rows = filled_layer(KvLayout(2, 128, KvType.BF16), LENGTHS, None), rows_of(STEP)
    reference_kv = replace(kv, pool=kv.pool.clone())
    q, k, v = normal(len(rows.positions), 10 * 128).split([6 * 128, 256, 256], dim=1)
    norms = HeadNorms(1 + normal(128, seed=1) / 4, 1 + normal(128, seed=2) / 4, 1e-2)
    rotation = Rotary(Rope(theta=1e4, dims=64), 128, torch.device("cpu")).at(rows.positions)
    found = CpuKernels(library).rope_and_cache(q, k, v, norms, rotation, rows, kv)
    torch.testing.assert_close(found, REFERENCE.rope_and_cache(q, k, v, norms, rotation, rows, reference_kv))
    torch.testing.assert_close(
        read_positions(kv, 4, 0, 333), read_positions(reference_kv, 4, 0, 333), rtol=2**-7, atol=1e-5
    )


@pytest.mark.parametrize(
    "update",
    [
        None,
        ResidualUpdate(0.22, normal(5, 48, seed=1)),
        ResidualUpdate(1.0, None, normal(5, 10, 48, seed=2), normal(5, 10, seed=3)),
        ResidualUpdate(0.5, 1e6 * normal(5, 48, seed=1), 1e6 * normal(5, 3, 48, seed=2), normal(5, 3, seed=3)),
    ],
)
def test_add_norm_matches_reference(library: CpuLibrary, update: ResidualUpdate | None) -> None:
    found, expected = torch.stack([normal(5, 48), torch.empty(5, 48)]), torch.stack([normal(5, 48), torch.empty(5, 48)])
    CpuKernels(library).add_norm(found[0], update, normal(48, seed=4), 1e-2, found[1])
    REFERENCE.add_norm(expected[0], update, normal(48, seed=4), 1e-2, expected[1])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "router",
    [
        Router(normal(256, 64, seed=1) / 8, normal(256, seed=2) / 10, 10, is_softmax=False, softcap=None, scale=2.5),
        Router(normal(32, 64, seed=1) / 8, None, 8, is_softmax=True, softcap=None, scale=1.0),
        Router(normal(70, 64, seed=1) / 8, normal(70, seed=2) / 50, 8, is_softmax=True, softcap=None, scale=1.0),
        Router(normal(5, 64, seed=1) / 8, None, 5, is_softmax=False, softcap=2.0, scale=1.0),
    ],
)
def test_route_matches_reference(library: CpuLibrary, router: Router) -> None:
    torch.testing.assert_close(CpuKernels(library).route(normal(7, 64), router), REFERENCE.route(normal(7, 64), router))


def test_a_softmax_routers_bias_is_added_to_the_probability() -> None:
    """As in llama.cpp. Added to the logits, this bias would leave the second expert far behind the third."""
    logits = torch.tensor([[0.6, 0.1, 0.3]]).log()
    router = Router(torch.eye(3), torch.tensor([0, 0.25, 0]), 2, is_softmax=True, softcap=None, scale=1.0)
    torch.testing.assert_close(
        REFERENCE.route(logits, router), (torch.tensor([[0, 1]]), torch.tensor([[6 / 7, 1 / 7]]))
    )


def test_rows_and_pages_out_of_bounds_are_refused() -> None:
    ops, kv = CpuKernels(CpuLibrary(threads=1)), filled_layer(KvLayout(1, 16, KvType.BF16), [64], None)
    q = normal(1, 1, 16)
    for place in [(1, 0, 1), (0, 64, 1), (0, -1, 1)]:
        with pytest.raises(RuntimeError, match="outside the page table"):
            ops.attend(q, None, 1.0, rows_of([place]), kv)
    with pytest.raises(RuntimeError, match="outside the pool"):
        ops.attend(q, None, 1.0, rows_of([(0, 0, 1)]), replace(kv, pool=kv.pool[:100]))
    with pytest.raises(RuntimeError, match="outside the rows"):
        ops.attend(q, None, 1.0, replace(rows_of([(0, 0, 1)]), blocks=torch.tensor([[0, 2]])), kv)
