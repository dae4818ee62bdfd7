"""Poolside's Laguna: S 2.1, XS 2.1, XS.2 and M.1.

Its attention is gated and has QK norm, and global layers alternate with sliding-window layers that have their own head
count and RoPE. The first layers are dense. The rest have a shared expert, and a sigmoid router with a selection bias.
"""

from collections.abc import Collection
from dataclasses import replace

from tokenizers import Regex, pre_tokenizers

from tidegate.checkpoint.config import LayerConfig, ModelConfig, Rope, Scoring
from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats import gguf_config, json_config
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.gguf_tokenizer import PreTokenizer
from tidegate.checkpoint.formats.json_config import FULL_ATTENTION, SLIDING_ATTENTION
from tidegate.checkpoint.names import TRANSFORMERS
from tidegate.checkpoint.spec import MAX_LAYERS, LayerSpec, ModelSpec

GLOBAL_LAYER_PERIOD = 4  # No GGUF key lists the kinds of layer. llama.cpp makes every fourth one global.
SIGMOID_GATING = 2  # llama.cpp's value of `expert_gating_func`
NEWLINES = r"(?:\r?\n)+(?!\r?\n)"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAFETENSORS_NAMES = replace(
    TRANSFORMERS, attention_gate="self_attn.g_proj", router_bias="mlp.experts.e_score_correction_bias"
)


def dense_layer(width: int) -> LayerSpec:
    return LayerSpec(ffn_width=width, has_qk_norm=True, has_attention_gate=True)


def _layer_specs(
    depth: int, dense_layers: Collection[int], *, dense_width: int, shared_width: int, expert_width: int
) -> tuple[LayerSpec, ...]:
    dense = dense_layer(dense_width)
    sparse = replace(dense, ffn_width=shared_width, expert_width=expert_width, has_router_bias=True)
    return tuple(dense if index in dense_layers else sparse for index in range(depth))


def _read_json(fields: Fields) -> ModelSpec:
    fields.only("gating", True, "per-head", "per-element")
    fields.only("norm_topk_prob", True)
    fields.only("decoder_sparse_step", 1)
    fields.only("moe_apply_router_weight_on_input", False)
    fields.only("swa_attention_sink_enabled", False)
    depth, head_dim = fields.count("num_hidden_layers", most=MAX_LAYERS), fields.count("head_dim")
    config = ModelConfig(
        layers=_json_attention(fields, depth, head_dim),
        vocab=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        kv_heads=fields.count("num_key_value_heads"),
        head_dim=head_dim,
        experts=fields.count("num_experts"),
        top_k=fields.count("num_experts_per_tok"),
        max_context=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SIGMOID,
        routed_scale=fields.number("moe_routed_scaling_factor", 1.0),
        router_softcap=fields.number("moe_router_logit_softcapping", 0.0, may_be_zero=True) or None,
    )
    layers = _layer_specs(
        depth,
        _json_dense_layers(fields, depth),
        dense_width=fields.count("intermediate_size"),
        shared_width=fields.count("shared_expert_intermediate_size"),
        expert_width=fields.count("moe_intermediate_size"),
    )
    return ModelSpec(config, layers, is_tied=fields.get("tie_word_embeddings", bool, False))


def _json_attention(fields: Fields, depth: int, head_dim: int) -> tuple[LayerConfig, ...]:
    kinds = fields.items("layer_types", str, [FULL_ATTENTION] * depth, length=depth)
    if not set(kinds) <= {FULL_ATTENTION, SLIDING_ATTENTION}:
        raise fields.unsupported("layer_types", f"made of {FULL_ATTENTION} and {SLIDING_ATTENTION}")
    heads_key = "num_attention_heads_per_layer" if "num_attention_heads_per_layer" in fields else "num_attention_heads"
    ropes = fields.section("rope_parameters")
    return tuple(
        LayerConfig(
            heads=heads,
            window=fields.count("sliding_window") if kind == SLIDING_ATTENTION else None,
            # The settings for a kind of layer win over those at the top level.
            rope=json_config.read_rope(ropes.section(kind), head_dim, fields.number("partial_rotary_factor", 1.0)),
        )
        for kind, heads in zip(kinds, fields.items(heads_key, int, length=depth), strict=True)
    )


def _json_dense_layers(fields: Fields, depth: int) -> list[int]:
    if "mlp_layer_types" not in fields:
        return fields.items("mlp_only_layers", int, [0])
    kinds = fields.items("mlp_layer_types", str, length=depth)
    return [index for index, kind in enumerate(kinds) if kind == "dense"]


def _read_gguf(fields: Fields, vocab: int, has_head: bool) -> ModelSpec:
    head_dim = fields.count("attention.key_length")
    fields.only("attention.value_length", head_dim)
    fields.only("expert_gating_func", SIGMOID_GATING)
    fields.only("expert_weights_norm", True)
    config = ModelConfig(
        layers=_gguf_attention(fields, head_dim),
        vocab=vocab,
        hidden=fields.count("embedding_length"),
        kv_heads=fields.count("attention.head_count_kv"),
        head_dim=head_dim,
        experts=fields.count("expert_count"),
        top_k=fields.count("expert_used_count"),
        max_context=fields.count("context_length"),
        norm_eps=fields.number("attention.layer_norm_rms_epsilon"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SIGMOID,
        routed_scale=fields.number("expert_weights_scale", 1.0),
        router_softcap=fields.number("router_logit_softcapping", 0.0, may_be_zero=True) or None,
    )
    layers = _layer_specs(
        len(config.layers),
        range(fields.count("leading_dense_block_count", least=0)),
        dense_width=fields.count("feed_forward_length"),
        shared_width=fields.count("expert_shared_feed_forward_length"),
        expert_width=fields.count("expert_feed_forward_length"),
    )
    # No release ties its embeddings, so a file without a head is damaged.
    return ModelSpec(config, layers, is_tied=False)


def _gguf_attention(fields: Fields, head_dim: int) -> tuple[LayerConfig, ...]:
    window = fields.count("attention.sliding_window", 0, least=0)

    def layer(index: int, heads: int) -> LayerConfig:
        if not window or index % GLOBAL_LAYER_PERIOD == 0:
            return LayerConfig(heads, None, gguf_config.read_rope(fields, head_dim))
        rope = Rope(fields.count("rope.dimension_count_swa", head_dim), fields.number("rope.freq_base_swa"))
        return LayerConfig(heads, window, rope)

    head_counts = fields.items("attention.head_count", int, length=fields.count("block_count", most=MAX_LAYERS))
    return tuple(layer(index, heads) for index, heads in enumerate(head_counts))


def _split_steps() -> list[pre_tokenizers.PreTokenizer]:
    return [
        pre_tokenizers.Split(Regex(NEWLINES), "merged_with_next"),
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]


FAMILY = Family(
    transformers_classes={"laguna": "LagunaForCausalLM"},
    read_json=_read_json,
    safetensors_names=SAFETENSORS_NAMES,
    gguf_architecture="laguna",
    read_gguf=_read_gguf,
    pre_tokenizer=PreTokenizer("laguna", _split_steps),
    chat_formats=("laguna",),
    stop_tokens=("</assistant>",),
    sampling={"temperature": 1.0, "top_k": 20, "top_p": 1.0, "min_p": 0.0},  # Poolside's published defaults
)
