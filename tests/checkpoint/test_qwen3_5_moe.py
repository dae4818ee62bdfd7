"""Qwen3.5 MoE, in each layout of its checkpoints, against transformers."""

import json
from dataclasses import replace

import pytest
import torch

from tests.checkpoint.test_qwen3_moe import error_of
from tests.support.refusals import refused
from tests.support.tiny import reference_model, write_folder
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_qwen3 import FP8_CONFIG, in_fp8, with_fused_experts
from tests.support.tiny_qwen35 import (
    as_released,
    in_nvfp4,
    qwen35_config,
    qwen35_gguf_tensors,
    qwen35_gguf_type,
    qwen35_metadata,
    qwen35_weights,
    write_qwen35,
)
from tests.support.tiny_tokenizer import EOS_ID, vocabulary
from tidegate.checkpoint.families.qwen3_5_moe import MTP, VISION
from tidegate.checkpoint.fingerprint import encode
from tidegate.checkpoint.headers import read_headers
from tidegate.checkpoint.hub.files import choose_model
from tidegate.checkpoint.open import imply_model, read_model, read_text
from tidegate.checkpoint.transforms.eight_bit import in_eight_bits
from tidegate.checkpoint.transforms.shard import ParallelConfig, shard
from tidegate.cli.main import main
from tidegate.engine.settings import Settings
from tidegate.kernels.quant.formats import Format
from tidegate.startup.download import fetch_model

SHAPE = {"num_hidden_layers": 3, "full_attention_interval": 2, "num_experts": 4, "num_experts_per_tok": 2}
CONFIG = qwen35_config(**SHAPE)
FP8_IGNORED = [f"model.language_model.layers.{index}.linear_attn.in_proj_{gate}" for index in (0, 2) for gate in "ab"]
NVFP4_CONFIG = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}}},
    "ignore": ["lm_head", "re:.*linear_attn.*"],
}
YARN = CONFIG["rope_parameters"] | {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256}


def gguf_of(path, tensors=None, type_of=qwen35_gguf_type, **keys):
    metadata = qwen35_metadata(CONFIG) | {f"qwen35moe.{key}": value for key, value in keys.items()}
    return write_gguf(path, metadata, tensors or {}, type_of=type_of)


def type_with_fp32_gates(name, tensor):
    """Unsloth's files keep the two narrow projections of a delta net in F32, beside quantised ones."""
    return qwen35_gguf_type(name, tensor.flatten() if "ssm_alpha" in name or "ssm_beta" in name else tensor)


