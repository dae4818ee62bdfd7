"""A small random Qwen3.5 MoE, built like the models of `tiny`, in each layout that its checkpoints have."""

import math
import re

import torch
import torch.nn.functional as F

from tests.support.tiny import Draws, write_folder
from tests.support.tiny_gguf import gguf_tensors, gguf_type, tokenizer_metadata, write_gguf
from tests.support.tiny_tokenizer import EOS_ID

# About how much of its state each value head loses at a token. Some remember a whole test, and one forgets at once.
DECAYS = (0.0005, 0.002, 0.01, 0.05, 0.3, 2.0)
DELTA_NET_GGUF_NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "ffn_norm": "post_attention_norm",
}


def write_qwen35(folder, *, seed=0, **config_overrides):
    """Writes the text model alone, which `tiny.reference_logits` can load."""
    config = qwen35_config(**config_overrides)
    return write_folder(folder, config, qwen35_weights(config, seed))


def write_qwen35_gguf(path, *, seed=0, **config_overrides):
    """Writes the model of `write_qwen35`, up to Q8_0's rounding."""
    config = qwen35_config(**config_overrides)
    tensors = qwen35_gguf_tensors(config, qwen35_weights(config, seed))
    return write_gguf(path, qwen35_metadata(config), tensors, type_of=qwen35_gguf_type)


def qwen35_config(**overrides):
    """The heads have their real sizes. Three value heads share each key head, so the two orders of heads differ."""
    config = {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 512,
        "hidden_size": 256,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 4096,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
    } | overrides
    layers, interval = range(config["num_hidden_layers"]), config["full_attention_interval"]
    return {"layer_types": ["linear_attention" if (i + 1) % interval else "full_attention" for i in layers]} | config


def qwen35_weights(config, seed=0):
    vocab, hidden, head_dim = config["vocab_size"], config["hidden_size"], config["head_dim"]
    top_k, draw = config["num_experts_per_tok"], Draws(seed, hidden, config["num_experts"])
    gain = 1.5 / math.sqrt(config["num_hidden_layers"])

    def ffn(stem, width, gain):
        return {
            f"{stem}.gate_proj.weight": draw.matrix(width, hidden),
            f"{stem}.up_proj.weight": draw.matrix(width, hidden),
            f"{stem}.down_proj.weight": draw.into_residual(hidden, width, gain=gain),
        }

    def attention():
        q_width, kv_width = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
        return {
            "self_attn.q_proj.weight": draw.matrix(2 * q_width, hidden, gain=1.5),
            "self_attn.k_proj.weight": draw.matrix(kv_width, hidden, gain=0.5),
            "self_attn.v_proj.weight": draw.matrix(kv_width, hidden),
            "self_attn.q_norm.weight": 1.5 * draw.norm(head_dim) - 1,
            "self_attn.k_norm.weight": draw.norm(head_dim) - 1,
            "self_attn.o_proj.weight": draw.into_residual(hidden, q_width, gain=2 * gain),
        }

    def delta_net():
        heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * value_dim
        dt_bias, decays = draw.matrix(heads, gain=math.sqrt(heads)), torch.tensor((DECAYS * heads)[:heads])
        return {
            "linear_attn.in_proj_qkv.weight": draw.matrix(channels, hidden),
            "linear_attn.in_proj_z.weight": draw.matrix(heads * value_dim, hidden),
            "linear_attn.in_proj_b.weight": draw.matrix(heads, hidden),
            "linear_attn.in_proj_a.weight": draw.matrix(heads, hidden),
            "linear_attn.conv1d.weight": draw.matrix(channels, 1, config["linear_conv_kernel_dim"]),
            "linear_attn.dt_bias": dt_bias,
            "linear_attn.A_log": (decays / F.softplus(dt_bias.float())).log(),
            "linear_attn.norm.weight": draw.norm(value_dim),
            "linear_attn.out_proj.weight": draw.into_residual(hidden, heads * value_dim, gain=gain),
        }

    weights = {"model.embed_tokens.weight": draw.embedding(vocab, favoured=top_k, undecided=0).bfloat16()}
    for index, kind in enumerate(config["layer_types"]):
        layer = (delta_net() if kind == "linear_attention" else attention()) | {
            "input_layernorm.weight": draw.norm(hidden) - 1,
            "post_attention_layernorm.weight": draw.norm(hidden) - 1,
            "mlp.gate.weight": draw.router(),
            "mlp.shared_expert_gate.weight": draw.matrix(1, hidden),
        }
        layer |= ffn("mlp.shared_expert", config["shared_expert_intermediate_size"], gain)
        for expert in range(config["num_experts"]):
            layer |= ffn(f"mlp.experts.{expert}", config["moe_intermediate_size"], gain * math.sqrt(top_k))
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return weights | {
        "model.norm.weight": draw.norm(hidden) - 1,
        "lm_head.weight": draw.matrix(vocab, hidden, gain=2.0),
    }


