"""Small random models in the layouts of the real releases, and transformers' logits for them.

The weights are scaled so that the residual stream stays near unit size while every block adds a good share to it, so a
mistake in any one block moves the logits. The first channels of each embedding are routing channels, one for each
expert, which routers read and no layer writes to. They separate the experts' scores by wide margins, so rounding almost
never changes which experts are chosen.
"""

import itertools
import json
import math
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.tiny_gguf import gguf_metadata, gguf_tensors, write_gguf
from tests.support.tiny_tokenizer import END_OF_TURN_ID, EOS, EOS_ID, TEMPLATE, make_tokenizer

# Overrides for `write_granite` that give the shapes of granite-3.1-1b-a400m.
GRANITE_1B = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
}


def write_laguna(folder, *, seed=0, **config_overrides):
    config = laguna_config(**config_overrides)
    return write_folder(folder, config, laguna_weights(config, seed))


def write_granite(folder, *, seed=0, **config_overrides):
    config = granite_config(**config_overrides)
    return write_folder(folder, config, granite_weights(config, seed))


def write_laguna_gguf(path, *, seed=0, split=False, **config_overrides):
    """Writes the model of `write_laguna`, up to Q8_0's rounding. Returns the path of the first part."""
    config = laguna_config(**config_overrides)
    return write_gguf(path, gguf_metadata(config), gguf_tensors(config, laguna_weights(config, seed)), split=split)


def write_granite_gguf(path, *, seed=0, split=False, **config_overrides):
    """Writes the model of `write_granite`, up to Q8_0's rounding."""
    config = granite_config(**config_overrides)
    return write_gguf(path, gguf_metadata(config), gguf_tensors(config, granite_weights(config, seed)), split=split)


@cache
def reference_model(folder):
    from transformers import AutoModelForCausalLM  # takes seconds, and many tests never need it

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def reference_logits(folder, tokens):
    """Returns transformers' logits, [tokens, vocabulary], in fp32."""
    return reference_model(folder)(torch.as_tensor(tokens)[None], use_cache=False).logits[0]


# Configurations


def laguna_config(**overrides):
    """The lists with an entry for each layer follow the other settings, unless they are given too."""
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256, "beta_fast": 32.0}
    config = {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "gating": "per-head",
        "sliding_window": 12,
        "max_position_embeddings": 4096,
        "rope_parameters": {
            "full_attention": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5, "beta_slow": 1.0, **yarn},
            "sliding_attention": {"rope_theta": 10000.0, "partial_rotary_factor": 1.0, "rope_type": "default"},
        },
        "mlp_only_layers": [0],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "moe_routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": EOS_ID,
        "eos_token_id": [EOS_ID, END_OF_TURN_ID],
    } | overrides
    layers, heads = range(config["num_hidden_layers"]), config["num_attention_heads"]
    kinds = ["sliding_attention" if config["sliding_window"] and index % 4 else "full_attention" for index in layers]
    kinds = config.setdefault("layer_types", kinds)
    head_counts = {"full_attention": heads, "sliding_attention": heads + config["num_key_value_heads"]}
    return {
        "num_attention_heads_per_layer": [head_counts[kind] for kind in kinds],
        "mlp_layer_types": ["dense" if index in config["mlp_only_layers"] else "sparse" for index in layers],
    } | config


def granite_config(**overrides):
    return {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "vocab_size": 515,  # odd, like the real one
        "hidden_size": 256,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 4096,
        "rope_theta": 1500000.0,
        "rms_norm_eps": 1e-6,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
    } | overrides


# Weights


class Draws:
    """Draws a model's random weights from one seeded generator."""

    def __init__(self, seed, hidden, experts):
        assert 2 * experts <= hidden, "each expert needs a routing channel: raise hidden_size"
        self.generator = torch.Generator().manual_seed(seed)
        self.hidden, self.experts = hidden, experts

    def matrix(self, *shape, gain=1.0):
        """Returns a matrix that maps inputs of unit size to outputs of size `gain`."""
        return (torch.randn(shape, generator=self.generator) * (gain / math.sqrt(shape[-1]))).bfloat16()

    def into_residual(self, *shape, gain):
        weight = self.matrix(*shape, gain=gain)
        weight[..., : self.experts, :] = 0
        return weight

    def norm(self, length):
        return (0.6 + 0.8 * torch.rand(length, generator=self.generator)).bfloat16()

    def embedding(self, vocab, *, favoured, undecided):
        """Each token favours some experts, leaves some for the router's bias to decide, and rejects the rest."""
        ranks = torch.rand(vocab, self.experts, generator=self.generator).argsort(dim=1)
        rows = torch.randn(vocab, self.hidden, generator=self.generator)
        rows[:, : self.experts] = (ranks < favoured).float() - (ranks >= favoured + undecided).float()
        return rows

    def router(self):
        """Each layer reads the routing channels in its own order."""
        weight = self.matrix(self.experts, self.hidden, gain=0.02)
        weight[torch.arange(self.experts), self.shuffled()] = 3.0
        return weight

    def router_bias(self):
        """The bias is far from zero, so that adding it to the top-k weights by mistake would move the logits."""
        return torch.linspace(-0.45, -0.25, self.experts)[self.shuffled()]

    def shuffled(self):
        return torch.randperm(self.experts, generator=self.generator)


