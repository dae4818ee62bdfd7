"""A small random Qwen3 MoE, built like the models of `tiny`, in each layout that its checkpoints have."""

import math

import torch

from tests.support.tiny import Draws, write_folder
from tests.support.tiny_gguf import gguf_tensors, tokenizer_metadata, write_gguf
from tests.support.tiny_tokenizer import EOS_ID

FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_qwen3(folder, **config_overrides):
    config = qwen3_config(**config_overrides)
    return write_folder(folder, config, qwen3_weights(config))


def write_qwen3_gguf(path, **metadata_overrides):
    """Writes the model of `write_qwen3`, up to Q8_0's rounding."""
    config = qwen3_config()
    return write_gguf(path, qwen3_metadata(config) | metadata_overrides, gguf_tensors(config, qwen3_weights(config)))


def qwen3_config(**overrides):
    """As in the releases, the heads together are wider than the hidden state."""
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 384,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "max_position_embeddings": 1024,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "use_sliding_window": False,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
    } | overrides


def qwen3_metadata(config):
    architecture = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config["rope_theta"],
    }
    keys = {f"qwen3moe.{key}": value for key, value in architecture.items()}
    return {"general.architecture": "qwen3moe"} | keys | tokenizer_metadata(config["vocab_size"], pre="qwen2")


def qwen3_weights(config, seed=0):
    vocab, hidden, head_dim = config["vocab_size"], config["hidden_size"], config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    top_k, draw = config["num_experts_per_tok"], Draws(seed, hidden, config["num_experts"])
    gain = 1.5 / math.sqrt(config["num_hidden_layers"])

    def ffn(stem, width, gain):
        return {
            f"{stem}.gate_proj": draw.matrix(width, hidden),
            f"{stem}.up_proj": draw.matrix(width, hidden),
            f"{stem}.down_proj": draw.into_residual(hidden, width, gain=gain),
        }

    weights = {"model.embed_tokens": draw.embedding(vocab, favoured=top_k, undecided=0).bfloat16()}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": draw.norm(hidden),
            "self_attn.q_proj": draw.matrix(q_width, hidden, gain=2.0),  # The QK norms undo these two gains.
            "self_attn.k_proj": draw.matrix(kv_width, hidden, gain=0.5),
            "self_attn.v_proj": draw.matrix(kv_width, hidden),
            "self_attn.q_norm": 1.5 * draw.norm(head_dim),
            "self_attn.k_norm": draw.norm(head_dim),
            "self_attn.o_proj": draw.into_residual(hidden, q_width, gain=gain),
            "post_attention_layernorm": draw.norm(hidden),
        }
        if index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]:
            layer |= ffn("mlp", config["intermediate_size"], gain)
        else:
            layer["mlp.gate"] = draw.router()
            for expert in range(config["num_experts"]):
                layer |= ffn(f"mlp.experts.{expert}", config["moe_intermediate_size"], gain * math.sqrt(top_k))
        weights |= {f"model.layers.{index}.{stem}": tensor for stem, tensor in layer.items()}
    weights |= {"model.norm": draw.norm(hidden), "lm_head": draw.matrix(vocab, hidden, gain=2.0)}
    return {f"{stem}.weight": tensor for stem, tensor in weights.items()}


def in_fp8(weights):
    """Quantises the projections as Qwen's FP8 releases do. Also returns the exact values that the result stands for."""
    packed, exact = dict(weights), dict(weights)
    for name in [name for name in weights if name.endswith(("_proj.weight", "qkv.weight", "_z.weight"))]:
        blocks = weights[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / 440).bfloat16()
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed |= {name: codes.reshape(weights[name].shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
        exact[name] = (codes.float() * scales).reshape(weights[name].shape)
    return packed, exact


def with_fused_experts(config, weights):
    """Stacks each layer's experts, and any FP8 scales, into `gate_up_proj` and `down_proj`."""
    fused = dict(weights)
    for index in range(config["num_hidden_layers"]):
        stem = f"model.layers.{index}.mlp.experts"
        for suffix in ("", "_scale_inv"):
            if f"{stem}.0.up_proj.weight{suffix}" not in fused:
                continue
            gate, up, down = (
                torch.stack([fused.pop(f"{stem}.{e}.{part}_proj.weight{suffix}") for e in range(config["num_experts"])])
                for part in ("gate", "up", "down")
            )
            fused |= {f"{stem}.gate_up_proj{suffix}": torch.cat([gate, up], dim=1), f"{stem}.down_proj{suffix}": down}
    return fused
