"""The text that stands for a config in `StoredModel.fingerprint`.

The disk KV cache finds its pages by that fingerprint, so this text is a stored format: format 1 of `--cache-dir`. If it
changed for a model, that model's stored conversations would silently stop being found. It looks like Python's `repr`,
but it is spelt out here so that classes and fields can be renamed, reordered and added.

To rename a field, change the attribute in `_LABELS` and keep its label. To add a field, give it a default that means
what models did before. It is then written, under its own name, only for the models that have another value.
"""

from dataclasses import fields
from typing import Any

from tidegate.checkpoint.config import DeltaNetConfig, LayerConfig, ModelConfig, Rope, Scoring, Yarn

# For each class: its label, and the attribute that is written under each field's label, in the order of writing.
_LABELS: dict[type, tuple[str, dict[str, str]]] = {
    ModelConfig: (
        "ModelConfig",
        {
            "layers": "layers",
            "vocab": "vocab",
            "hidden": "hidden",
            "kv_heads": "kv_heads",
            "head_dim": "head_dim",
            "experts": "experts",
            "top_k": "top_k",
            "max_context": "max_context",
            "norm_eps": "norm_eps",
            "attention_scale": "attention_scale",
            "scoring": "scoring",
            "routed_scale": "routed_scale",
            "router_softcap": "router_softcap",
            "embedding_scale": "embedding_scale",
            "residual_scale": "residual_scale",
            "logit_scale": "logit_scale",
        },
    ),
    LayerConfig: ("LayerConfig", {"heads": "heads", "window": "window", "rope": "rope"}),
    DeltaNetConfig: (
        "DeltaNetConfig",
        {
            "key_heads": "key_heads",
            "value_heads": "value_heads",
            "key_dim": "key_dim",
            "value_dim": "value_dim",
            "conv_width": "conv_width",
            "is_tiled": "is_tiled",
        },
    ),
    Rope: ("Rope", {"dims": "dims", "theta": "theta", "yarn": "yarn", "interleaved": "interleaved"}),
    Yarn: (
        "Yarn",
        {
            "factor": "factor",
            "original_length": "original_length",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "attention_factor": "attention_factor",
        },
    ),
}
_SCORINGS = {Scoring.SIGMOID: "<Scoring.SIGMOID: 'sigmoid'>", Scoring.SOFTMAX: "<Scoring.SOFTMAX: 'softmax'>"}


def encode(value: object) -> str:
    """Returns the text for a config or a part of one. A type that has no encoding here raises TypeError."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, Scoring):
        return _SCORINGS[value]
    if isinstance(value, tuple):
        items = ", ".join(map(encode, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    for kind, (label, attributes) in _LABELS.items():
        if isinstance(value, kind):
            return f"{label}({_encode_fields(value, attributes)})"
    raise TypeError(f"{type(value).__name__} has no encoding for the fingerprint; add one to {__name__}")


def _encode_fields(config: Any, attributes: dict[str, str]) -> str:
    values = [(label, getattr(config, attribute)) for label, attribute in attributes.items()]
    added_fields = {field.name: field.default for field in fields(config) if field.name not in attributes.values()}
    for name, default in sorted(added_fields.items()):
        if getattr(config, name) != default:
            values.append((name, getattr(config, name)))
    return ", ".join(f"{label}={encode(value)}" for label, value in values)
