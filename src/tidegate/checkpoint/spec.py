"""What a family reads from a checkpoint's configuration: the model's config, and which tensors it must have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.formats.fields import Fields
from tidegate.errors import TidegateError

MAX_LAYERS = 1024  # This is far beyond any model, and keeps a damaged count from exhausting memory.


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Which weights a layer has, besides the attention projections and the two norms that every layer has."""

    expert_width: int | None = None  # of each routed expert; None in a dense layer
    ffn_width: int | None = None  # of the dense FFN, or of the shared expert in a layer with routed experts
    has_qk_norm: bool = False
    has_attention_gate: bool = False
    has_router_bias: bool = False
    has_shared_expert_gate: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """A config, and what else is needed to find the tensors. Once they are found, their shapes say the rest."""

    config: ModelConfig
    layers: tuple[LayerSpec, ...]
    is_tied: bool  # whether the embedding is also the output head
    # The parts of a checkpoint that are not loaded: the words for each, by the prefix of its tensors' names.
    skipped: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DrafterSpec:
    body: ModelSpec  # the drafter's own layers
    target_layers: tuple[int, ...]  # the layers of the target model whose outputs it reads
    mask_token: int
    block_size: int  # the tokens in one pass: the last accepted one, and the drafts
    target_depth: int | None  # the number of layers in the model that it was trained for, if the file says


def is_drafter(fields: Fields) -> bool:
    """Tells whether a config.json or GGUF metadata describes a DFlash drafter. Its `model_type` is its target's."""
    architectures = fields.values.get("architectures") or fields.values.get("general.architecture")
    return "dflash_config" in fields or "dflash" in str(architectures).lower()


def yarn_attention_factor(factor: float) -> float:
    """Returns the default attention factor, from the YaRN paper (arXiv 2309.00071)."""
    return 1 + 0.1 * math.log(factor) if factor > 1 else 1.0


def refuse_contradictions(config: ModelConfig, path: Path) -> None:
    """Refuses an impossible config, in the cases that no tensor's shape would reveal."""

    def refuse(cause: str) -> TidegateError:
        return TidegateError(f"{path}: {cause}; correct the file or download it again")

    if config.top_k > config.experts:
        raise refuse(f"a token cannot use {config.top_k} of {config.experts} experts")
    for layer in config.layers:
        if net := layer.delta_net:
            if net.value_heads % net.key_heads:
                raise refuse(f"{net.value_heads} value heads cannot share {net.key_heads} key heads evenly")
            continue
        if layer.heads < 1 or layer.heads % config.kv_heads:
            raise refuse(f"{layer.heads} query heads cannot share {config.kv_heads} key heads evenly")
        if layer.rope.dims % 2 or not 0 < layer.rope.dims <= config.head_dim:
            raise refuse(f"{layer.rope.dims} of a head's {config.head_dim} dimensions cannot rotate in pairs")
