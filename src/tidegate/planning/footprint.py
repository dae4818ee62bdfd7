"""How many bytes each part of a model takes once it is loaded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tidegate.checkpoint.config import LayerConfig
from tidegate.checkpoint.stored import StoredDeltaNet, StoredDrafter, StoredLayer, StoredMatrix, StoredModel
from tidegate.kernels.layout import (
    ALIGNMENT,
    MAX_DECODE_GRAPH_ROWS,
    MAX_GEMV_ROWS,
    MAX_GRAPH_ROWS,
    MAX_STEP_SPLITS,
    PAGE_TOKENS,
    ROUTER_SPLITS,
    KvLayout,
    KvType,
    StateLayout,
    aligned,
)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _loaded_bytes(layers: Iterable[StoredLayer], matrices: list[StoredMatrix], floats: list[StoredMatrix]) -> int:
    """Returns the size of `layers` without their routed experts, plus that of `matrices` and `floats`.

    Matrices keep their stored format. Norms, routers and `floats` are loaded as fp32.
    """
    ffn_bytes = 0
    for layer in layers:
        small = (layer.attention_norm, layer.ffn_norm, layer.router, layer.router_bias, layer.ffn_gate)
        matrices = [*matrices, *layer.attention.projections, layer.attention.output]
        floats = [*floats, *layer.attention.floats, *filter(None, small)]
        ffn_bytes += layer.ffn.layout.nbytes if layer.ffn else 0
    sizes = [matrix.nbytes for matrix in matrices] + [4 * matrix.rows * matrix.columns for matrix in floats]
    return ffn_bytes + sum(map(aligned, sizes))


@dataclass(frozen=True)
class Footprint:
    model: StoredModel
    kv_type: KvType
    replicas: int = 1  # This rank's experts compute the tokens of this many data-parallel replicas.
    verifies_drafts: bool = False

    @property
    def kv_layout(self) -> KvLayout:
        return KvLayout(self.model.config.kv_heads, self.model.config.head_dim, self.kv_type)

    @property
    def kv_layers(self) -> tuple[LayerConfig, ...]:
        """The layers that keep KV. A drafter's layers share the target's pages, so the prefix cache covers them."""
        layers = self.model.config.layers + (self.model.drafter.config.layers if self.model.drafter else ())
        return tuple(layer for layer in layers if not layer.delta_net)

    @cached_property
    def state_layouts(self) -> dict[int, StateLayout]:
        """The layers that keep a recurrent state instead, by their index."""
        return {
            index: StateLayout(net.key_heads, net.value_heads, net.key_dim, net.value_dim)
            for index, layer in enumerate(self.model.config.layers)
            if (net := layer.delta_net)
        }

    @cached_property
    def state_page_bytes(self) -> int:
        """The size of a page that holds one layer's recurrent state."""
        return aligned(max((layout.nbytes for layout in self.state_layouts.values()), default=0))

    @property
    def state_bytes(self) -> int:
        """The size of the recurrent state of one running sequence, or of one snapshot."""
        return self.state_page_bytes * len(self.state_layouts)

    @property
    def kept_inputs_bytes(self) -> int:
        """The size of the recurrent layers' inputs of a step that verifies drafts, which the CPU keeps as fp32."""
        row_bytes = sum(4 * layout.input_stride for layout in self.state_layouts.values())
        return MAX_DECODE_GRAPH_ROWS * row_bytes if self.verifies_drafts else 0

    @property
    def global_page_bytes(self) -> int:
        """The size of a page that holds its tokens' keys and values for all the full-attention layers."""
        return self.kv_layout.nbytes * sum(layer.window is None for layer in self.kv_layers)

    @property
    def window_page_bytes(self) -> int:
        """The size of a page that holds its tokens' keys and values for all the sliding-window layers."""
        return self.kv_layout.nbytes * sum(layer.window is not None for layer in self.kv_layers)

    @property
    def window_pages(self) -> int:
        """The largest number of pages that one sliding window can overlap."""
        window = self.model.config.window
        return pages_for(window) + 1 if window else 0

    @cached_property
    def expert_sizes(self) -> Counter[int]:
        """Maps each size of an expert, in bytes, to the number of layers whose experts have that size."""
        return Counter(layer.experts[0].layout.nbytes for layer in self.model.layers if layer.experts)

    @property
    def expert_bytes_across_layers(self) -> int:
        """The memory needed to hold one more expert in every layer."""
        return sum(size * layers for size, layers in self.expert_sizes.items())

    @property
    def expert_bytes(self) -> int:
        return self.expert_bytes_across_layers * self.model.config.experts

    @cached_property
    def non_expert_bytes(self) -> int:
        """The size of all the weights except the routed experts. It includes the drafter."""
        model = self.model
        return _loaded_bytes(model.layers, list({model.embedding, model.head}), [model.norm]) + self.drafter_bytes

    @property
    def drafter_bytes(self) -> int:
        if (drafter := self.model.drafter) is None:
            return 0
        return _loaded_bytes(drafter.layers, [drafter.fc], [*drafter.target_norms, drafter.context_norm, drafter.norm])

    def sequence_bytes(self, context: int) -> int:
        """Returns the device memory that each sequence needs besides its KV cache, whether it is running or not."""
        # For each token id: a logit, a bias and a count in fp32, a flag, and a byte of the sampler's scratch space.
        return self.model.config.vocab * (3 * 4 + 2) + 2 * 8 * pages_for(context)

    def workspace_bytes(self, rows: int) -> int:
        """Returns the peak GPU workspace of a step of `rows` tokens."""
        block = self._block_bytes(self.model.layers, rows)
        hidden_states = rows * self.model.config.hidden * (4 + 2)
        if drafter := self.model.drafter:
            hidden_states += 2 * rows * drafter.fc.columns
            block = max(
                block,
                self._block_bytes(drafter.layers, MAX_DECODE_GRAPH_ROWS),
                self._drafter_context_bytes(drafter, rows),
            )
        transient_pages = (pages_for(rows) + 1) * self.kv_layout.nbytes  # and one for the rows that pad a graph
        return aligned(hidden_states + transient_pages + block + 32 * ALIGNMENT)

    def _block_bytes(self, layers: Iterable[StoredLayer], rows: int) -> int:
        """Returns the workspace of the largest attention or feed-forward block, since blocks reuse it in turn."""
        return max(max(self._attention_bytes(layer, rows), self._feed_forward_bytes(layer, rows)) for layer in layers)

    def _drafter_context_bytes(self, drafter: StoredDrafter, rows: int) -> int:
        """Returns the workspace in which the drafter turns the target's hidden states into its own KV."""
        mixer, keys = drafter.fc, drafter.layers[0].attention.projections[1]
        dequantized_weights = (
            2 * max(mixer.rows * mixer.columns, 2 * keys.rows * keys.columns) if rows > MAX_GEMV_ROWS else 0
        )
        return 2 * rows * (mixer.columns + 3 * mixer.rows + 3 * keys.rows) + dequantized_weights

    def _attention_bytes(self, layer: StoredLayer, rows: int) -> int:
        config = self.model.config
        projected = sum(matrix.rows for matrix in layer.attention.projections)
        dequantized_weights = 2 * projected * config.hidden if rows > MAX_GEMV_ROWS else 0
        if isinstance(layer.attention, StoredDeltaNet):
            delta_net = max(layout.workspace_bytes(rows) for layout in set(self.state_layouts.values()))
            return delta_net + 2 * rows * (config.hidden + 16) + dequantized_weights
        q_width = layer.attention.output.columns
        activations = 2 * rows * (projected + 16 + 2 * q_width + config.hidden)
        splits = 4 * MAX_STEP_SPLITS * (q_width + q_width // config.head_dim)
        return activations + splits + dequantized_weights

    def _feed_forward_bytes(self, layer: StoredLayer, rows: int) -> int:
        config = self.model.config
        row_bytes = 2 * (layer.ffn.gate.rows + 2 * config.hidden) if layer.ffn else 0
        if layer.router:
            index_bytes = 96  # for sorting one token-expert assignment
            all_to_all = 0 if self.replicas == 1 else 4 * 2 * config.hidden
            assignments = config.top_k * (2 * (layer.experts[0].gate.rows + config.hidden) + index_bytes)
            row_bytes += 4 * layer.router.rows + self.replicas * (2 * config.hidden + assignments + all_to_all)
        split_logits = 4 * (ROUTER_SPLITS - 1) * min(rows, MAX_GRAPH_ROWS) * layer.router.rows if layer.router else 0
        return rows * row_bytes + split_logits + 64 * config.experts  # the dispatch kernel's tables of experts