def as_released(config, weights):
    """Wraps the text model as the releases do, beside a vision tower and an MTP layer."""
    wrapper = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    text = {key: value for key, value in config.items() if key not in ("architectures", "quantization_config")}
    wrapper |= {"text_config": text, "quantization_config": config.get("quantization_config")}
    tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in weights.items()}
    unused = {name: torch.zeros(4, 4) for name in ("model.visual.blocks.0.attn.proj.weight", "mtp.fc.weight")}
    return wrapper, tensors | unused


def in_nvfp4(weights):
    """Packs the projections outside the delta nets, as llm-compressor does. Also returns their exact values."""
    packed, exact = dict(weights), dict(weights)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith("_proj.weight") and "linear_attn" not in name]:
        groups = packed.pop(name).float().unflatten(1, (-1, 16))
        divisor = 6 * 400 / groups.abs().max()
        scales = (groups.abs().amax(2, keepdim=True) / 6 * divisor).clamp(min=1).to(torch.float8_e4m3fn)
        steps = scales.float() / divisor
        levels = torch.bucketize(groups.abs() / steps, (magnitudes[1:] + magnitudes[:-1]) / 2)
        codes = (levels + 8 * (groups < 0)).flatten(1).to(torch.uint8)
        packed[f"{name}_packed"] = codes[:, 0::2] | codes[:, 1::2] << 4
        packed |= {f"{name}_scale": scales.flatten(1), f"{name}_global_scale": divisor[None]}
        exact[name] = (groups.sign() * magnitudes[levels] * steps).flatten(1)
    return packed, exact


def qwen35_metadata(config):
    architecture = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "full_attention_interval": config["full_attention_interval"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
    }
    keys = {f"qwen35moe.{key}": value for key, value in architecture.items()}
    return {"general.architecture": "qwen35moe"} | keys | tokenizer_metadata(config["vocab_size"], pre="qwen35")


def qwen35_gguf_tensors(config, weights):
    """As llama.cpp's converter does, this adds 1 to the norms, exponentiates A_log and tiles the value heads."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    tensors, qk_rows = {}, 2 * key_heads * config["linear_key_head_dim"]
    for name, tensor in gguf_tensors(config, weights).items():
        tensor = tensor.float()
        for old, new in DELTA_NET_GGUF_NAMES.items():
            name = name.replace(old, new)
        if re.search("attn_qkv|ssm_conv1d", name):
            tensor = torch.cat([tensor[:qk_rows], tiled(tensor[qk_rows:])]).flatten(1)
        elif re.search("attn_gate|ssm_(a|beta|dt)", name):
            tensor = tiled(-tensor.exp() if name.endswith("ssm_a") else tensor)
        elif "ssm_out" in name:
            tensor = tiled(tensor.T).T.contiguous()
        elif "norm" in name and "ssm_norm" not in name:
            tensor = tensor + 1
        tensors[name] = tensor.squeeze(0)
    return tensors


def qwen35_gguf_type(name, tensor):
    return gguf_type(name, tensor.flatten() if "ssm_conv1d" in name else tensor)
