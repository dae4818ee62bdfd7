"""The mixture-of-experts models of Qwen3.5 and Qwen3.6, such as Qwen3.6-35B-A3B and Qwen3.5-122B-A10B.

Three layers in four have a gated delta net. The fourth has global attention with QK norm and a sigmoid gate. Every
layer has routed experts behind a softmax router, and a shared expert with a gate of its own. Only the text model runs.
"""

from dataclasses import replace

from tokenizers import Regex, pre_tokenizers

from tidegate.checkpoint.config import DeltaNetConfig, LayerConfig, ModelConfig, Rope, Scoring
from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats import gguf_config, json_config
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.gguf_tokenizer import PreTokenizer
from tidegate.checkpoint.formats.json_config import FULL_ATTENTION
from tidegate.checkpoint.names import GGUF, TRANSFORMERS, WRAPPED_PREFIX, DeltaNetNames
from tidegate.checkpoint.spec import MAX_LAYERS, LayerSpec, ModelSpec
from tidegate.errors import TidegateError
from tidegate.kernels.layout import CONV_WIDTH

LINEAR_ATTENTION = "linear_attention"  # the entry of `layer_types` for a delta net
ATTENTION_INTERVAL, ROTARY_FACTOR = 4, 0.25  # transformers' defaults
DELTA_NET_DIMS = (16, 32, 64, 128)  # The kernels implement no others.
VISION, MTP = "the vision tower", "the multi-token prediction (MTP) layer"
# Tools that save the model again move these two under other prefixes.
SKIPPED = {
    prefix + name: part
    for name, part in (("visual.", VISION), ("mtp.", MTP))
    for prefix in ("", "model.", WRAPPED_PREFIX)
}
OLLAMA_KEYS = ("vision.block_count", "ssm.v_head_reordered")  # llama.cpp's converter writes neither.
# Unlike in Qwen3's pattern, a combining mark counts as a letter.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

SAFETENSORS_NAMES = replace(
    TRANSFORMERS,
    is_gate_in_q=True,
    delta_net=DeltaNetNames(
        qkv="linear_attn.in_proj_qkv",
        z="linear_attn.in_proj_z",
        beta="linear_attn.in_proj_b",
        alpha="linear_attn.in_proj_a",
        conv="linear_attn.conv1d",
        decay="linear_attn.A_log",
        is_decay_logarithm=True,
        dt_bias="linear_attn.dt_bias",
        norm="linear_attn.norm",
        output="linear_attn.out_proj",
    ),
    shared_expert_gate="mlp.shared_expert_gate",
    are_norms_zero_centred=True,
)
# llama.cpp's converter has already added 1 to the norms.
GGUF_NAMES = replace(
    GGUF,
    is_gate_in_q=True,
    delta_net=DeltaNetNames(
        qkv="attn_qkv",
        z="attn_gate",
        beta="ssm_beta",
        alpha="ssm_alpha",
        conv="ssm_conv1d",
        decay="ssm_a",
        is_decay_logarithm=False,
        dt_bias="ssm_dt.bias",
        norm="ssm_norm",
        output="ssm_out",
    ),
    ffn_norm="post_attention_norm",
    shared_expert_gate="ffn_gate_inp_shexp",
)


