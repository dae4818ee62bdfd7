"""The gated delta net layer, which stands in place of attention, and keeps a recurrent state in place of KV."""

from dataclasses import dataclass

from torch import Tensor

from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer
from tidegate.kernels.layout import StateLayout
from tidegate.kernels.operands import Matrix
from tidegate.kernels.reference import Kernels


@dataclass(frozen=True)
class DeltaNet:
    projections: tuple[Matrix, ...]  # their rows, in order, produce q, k, v, z, beta and alpha
    weights: DeltaNetWeights
    output: Matrix
    layout: StateLayout

    def __call__(self, ops: Kernels, hidden: Tensor, segments: Tensor, states: StateLayer) -> Tensor:
        inputs = ops.linear(hidden, self.projections, out=self._kept_inputs(states, len(hidden)))
        if states.kept_inputs is not None and len(hidden) > (kept := len(states.kept_inputs)):
            # A step with drafts is small, but is padded to the size of another replica's under expert parallelism.
            states.kept_inputs[:, : inputs.shape[1]].copy_(inputs[:kept])
        return ops.linear(ops.delta_net(inputs, self.weights, segments, states), [self.output])  # [T, H]

    def replay(self, ops: Kernels, rows: int, segments: Tensor, states: StateLayer) -> None:
        """Runs the recurrence again, over the inputs that the last step has kept."""
        inputs = self._kept_inputs(states, rows)
        assert inputs is not None
        ops.delta_net(inputs, self.weights, segments, states)

    def _kept_inputs(self, states: StateLayer, rows: int) -> Tensor | None:
        if states.kept_inputs is None or rows > len(states.kept_inputs):
            return None
        return states.kept_inputs[:rows, : sum(self.layout.input_widths)]
