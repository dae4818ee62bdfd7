"""A model's architecture, whichever kind of file described it."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    attention_factor: float


@dataclass(frozen=True)
class Rope:
    dims: int  # the leading dimensions of a head that rotate
    theta: float
    yarn: Yarn | None = None
    interleaved: bool = False  # dimension 2i pairs with 2i + 1, not i with i + dims / 2


class Scoring(Enum):
    """How router logits become scores. The chosen experts' scores are then normalised."""

    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"


@dataclass(frozen=True)
class LayerConfig:
    heads: int
    window: int | None  # keys that a query sees, its own included; None on a global layer
    rope: Rope


@dataclass(frozen=True)
class ModelConfig:
    """What the tensors' own shapes do not say. All sliding layers have the same window."""

    layers: tuple[LayerConfig, ...]
    vocab: int
    hidden: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    max_context: int
    norm_eps: float
    attention_scale: float
    scoring: Scoring
    routed_scale: float = 1.0
    router_softcap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each block adds to the residual stream
    logit_scale: float = 1.0

    @property
    def window(self) -> int | None:
        return next((layer.window for layer in self.layers if layer.window), None)
