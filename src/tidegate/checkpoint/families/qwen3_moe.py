"""Qwen3's mixture-of-experts models, such as Qwen3-30B-A3B and Qwen3-Coder.

Every layer has global attention with QK norm. The experts are behind a softmax router, and none is shared.
"""

from tokenizers import Regex, pre_tokenizers

from tidegate.checkpoint.config import LayerConfig, ModelConfig, Scoring
from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats import gguf_config, json_config
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.gguf_tokenizer import PreTokenizer
from tidegate.checkpoint.names import TRANSFORMERS
from tidegate.checkpoint.spec import MAX_LAYERS, LayerSpec, ModelSpec

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _read_json(fields: Fields) -> ModelSpec:
    fields.choice("norm_topk_prob", True)  # It must be present, since transformers takes its absence for false.
    fields.only("use_sliding_window", False)
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", hidden // heads)
    depth = fields.count("num_hidden_layers", most=MAX_LAYERS)
    rope = json_config.read_model_rope(fields, head_dim)
    config = ModelConfig(
        layers=(LayerConfig(heads, None, rope),) * depth,
        vocab=fields.count("vocab_size"),
        hidden=hidden,
        kv_heads=fields.count("num_key_value_heads"),
        head_dim=head_dim,
        # transformers 5 saves the count under the first of these names.
        experts=fields.count("num_local_experts" if "num_local_experts" in fields else "num_experts"),
        top_k=fields.count("num_experts_per_tok"),
        max_context=json_config.context_length(fields, rope),
        norm_eps=fields.number("rms_norm_eps"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SOFTMAX,
    )
    layers = tuple(_json_layer(fields, index) for index in range(depth))
    return ModelSpec(config, layers, is_tied=fields.get("tie_word_embeddings", bool, False))


def _json_layer(fields: Fields, index: int) -> LayerSpec:
    is_listed_as_dense = index in fields.items("mlp_only_layers", int, [])
    if is_listed_as_dense or (index + 1) % fields.count("decoder_sparse_step", 1):
        return LayerSpec(ffn_width=fields.count("intermediate_size"), has_qk_norm=True)
    return LayerSpec(expert_width=fields.count("moe_intermediate_size"), has_qk_norm=True)


def _read_gguf(fields: Fields, vocab: int, has_head: bool) -> ModelSpec:
    hidden, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_dim = fields.count("attention.key_length", hidden // heads)
    depth = fields.count("block_count", most=MAX_LAYERS)
    fields.only("attention.value_length", head_dim)
    config = ModelConfig(
        layers=(LayerConfig(heads, None, gguf_config.read_rope(fields, head_dim)),) * depth,
        vocab=vocab,
        hidden=hidden,
        kv_heads=fields.count("attention.head_count_kv"),
        head_dim=head_dim,
        experts=fields.count("expert_count"),
        top_k=fields.count("expert_used_count"),
        max_context=fields.count("context_length"),
        norm_eps=fields.number("attention.layer_norm_rms_epsilon"),
        attention_scale=head_dim**-0.5,
        scoring=Scoring.SOFTMAX,
    )
    layer = LayerSpec(expert_width=fields.count("expert_feed_forward_length"), has_qk_norm=True)
    return ModelSpec(config, (layer,) * depth, is_tied=not has_head)


def _split_steps() -> list[pre_tokenizers.PreTokenizer]:
    return [
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]


FAMILY = Family(
    transformers_classes={"qwen3_moe": "Qwen3MoeForCausalLM"},
    read_json=_read_json,
    safetensors_names=TRANSFORMERS,
    gguf_architecture="qwen3moe",
    read_gguf=_read_gguf,
    pre_tokenizer=PreTokenizer("qwen2", _split_steps, normalizes_to_nfc=True),
    chat_formats=("qwen3_coder", "qwen3"),
    stop_tokens=("<|im_end|>", "<|endoftext|>"),  # A GGUF file lists only the first.
    sampling={"temperature": 0.6, "top_k": 20, "top_p": 0.95},  # Qwen3-30B-A3B's published defaults
)