def _read_json(document: Fields) -> ModelSpec:
    fields = json_config.text_config(document)
    fields.only("attn_output_gate", True)
    fields.only("output_gate_type", "silu", "swish")  # These are two names of the delta net's gate.
    fields.only("norm_topk_prob", True)
    fields.only("mlp_only_layers", [])
    head_dim = fields.count("head_dim")
    # Text has the same position on all three axes of `mrope_section`, which leaves plain RoPE.
    rotary_factor = fields.number("partial_rotary_factor", ROTARY_FACTOR)
    rope = json_config.read_rope(fields.section("rope_parameters"), head_dim, rotary_factor)
    delta_net = DeltaNetConfig(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_dim=fields.choice("linear_key_head_dim", *DELTA_NET_DIMS),
        value_dim=fields.choice("linear_value_head_dim", *DELTA_NET_DIMS),
        conv_width=fields.choice("linear_conv_kernel_dim", CONV_WIDTH),
        is_tiled=False,
    )
    config = ModelConfig(
        layers=_layers(_json_recurrence(fields), fields.count("num_attention_heads"), rope, delta_net),
        vocab=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        kv_heads=fields.count("num_key_value_heads"),
        head_dim=head_dim,
        experts=fields.count("num_experts"),
        top_k=fields.count("num_experts_per_tok"),
        max_context=json_config.context_length(fields, rope),
        norm_eps=fields.number("rms_norm_eps"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SOFTMAX,
        is_gate_sigmoid=True,
    )
    layer = _layer_spec(fields.count("moe_intermediate_size"), fields.count("shared_expert_intermediate_size"))
    return ModelSpec(config, (layer,) * len(config.layers), document.get("tie_word_embeddings", bool, False), SKIPPED)


def _json_recurrence(fields: Fields) -> list[bool]:
    depth = fields.count("num_hidden_layers", most=MAX_LAYERS)
    if "layer_types" not in fields:
        return _periodic_recurrence(fields, depth)
    kinds = fields.items("layer_types", str, length=depth)
    if set(kinds) != {FULL_ATTENTION, LINEAR_ATTENTION}:
        raise fields.unsupported("layer_types", f"a mix of {FULL_ATTENTION} and {LINEAR_ATTENTION}")
    return [kind == LINEAR_ATTENTION for kind in kinds]


def _read_gguf(fields: Fields, vocab: int, has_head: bool) -> ModelSpec:
    if any(key in fields for key in OLLAMA_KEYS):
        raise TidegateError(
            f"{fields.path} is in Ollama's own layout, which is not supported; use a GGUF that was made for llama.cpp"
        )
    blocks = fields.count("block_count", most=MAX_LAYERS)
    depth = blocks - fields.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    head_dim, value_heads = fields.count("attention.key_length"), fields.count("ssm.time_step_rank")
    fields.only("attention.value_length", head_dim)
    delta_net = DeltaNetConfig(
        key_heads=fields.count("ssm.group_count"),
        value_heads=value_heads,
        key_dim=fields.choice("ssm.state_size", *DELTA_NET_DIMS),
        value_dim=fields.choice("ssm.inner_size", *(value_heads * dim for dim in DELTA_NET_DIMS)) // value_heads,
        conv_width=fields.choice("ssm.conv_kernel", CONV_WIDTH),
        is_tiled=True,
    )
    rope = gguf_config.read_rope(fields, head_dim)
    config = ModelConfig(
        layers=_layers(_gguf_recurrence(fields, depth), fields.count("attention.head_count"), rope, delta_net),
        vocab=vocab,
        hidden=fields.count("embedding_length"),
        kv_heads=fields.count("attention.head_count_kv"),
        head_dim=head_dim,
        experts=fields.count("expert_count"),
        top_k=fields.count("expert_used_count"),
        max_context=fields.count("context_length"),
        norm_eps=fields.number("attention.layer_norm_rms_epsilon"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SOFTMAX,
        is_gate_sigmoid=True,
    )
    layer = _layer_spec(fields.count("expert_feed_forward_length"), fields.count("expert_shared_feed_forward_length"))
    skipped = {GGUF.layer.format(index=index): MTP for index in range(depth, blocks)}
    return ModelSpec(config, (layer,) * depth, not has_head, skipped)


def _gguf_recurrence(fields: Fields, depth: int) -> list[bool]:
    key = "attention.recurrent_layers"
    if key not in fields:
        return _periodic_recurrence(fields, depth)
    is_recurrent = fields.items(key, bool)[:depth]  # The list may go on through the MTP layers.
    if len(is_recurrent) < depth:
        raise fields.invalid(key, f"{depth} items long")
    if len(set(is_recurrent)) == 1:
        raise fields.unsupported(key, "a mix of true and false")
    return is_recurrent


def _periodic_recurrence(fields: Fields, depth: int) -> list[bool]:
    """Tells for each layer whether it has a delta net, in a file that states only how often attention comes."""
    interval = fields.count("full_attention_interval", ATTENTION_INTERVAL, least=2, most=depth)
    return [(index + 1) % interval != 0 for index in range(depth)]


def _layers(recurrence: list[bool], heads: int, rope: Rope, delta_net: DeltaNetConfig) -> tuple[LayerConfig, ...]:
    attention, recurrent = LayerConfig(heads, None, rope), LayerConfig(0, None, rope, delta_net)
    return tuple(recurrent if is_recurrent else attention for is_recurrent in recurrence)


def _layer_spec(expert_width: int, shared_width: int) -> LayerSpec:
    return LayerSpec(
        expert_width=expert_width,
        ffn_width=shared_width,
        has_qk_norm=True,
        has_attention_gate=True,
        has_shared_expert_gate=True,
    )


def _split_steps() -> list[pre_tokenizers.PreTokenizer]:
    return [
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]


FAMILY = Family(
    transformers_classes={
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    },
    read_json=_read_json,
    safetensors_names=SAFETENSORS_NAMES,
    gguf_architecture="qwen35moe",
    read_gguf=_read_gguf,
    gguf_names=GGUF_NAMES,
    pre_tokenizer=PreTokenizer("qwen35", _split_steps, normalizes_to_nfc=True),
    chat_formats=("qwen3_5",),
    stop_tokens=("<|im_end|>", "<|endoftext|>"),  # A GGUF file lists only the first, and config.json only the second.
    sampling={"temperature": 1.0, "top_k": 20, "top_p": 0.95},  # Qwen's published defaults
)