def with_fused_gguf_experts(tensors):
    fused = dict(tensors)
    for name in [name for name in tensors if "gate_exps" in name]:
        halves = fused.pop(name), fused.pop(name.replace("gate", "up"))
        fused[name.replace("gate", "gate_up")] = torch.cat(halves, dim=1)
    return fused


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Maps each layout to a checkpoint, and to the folder from which transformers computes the same model."""
    root, weights = tmp_path_factory.mktemp("qwen35"), qwen35_weights(CONFIG)
    plain, tensors = write_folder(root / "plain", CONFIG, weights), qwen35_gguf_tensors(CONFIG, weights)

    def quantised(name, quantization, packed, exact):
        released = as_released(CONFIG | {"quantization_config": quantization}, packed)
        return write_folder(root / name, *released), write_folder(root / f"{name}-exact", CONFIG, exact)

    mtp = {name.replace("blk.1.", "blk.3."): tensor for name, tensor in tensors.items() if "blk.1." in name}
    mtp_keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False] * 2}
    fused = gguf_of(root / "fused.gguf", with_fused_gguf_experts(tensors | mtp), type_with_fp32_gates, **mtp_keys)
    return {
        "text-only": (plain, plain),
        "released": (write_folder(root / "released", *as_released(CONFIG, with_fused_experts(CONFIG, weights))), plain),
        "fp8": quantised("fp8", FP8_CONFIG | {"modules_to_not_convert": FP8_IGNORED}, *in_fp8(weights)),
        "nvfp4": quantised("nvfp4", NVFP4_CONFIG, *in_nvfp4(weights)),
        "gguf": (gguf_of(root / "plain.gguf", tensors), plain),
        "gguf-fused-mtp": (fused, plain),
    }


@pytest.mark.parametrize("layout", ["text-only", "released", "fp8", "nvfp4", "gguf", "gguf-fused-mtp"])
def test_the_cpu_matches_transformers(layouts, layout):
    rounds_to_eight_bits = layout.startswith(("gguf", "nvfp4"))  # the matmuls' inputs, and in GGUF the weights too
    assert error_of(*layouts[layout], lengths=[3, 80], count=4) < (0.1 if rounds_to_eight_bits else 0.03)


def test_the_gpu_matches_transformers(layouts, gpu):
    assert error_of(*layouts["gguf"], lengths=[3], count=2, gpu=gpu, expert_cache_percent=50) < 0.08


def test_in_eight_bits_it_still_matches_transformers(layouts):
    layers = in_eight_bits(read_model(layouts["released"][0])).layers
    assert {matrix.format for layer in layers for matrix in layer.attention.projections} == {Format.Q8_0}
    assert error_of(*layouts["released"], lengths=[80], count=2, eight_bit=True) < 0.1


def test_yarn_matches_transformers_from_the_config_or_as_an_override(layouts, tmp_path):
    folder = write_qwen35(tmp_path, **SHAPE, rope_parameters=YARN)
    assert error_of(folder, folder, lengths=[80], count=2) < 0.03
    overridden = Settings(folder, rope_scaling=YARN).footprint(read_model(layouts["text-only"][0])).model
    assert overridden.config == read_model(folder).config and overridden.config.max_context == 8192


def test_plan_takes_qwens_yarn_override_and_says_what_is_skipped(layouts, capsys):
    override = json.dumps({"text_config": {"rope_parameters": YARN}})
    assert main(["plan", str(layouts["released"][0]), "--hardware", "h200", "--hf-overrides", override]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["context"].startswith("8,192 tokens") and rows["skipped"].startswith(f"{VISION} and {MTP}")


def test_only_parts_that_the_checkpoint_has_are_reported_as_skipped(layouts):
    assert [read_model(layouts[name][0]).skipped for name in ("text-only", "gguf", "gguf-fused-mtp")] == [
        (),
        (),
        (MTP,),
    ]


def test_a_repositorys_vision_gguf_is_never_taken_for_the_model():
    for tag in (None, "BF16"):
        assert choose_model("a/b", tag, ["model-BF16.gguf", "mmproj-BF16.gguf"]) == ["model-BF16.gguf"]


def test_each_layout_has_its_own_fingerprint_and_only_gguf_tiles_the_heads(layouts):
    models = {name: read_model(path) for name, (path, _) in layouts.items()}
    assert len({model.fingerprint() for model in models.values()}) == len(models)
    assert len({model.config for model in models.values()}) == 2
    assert [name for name, model in models.items() if model.config.layers[0].delta_net.is_tiled] == list(models)[-2:]


def test_the_configs_text_in_the_fingerprint_never_changes(layouts):
    config = read_model(layouts["gguf"][0]).config
    text = encode(replace(config, layers=config.layers[:1]))
    assert text.startswith(
        "ModelConfig(layers=(LayerConfig(heads=0, window=None, rope=Rope(dims=64, theta=10000000.0, yarn=None, "
        "interleaved=False), delta_net=DeltaNetConfig(key_heads=2, value_heads=6, key_dim=128, value_dim=128, "
        "conv_width=4, is_tiled=True)),), vocab=512, "
    )
    assert text.endswith("logit_scale=1.0, is_gate_sigmoid=True)")


@pytest.mark.parametrize("original_format", [True, False])
def test_it_loads_as_transformers_saves_it(layouts, tmp_path, original_format):
    folder, _ = layouts["text-only"]
    reference_model(folder).save_pretrained(tmp_path, save_original_format=original_format)
    assert read_model(tmp_path).config == read_model(folder).config


@pytest.mark.parametrize("layout", ["released", "fp8", "nvfp4"])
def test_a_config_alone_implies_the_formats(layouts, layout):
    def formats(model):
        layers = [(*layer.attention.projections, layer.ffn.up, layer.experts[0].down) for layer in model.layers]
        matrices = [model.embedding, model.head, *(matrix for layer in layers for matrix in layer)]
        # A config does not say which type FP8's scales have.
        return [(matrix.format.name.removesuffix("_BF16"), matrix.rows) for matrix in matrices]

    folder, _ = layouts[layout]
    assert formats(imply_model(folder / "config.json")) == formats(read_model(folder))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attn_output_gate": False}, "text_config.attn_output_gate is false"),
        ({"output_gate_type": "sigmoid"}, 'text_config.output_gate_type is "sigmoid"'),
        ({"attention_bias": True}, "text_config.attention_bias is true"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim is 3"),
        ({"linear_key_head_dim": 96}, "linear_key_head_dim is 96"),
        ({"linear_num_value_heads": 5}, "5 value heads cannot share 2 key heads"),
        ({"layer_types": ["linear_attention"] * 3}, "a mix of full_attention and linear_attention"),
        ({"quantization_config": {"quant_method": "modelopt"}}, 'quant_method is "modelopt"'),
    ],
)
def test_settings_that_are_not_implemented_are_refused(tmp_path, settings, cause):
    with refused(cause):
        read_model(write_folder(tmp_path, as_released(CONFIG | settings, {})[0], {}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"nextn_predict_layers": 3}, "nextn_predict_layers is 3 but must be at most 2"),
        ({"attention.recurrent_layers": [True, False]}, "must be 3 items long"),
        ({"attention.recurrent_layers": [True] * 3}, "a mix of true and false"),
        ({"full_attention_interval": 4}, "full_attention_interval is 4 but must be at most 3"),
        ({"ssm.inner_size": 100}, "ssm.inner_size is 100"),
        ({"ssm.v_head_reordered": True, "attention.head_count_kv": [0, 2, 0]}, "Ollama's own layout"),
    ],
)
def test_impossible_metadata_is_refused(tmp_path, keys, cause):
    with refused(cause):
        read_model(gguf_of(tmp_path / "model.gguf", **keys))


def test_tensor_parallelism_is_refused_with_what_works(layouts):
    with refused("use --data-parallel-size 4 --enable-expert-parallel"):
        shard(read_model(layouts["gguf"][0]), ParallelConfig(2, 2), 0)


def test_a_dflash_drafter_is_refused_before_one_is_looked_for(layouts):
    folder, _ = layouts["released"]
    with refused("cannot use a DFlash drafter"):
        read_headers(str(folder), "auto")
    with refused("cannot use a DFlash drafter"):
        fetch_model(str(folder), Settings(folder, draft="auto"), lambda line: None)


def test_a_gguf_gets_qwens_tokenizer_stop_tokens_and_defaults(tmp_path):
    tokens, _ = vocabulary(512)
    tokens[5] = "<|endoftext|>"
    metadata = qwen35_metadata(CONFIG) | {"tokenizer.ggml.tokens": tokens}
    text = read_text(write_gguf(tmp_path / "model.gguf", metadata, {}))
    pieces = text.tokenizer.pre_tokenizer.pre_tokenize_str("नमस्ते 12")  # Its vowel signs are marks.
    assert [end for _, (_, end) in pieces] == [6, 7, 8, 9]
    assert text.tokenizer.encode("e\N{COMBINING ACUTE ACCENT}").ids == text.tokenizer.encode("é").ids
    assert (text.stop_tokens, text.chat_formats) == ({EOS_ID, 5}, ("qwen3_5",))
    assert text.sampling == {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
