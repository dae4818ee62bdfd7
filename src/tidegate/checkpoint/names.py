"""The names of a checkpoint's tensors. A family starts from one of the two usual sets here, and changes what differs.

Most names are stems, such as `self_attn.q_proj`, to which `.weight` or a quantised format's suffixes are added. In a
stem, `{part}` stands for gate, up or down.
"""

from dataclasses import dataclass, replace

WRAPPED_PREFIX = "model.language_model."  # where a multimodal checkpoint keeps what is otherwise under `model.`


@dataclass(frozen=True)
class SeparateExperts:
    """Each projection of each expert is a tensor of its own. `{expert}` in the stem stands for the expert's index."""

    stem: str


@dataclass(frozen=True)
class StackedExperts:
    """Each projection is one tensor, with the experts along its first dimension."""

    stem: str


@dataclass(frozen=True)
class FusedExperts:
    """The experts are stacked, and one tensor holds each expert's gate rows followed by its up rows."""

    gate_up: str
    down: str


ExpertLayout = SeparateExperts | StackedExperts | FusedExperts


@dataclass(frozen=True, kw_only=True)
class DeltaNetNames:
    qkv: str
    z: str
    beta: str
    alpha: str
    conv: str
    decay: str  # a whole name, as is `dt_bias`
    is_decay_logarithm: bool  # whether that tensor holds A_log, and not yet -exp(A_log)
    dt_bias: str
    norm: str
    output: str


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """A layer's `LayerSpec` decides which of these names are looked up."""

    embedding: str
    norm: str
    head: str
    layer: str  # the prefix of all the names below
    attention_norm: str
    q: str
    k: str
    v: str
    qkv: str | None = None  # one tensor that takes the place of q, k and v, with their rows in that order
    attention_gate: str | None = None
    is_gate_in_q: bool = False  # If true, each head's rows of q are followed by as many rows of its gate.
    delta_net: DeltaNetNames | None = None
    q_norm: str
    k_norm: str
    output: str
    ffn_norm: str
    dense_ffn: str
    shared_expert: str
    shared_expert_gate: str | None = None
    router: str
    router_bias: str | None = None  # a whole name, not a stem
    experts: tuple[ExpertLayout, ...]  # the layouts that a checkpoint may have, the usual one first
    kv_scales: tuple[str, ...] = ()  # the whole names of tensors that are accepted and not used
    are_norms_zero_centred: bool = False  # If true, a norm scales by 1 + its weight. A delta net's own norm never does.

    def wrapped(self) -> "TensorNames":
        """Returns the names that the same model has inside a multimodal checkpoint."""
        embedding, norm, layer = (
            WRAPPED_PREFIX + name.removeprefix("model.") for name in (self.embedding, self.norm, self.layer)
        )
        return replace(self, embedding=embedding, norm=norm, layer=layer)


@dataclass(frozen=True)
class DrafterNames:
    body: TensorNames
    target_norms: str  # With `{index}` in it, each norm is a tensor. Without, one tensor has a row for each.
    fc: str
    context_norm: str


GGUF = TensorNames(
    embedding="token_embd",
    norm="output_norm",
    head="output",
    layer="blk.{index}.",
    attention_norm="attn_norm",
    q="attn_q",
    k="attn_k",
    v="attn_v",
    attention_gate="attn_gate",
    q_norm="attn_q_norm",
    k_norm="attn_k_norm",
    output="attn_output",
    ffn_norm="ffn_norm",
    dense_ffn="ffn_{part}",
    shared_expert="ffn_{part}_shexp",
    router="ffn_gate_inp",
    router_bias="exp_probs_b.bias",
    experts=(StackedExperts("ffn_{part}_exps"), FusedExperts("ffn_gate_up_exps", "ffn_down_exps")),
)

TRANSFORMERS = TensorNames(
    embedding="model.embed_tokens",
    norm="model.norm",
    head="lm_head",
    layer="model.layers.{index}.",
    attention_norm="input_layernorm",
    q="self_attn.q_proj",
    k="self_attn.k_proj",
    v="self_attn.v_proj",
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    dense_ffn="mlp.{part}_proj",
    shared_expert="mlp.shared_expert.{part}_proj",
    router="mlp.gate",
    experts=(
        SeparateExperts("mlp.experts.{expert}.{part}_proj"),
        FusedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),  # as transformers 5 holds them in memory
    ),
    kv_scales=("self_attn.k_scale", "self_attn.v_scale"),
)
