"""A model's architecture, in the same form for every family and kind of file.

These classes are part of the KV cache's fingerprint. Read `checkpoint.fingerprint` before you add or rename a field.
"""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Yarn:
    """The settings of YaRN, which scales RoPE to a context `factor` times as long as `original_length`."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    attention_factor: float


@dataclass(frozen=True)
class Rope:
    dims: int  # how many of a head's dimensions rotate, counted from the first
    theta: float
    yarn: Yarn | None = None
    interleaved: bool = False  # If true, dimension 2i pairs with 2i + 1 (GPT-J). If not, i pairs with i + dims / 2.


class Scoring(Enum):
    """How router logits become scores. The chosen experts' scores are then normalised."""

    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"


@dataclass(frozen=True)
class DeltaNetConfig:
    """The sizes of a gated delta net, which takes the place of attention and keeps a recurrent state instead of KV."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # the tokens that the convolution reads, the current one included
    # If true, value head n uses key head n % key_heads, as in GGUF. If not, neighbouring value heads share a key head.
    is_tiled: bool


@dataclass(frozen=True)
class LayerConfig:
    heads: int  # query heads
    window: int | None  # the sliding window in tokens, the query's own included; None in a global layer
    rope: Rope
    delta_net: DeltaNetConfig | None = None  # A layer that has one has no query heads, and does not use its `rope`.


@dataclass(frozen=True)
class ModelConfig:
    """The model's sizes and constants. All of its sliding-window layers have the same window."""

    layers: tuple[LayerConfig, ...]
    vocab: int
    hidden: int
    kv_heads: int
    head_dim: int
    experts: int  # routed experts in each MoE layer
    top_k: int  # experts chosen for each token
    max_context: int
    norm_eps: float
    attention_scale: float
    scoring: Scoring
    routed_scale: float = 1.0  # multiplies the top-k weights
    router_softcap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each block adds to the residual stream
    logit_scale: float = 1.0
    is_gate_sigmoid: bool = False  # Otherwise the attention output's gate goes through softplus.

    @property
    def is_hybrid(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return any(layer.delta_net for layer in self.layers)

    @property
    def window(self) -> int | None:
        return next((layer.window for layer in self.layers if layer.window), None)