def laguna_weights(config, seed=0):
    vocab, hidden, head_dim = config["vocab_size"], config["hidden_size"], config["head_dim"]
    top_k, kv_width = config["num_experts_per_tok"], config["num_key_value_heads"] * head_dim
    draw = Draws(seed, hidden, config["num_experts"])
    gain = 1.5 / math.sqrt(config["num_hidden_layers"])
    expert_gain = gain * math.sqrt(top_k) / config["moe_routed_scaling_factor"]

    def ffn(stem, width, gain):
        return {
            f"{stem}.gate_proj.weight": draw.matrix(width, hidden),
            f"{stem}.up_proj.weight": draw.matrix(width, hidden),
            f"{stem}.down_proj.weight": draw.into_residual(hidden, width, gain=gain),
        }

    weights = {"model.embed_tokens.weight": draw.embedding(vocab, favoured=top_k - 1, undecided=2).bfloat16()}
    for index, heads in enumerate(config["num_attention_heads_per_layer"]):
        gate_rows = heads * head_dim if config["gating"] == "per-element" else heads
        layer = {
            "input_layernorm.weight": draw.norm(hidden),
            "self_attn.q_proj.weight": draw.matrix(heads * head_dim, hidden, gain=2.0),  # The QK norms undo both gains.
            "self_attn.k_proj.weight": draw.matrix(kv_width, hidden, gain=0.5),
            "self_attn.v_proj.weight": draw.matrix(kv_width, hidden),
            "self_attn.g_proj.weight": draw.matrix(gate_rows, hidden),
            "self_attn.q_norm.weight": 1.5 * draw.norm(head_dim),
            "self_attn.k_norm.weight": draw.norm(head_dim),
            "self_attn.o_proj.weight": draw.into_residual(hidden, heads * head_dim, gain=gain),
            "post_attention_layernorm.weight": draw.norm(hidden),
        }
        if config["mlp_layer_types"][index] == "dense":
            layer |= ffn("mlp", config["intermediate_size"], gain)
        else:
            layer |= {"mlp.gate.weight": draw.router(), "mlp.experts.e_score_correction_bias": draw.router_bias()}
            layer |= ffn("mlp.shared_expert", config["shared_expert_intermediate_size"], gain / 2)
            for expert in range(config["num_experts"]):
                layer |= ffn(f"mlp.experts.{expert}", config["moe_intermediate_size"], expert_gain)
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return weights | {"model.norm.weight": draw.norm(hidden), "lm_head.weight": draw.matrix(vocab, hidden, gain=2.0)}


def granite_weights(config, seed=0):
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    top_k, head_dim = config["num_experts_per_tok"], hidden // config["num_attention_heads"]
    kv_width = config["num_key_value_heads"] * head_dim
    draw = Draws(seed, hidden, experts)
    gain = 1.5 / math.sqrt(config["num_hidden_layers"]) / config["residual_multiplier"]
    query_gain = 2 / (config["attention_multiplier"] * math.sqrt(head_dim))

    embedding = draw.embedding(config["vocab_size"], favoured=top_k, undecided=0) / config["embedding_multiplier"]
    weights = {"model.embed_tokens.weight": embedding.bfloat16()}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm.weight": draw.norm(hidden),
            "self_attn.q_proj.weight": draw.matrix(hidden, hidden, gain=query_gain),
            "self_attn.k_proj.weight": draw.matrix(kv_width, hidden),
            "self_attn.v_proj.weight": draw.matrix(kv_width, hidden),
            "self_attn.o_proj.weight": draw.into_residual(hidden, hidden, gain=gain),
            "post_attention_layernorm.weight": draw.norm(hidden),
            "block_sparse_moe.router.layer.weight": draw.router(),
            "block_sparse_moe.input_linear.weight": draw.matrix(experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": draw.into_residual(experts, hidden, width, gain=gain * top_k**0.5),
        }
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    # With signs in the last norm, the tied head does not simply predict the token that it has just read.
    weights["model.norm.weight"] = draw.matrix(
        hidden, gain=2 * config["embedding_multiplier"] * config["logits_scaling"]
    )
    return weights


# Safetensors


def write_folder(folder, config, weights):
    """Writes the tensors to two shards in turn, so that neighbouring tensors are in different files."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shards = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    weight_map = dict(zip(weights, itertools.cycle(shards)))
    for shard in shards:
        save_file(
            {name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard, {"format": "pt"}
        )
    documents = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": config.get("text_config", config)["eos_token_id"]},
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": EOS, "eos_token": EOS},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    make_tokenizer(config.get("text_config", config)).save(str(folder / "tokenizer.json"))
    return folder
