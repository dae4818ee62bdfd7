"""Applies the user's YaRN overrides, which extend a model's context beyond what its checkpoint states."""

from collections.abc import Mapping
from dataclasses import replace

from tidegate.checkpoint.config import ModelConfig, Rope, Yarn
from tidegate.checkpoint.spec import yarn_attention_factor
from tidegate.errors import TidegateError

ORIGINAL_KEY, MAX_CONTEXT_KEY = "original_max_position_embeddings", "max_position_embeddings"
NUMERIC_KEYS = ("factor", ORIGINAL_KEY, MAX_CONTEXT_KEY, "beta_fast", "beta_slow", "attention_factor")
# These keys come along when a whole section of config.json is pasted. They are accepted if they change nothing.
FIXED_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
# These divide the rotation among the axes of an image. Text has the same position on all of them.
IGNORED_KEYS = ("mrope_section", "mrope_interleaved")
MAX_VALUE = 2**31  # Positions are 32 bits wide.


def with_yarn(config: ModelConfig, changes: Mapping[str, object]) -> ModelConfig:
    """`changes` has config.json's keys. Sliding-window layers see only nearby tokens, so they stay as they are."""
    rope = next((layer.rope for layer in config.layers if layer.window is None), None)
    if rope is None:
        raise TidegateError("this model has no global layer for YaRN to stretch; leave the override out")
    numbers = _numbers(changes, rope, config.head_dim)
    if rope.yarn is None and "factor" not in numbers:
        raise TidegateError("this model has no YaRN factor of its own; give one, as in --rope-scale 4")
    old = rope.yarn or Yarn(1.0, config.max_context, beta_fast=32.0, beta_slow=1.0, attention_factor=1.0)
    factor = numbers.get("factor", old.factor)
    attention_factor = old.attention_factor / yarn_attention_factor(old.factor) * yarn_attention_factor(factor)
    yarn = Yarn(
        factor=factor,
        original_length=int(numbers.get(ORIGINAL_KEY, old.original_length)),
        beta_fast=numbers.get("beta_fast", old.beta_fast),
        beta_slow=numbers.get("beta_slow", old.beta_slow),
        attention_factor=numbers.get("attention_factor", attention_factor),
    )
    scaled_length = int(yarn.factor * yarn.original_length)
    if (max_context := int(numbers.get(MAX_CONTEXT_KEY, scaled_length))) > scaled_length:
        raise TidegateError(
            f"a YaRN factor of {factor:g} reaches {scaled_length:,} tokens, not {max_context:,}; "
            f"pass --rope-scale {max_context / yarn.original_length:g}"
        )
    layers = (layer if layer.window else replace(layer, rope=replace(layer.rope, yarn=yarn)) for layer in config.layers)
    return replace(config, layers=tuple(layers), max_context=max_context)


def _numbers(changes: Mapping[str, object], rope: Rope, head_dim: int) -> dict[str, float]:
    fixed = dict(zip(FIXED_KEYS, ("yarn", "yarn", rope.theta, rope.dims / head_dim), strict=True))
    numbers = {}
    for key, value in changes.items():
        if key in IGNORED_KEYS:
            continue
        if key in fixed:
            if value != fixed[key]:
                raise TidegateError(f"{key} cannot be changed to {value}; give {fixed[key]} or leave it out")
            continue
        if key not in NUMERIC_KEYS:
            raise TidegateError(f"{key} is not a setting of YaRN; use {', '.join(NUMERIC_KEYS)}")
        least = 1 if key in ("factor", ORIGINAL_KEY, MAX_CONTEXT_KEY) else 0.001
        if not isinstance(value, int | float) or not least <= value <= MAX_VALUE:
            raise TidegateError(f"YaRN's {key} cannot be {value!r}; give a number from {least} to {MAX_VALUE:,}")
        numbers[key] = float(value)
    return numbers
