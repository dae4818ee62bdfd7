"""IBM's GraniteMoE, such as granite-3.1-1b-a400m-instruct.

Every layer has plain global attention and routed experts behind a softmax router. The config gives constant multipliers
for the embedding, the attention scores, each block's output and the logits.
"""

from dataclasses import replace

from tokenizers import pre_tokenizers

from tidegate.checkpoint.config import LayerConfig, ModelConfig, Scoring
from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats import gguf_config, json_config
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.gguf_tokenizer import PreTokenizer
from tidegate.checkpoint.names import TRANSFORMERS, FusedExperts
from tidegate.checkpoint.spec import MAX_LAYERS, LayerSpec, ModelSpec


def _read_json(fields: Fields) -> ModelSpec:
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", hidden // heads)
    depth = fields.count("num_hidden_layers", most=MAX_LAYERS)
    config = ModelConfig(
        layers=(LayerConfig(heads, None, json_config.read_model_rope(fields, head_dim)),) * depth,
        vocab=fields.count("vocab_size"),
        hidden=hidden,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=head_dim,
        experts=fields.count("num_local_experts"),
        top_k=fields.count("num_experts_per_tok"),
        max_context=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps"),
        attention_scale=fields.number("attention_multiplier"),
        scoring=Scoring.SOFTMAX,
        embedding_scale=fields.number("embedding_multiplier"),
        residual_scale=fields.number("residual_multiplier"),
        logit_scale=1 / fields.number("logits_scaling"),
    )
    layer = LayerSpec(expert_width=fields.count("intermediate_size"))
    return ModelSpec(config, (layer,) * depth, is_tied=fields.get("tie_word_embeddings", bool, False))


def _read_gguf(fields: Fields, vocab: int, has_head: bool) -> ModelSpec:
    hidden, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_dim = fields.count("attention.key_length", hidden // heads)
    depth = fields.count("block_count", most=MAX_LAYERS)
    fields.only("rope.scaling.type", "none")
    # llama.cpp's converter reorders the rows of q and k so that the dimensions that rotate together are neighbours.
    rope = replace(gguf_config.read_rope(fields, head_dim), interleaved=True)
    config = ModelConfig(
        layers=(LayerConfig(heads, None, rope),) * depth,
        vocab=vocab,
        hidden=hidden,
        kv_heads=fields.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        experts=fields.count("expert_count"),
        top_k=fields.count("expert_used_count"),
        max_context=fields.count("context_length"),
        norm_eps=fields.number("attention.layer_norm_rms_epsilon"),
        attention_scale=fields.number("attention.scale"),
        scoring=Scoring.SOFTMAX,
        embedding_scale=fields.number("embedding_scale"),
        residual_scale=fields.number("residual_scale"),
        logit_scale=1 / fields.number("logit_scale"),
    )
    layer = LayerSpec(expert_width=fields.count("feed_forward_length"))
    return ModelSpec(config, (layer,) * depth, is_tied=not has_head)


def _split_steps() -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]


FAMILY = Family(
    transformers_classes={"granitemoe": "GraniteMoeForCausalLM"},
    read_json=_read_json,
    safetensors_names=replace(
        TRANSFORMERS,
        router="block_sparse_moe.router.layer",
        experts=(FusedExperts("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),),
    ),
    gguf_architecture="granitemoe",
    read_gguf=_read_gguf,
    pre_tokenizer=PreTokenizer("refact", _split_steps),  # llama.cpp names it after the first model that used it.
    chat_formats=("granite",),
)
