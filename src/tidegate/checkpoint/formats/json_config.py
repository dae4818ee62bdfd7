"""Reads the parts of a config.json that are the same in every family: RoPE and quantisation."""

from tidegate.checkpoint.config import Rope, Yarn
from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.spec import yarn_attention_factor

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"  # the entries of `layer_types`


def text_config(config: Fields) -> Fields:
    """Returns the text model's settings, which a multimodal checkpoint keeps in a section of their own."""
    return config.section("text_config") if "text_config" in config else config


def read_model_rope(config: Fields, head_dim: int) -> Rope:
    """Returns the RoPE of a model whose layers all have the same one, as transformers 4 or 5 saves it."""
    if "rope_parameters" in config:
        return read_rope(config.section("rope_parameters"), head_dim)
    return Rope(head_dim, config.number("rope_theta"), _read_yarn(config.section("rope_scaling")))


def read_rope(parameters: Fields, head_dim: int, default_rotary_factor: float = 1.0) -> Rope:
    """Reads `rope_parameters`, or its section for one kind of layer."""
    yarn = _read_yarn(parameters)
    dims = int(head_dim * parameters.number("partial_rotary_factor", default_rotary_factor))
    return Rope(dims, parameters.number("rope_theta"), yarn)


def context_length(config: Fields, rope: Rope) -> int:
    """Qwen tells users to turn YaRN on in the RoPE settings alone, which leaves the stated length too short."""
    scaled = int(rope.yarn.factor * rope.yarn.original_length) if rope.yarn else 0
    return max(config.count("max_position_embeddings"), scaled)


def _read_yarn(fields: Fields) -> Yarn | None:
    type_key = "rope_type" if "rope_type" in fields else "type"
    if fields.choice(type_key, "default", "yarn", default="default") == "default":
        return None
    fields.only("truncate", True)
    fields.only("mscale_all_dim", 0)
    factor = fields.number("factor")
    return Yarn(
        factor=factor,
        original_length=fields.count("original_max_position_embeddings"),
        beta_fast=fields.number("beta_fast", 32.0),
        beta_slow=fields.number("beta_slow", 1.0),
        attention_factor=fields.number("attention_factor", yarn_attention_factor(factor)),
    )


def refuse_unsupported_quantization(fields: Fields) -> None:
    """Refuses the schemes whose tensors would pass for a supported format, since formats are told from the tensors."""
    fields.choice("quant_method", "compressed-tensors", "fp8")
    fields.only("weight_block_size", [128, 128])
    fields.section("sparsity_config").only("format", "dense")
    for group in _sections(fields.section("config_groups")):
        group.section("weights").only("symmetric", True)
        group.section("weights").only("block_structure", [128, 128])
    for transform in _sections(fields.section("transform_config").section("config_groups")):
        for use in transform.items("apply", dict):
            # A rotation in these two places is already folded into the weights. Any other acts at run time.
            Fields(fields.path, use, f"{transform.prefix}apply.").choice("location", "weight_input", "weight_output")


def _sections(fields: Fields) -> list[Fields]:
    return [fields.section(key) for key in fields.values]
