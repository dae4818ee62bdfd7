"""The registry of model families. To add one, write a module here that defines `FAMILY`, and list it in `_MODULES`.

No code outside this package asks which family a model is of. It reads the `ModelSpec` and the `Family` instead.
"""

from importlib import import_module

from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.json_config import refuse_unsupported_quantization, text_config
from tidegate.checkpoint.spec import ModelSpec, is_drafter
from tidegate.errors import TidegateError

_MODULES = (
    "granite",
    "laguna",
    "qwen3_moe",
    "qwen3_5_moe",
)

FAMILIES: tuple[Family, ...] = tuple(import_module(f"{__name__}.{module}").FAMILY for module in _MODULES)
# A GGUF file names its pre-tokenizer apart from its architecture, so any family's will do.
PRE_TOKENIZERS = {family.pre_tokenizer.name: family.pre_tokenizer for family in FAMILIES}


def json_family(config: Fields) -> Family:
    """Returns the family that a config.json names."""
    return _find(config, "model_type", {name: family for family in FAMILIES for name in family.transformers_classes})


def gguf_family(metadata: Fields) -> Family:
    """Returns the family that a GGUF file's metadata names."""
    return _find(metadata, "general.architecture", {family.gguf_architecture: family for family in FAMILIES})


def json_spec(config: Fields) -> ModelSpec:
    """Reads a config.json, and refuses any setting that the engine does not implement."""
    family = json_family(config)
    config.only("architectures", *([name] for name in family.transformers_classes.values()))
    text = text_config(config)
    text.only("hidden_act", "silu")
    text.only("attention_bias", False)
    if "quantization_config" in config:
        refuse_unsupported_quantization(config.section("quantization_config"))
    return family.read_json(config)


def gguf_spec(metadata: Fields, *, has_head: bool) -> ModelSpec:
    """Reads a GGUF file's metadata. `has_head` tells whether the file has a tensor for the output head."""
    family = gguf_family(metadata)
    fields = metadata.under(f"{family.gguf_architecture}.")
    vocab = fields.count("vocab_size") if "vocab_size" in fields else len(metadata.items("tokenizer.ggml.tokens", str))
    return family.read_gguf(fields, vocab, has_head)


def _find(fields: Fields, key: str, families: dict[str, Family]) -> Family:
    if is_drafter(fields):
        raise TidegateError(f"{fields.path} is a DFlash drafter; name its model instead, and give this to --draft")
    return families[fields.choice(key, *families)]
