"""Expert parallelism: each rank holds some of the experts, and holds them whole.

T tokens, H hidden width, K experts chosen per token, R replicas.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tidegate.checkpoint.stored import StoredModel
from tidegate.checkpoint.transforms.slicing import shard_range
from tidegate.distributed.collectives import ProcessGroup
from tidegate.engine.dispatcher import NO_GRAPH, TokenDispatcher
from tidegate.engine.graphs import graph_rows
from tidegate.engine.messages import Event
from tidegate.engine.runner import Runner
from tidegate.kernels.device import Device
from tidegate.kernels.layout import MAX_DECODE_GRAPH_ROWS, MAX_GRAPH_ROWS
from tidegate.kernels.reference import Kernels
from tidegate.models.decoder import Experts
from tidegate.moe.experts import Compute, RoutedExperts


class ExpertParallel:
    """Maps the model's expert ids to this rank's own. An expert of another rank is skipped, and its output is zero."""

    def __init__(self, local: RoutedExperts, device: Device, total_experts: int, world: ProcessGroup) -> None:
        self._local = local
        self.sync_with_pool, self.check, self.residency = local.sync_with_pool, local.check, local.residency
        self.begin_step, self.reload_cache, self.warm_up = local.begin_step, local.reload_cache, local.warm_up
        held = shard_range(total_experts, world.rank, world.size)
        local_ids = [held.index(expert) if expert in held else -1 for expert in range(total_experts)]
        local_ids.append(-1)  # An id of -1 selects this entry, and so stays skipped.
        self._local_ids = torch.tensor(local_ids, dtype=id_type(device), device=device.torch_device)

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        return self._local.on_demand(layer, x, self._local_ids[ids])

    def for_prefill(self, rows: int) -> Compute:
        compute = self._local.for_prefill(rows)
        return lambda layer, x, ids: compute(layer, x, self._local_ids[ids])


class AllToAllDispatcher(TokenDispatcher):
    """Sends each token to every replica, runs this rank's experts on all of them, and sends the results back.

    All replicas must therefore step together, and one without a batch of its own runs a dummy step.
    """

    def __init__(
        self, experts: RoutedExperts, peers: ProcessGroup, device: Device, ops: Kernels, model: StoredModel
    ) -> None:
        super().__init__(experts)
        self._peers, self._device, self._ops, self._model = peers, device, ops, model
        self._rows: list[int] = []  # each replica's number of rows in this step
        self._has_begun_step = False
        self._max_graph_rows = MAX_GRAPH_ROWS if device.is_gpu else MAX_DECODE_GRAPH_ROWS

    def step_together(self, step: Callable[[], list[Event]], runner: Runner) -> list[Event]:
        """Calls `step`. If that runs no forward pass, this rank still computes its experts for the other replicas."""
        self._has_begun_step = False
        events = step()
        if not self._has_begun_step:
            self._dummy_step(runner)
        return events

    def begin_step(self, rows: int, prompt: range = range(0), is_eager: bool = False) -> int:
        """Exchanges the replicas' row counts. If they all fit a graph together, each pads its rows to the same one."""
        self._has_begun_step = True
        counts, eager = self._peers.all_gather_numbers(rows, is_eager)
        exact = [int(count) for count in counts]
        if any(eager):
            self._rows = exact
            return NO_GRAPH
        padded = graph_rows(self._device, max(exact)) if any(exact) else 0
        total = padded * len(exact)
        if total <= self._max_graph_rows:
            self._rows = [padded] * len(exact)
            return padded
        self._rows = exact
        return total

    def workspace_rows(self, rows: int) -> int:
        """The footprint assumes that every replica has as many rows as this one, so the largest count decides."""
        return max(self._rows)

    def for_graph(self, layer: int, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._dispatch_and_combine(self._experts.on_demand, layer, hidden, topk_ids, topk_weights)

    def for_prefill(self, rows: int) -> Experts:
        return partial(self._dispatch_and_combine, self._experts.for_prefill(sum(self._rows)))

    def _dummy_step(self, runner: Runner) -> None:
        rows = self.begin_step(0)
        if rows == 0:
            return
        if rows <= self._max_graph_rows:
            runner.dummy_run(rows)
        else:
            runner.reserve_workspace(self.workspace_rows(0))
            self._dummy_prefill()
        self._device.synchronize()
        self._experts.check()

    def _dummy_prefill(self) -> None:
        """Runs only the sparse layers' experts, with no tokens of this replica's own."""
        experts, config = self.for_prefill(0), self._model.config
        hidden = self._ops.activations(0, config.hidden)
        topk_weights = self._device.empty(torch.float32, 0, config.top_k)
        topk_ids = topk_weights.to(id_type(self._device))
        for index, layer in enumerate(self._model.layers):
            if layer.experts:
                with self._ops.workspace.scope():
                    experts(index, hidden, topk_ids, topk_weights)

    def _dispatch_and_combine(
        self, compute: Compute, layer: int, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's weighted sum of expert outputs [T, 1, H], and weights of 1 [T, 1].

        Summing where the experts run sends back one vector for each token instead of K.
        """
        (count, width), replicas, allocate = hidden.shape, self._peers.size, self._ops.activations
        own_rows, total = [count] * replicas, sum(self._rows)
        assert count == self._rows[self._peers.rank]

        # Dispatch: every replica gets this one's tokens, and their routing.
        per_replica, all_hidden = allocate(replicas * count, width), allocate(total, width)
        per_replica.view(replicas, count, width).copy_(hidden)  # [R, T, H]
        self._peers.all_to_all(per_replica, own_rows, all_hidden, self._rows)
        routing = torch.stack([topk_ids.float(), topk_weights], dim=1)  # [T, 2, K]
        all_routing = routing.new_empty(total, *routing.shape[1:])
        self._peers.all_to_all(routing.repeat(replicas, 1, 1), own_rows, all_routing, self._rows)

        weighted_sums = allocate(total, width)
        expert_outputs = compute(layer, all_hidden, all_routing[:, 0].to(topk_ids.dtype).contiguous())
        torch.bmm(all_routing[:, 1:].to(expert_outputs.dtype), expert_outputs, out=weighted_sums[:, None])

        # Combine: this replica's tokens come back from every replica, and are added up.
        self._peers.all_to_all(weighted_sums, self._rows, per_replica, own_rows)
        combined = torch.sum(per_replica.view(replicas, count, width), 0, out=allocate(count, width))
        return combined[:, None], torch.ones(count, 1, device=hidden.device)


def id_type(device: Device) -> torch.dtype:
    """Returns the type of the expert ids that the device's router produces."""
    return torch.int32 if device.is_gpu else torch.int64
