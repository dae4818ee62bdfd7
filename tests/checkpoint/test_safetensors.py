import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.refusals import refused
from tests.support.tiny_gguf import stored_bytes
from tidegate.checkpoint.config import LayerConfig, Rope, Scoring, Yarn
from tidegate.checkpoint.open import read_model
from tidegate.kernels.quant.formats import Format

SMALL = {"num_hidden_layers": 2, "num_experts": 4}
LAYER = "model.layers.1"
Q = f"{LAYER}.self_attn.q_proj"
ROWS, COLUMNS = 768, 256  # of Q
FP8 = torch.float8_e4m3fn

# The tensors that stand for Q, in the order of the format's bytes, and then those that are ignored.
PACKINGS = [
    (Format.FP8_BLOCK, {"weight": (FP8, ROWS, COLUMNS), "weight_scale": (torch.float32, 6, 2)}, {}),
    (Format.FP8_BLOCK, {"weight": (FP8, ROWS, COLUMNS), "weight_scale_inv": (torch.float32, 6, 2)}, {}),
    (Format.FP8_BLOCK_BF16, {"weight": (FP8, ROWS, COLUMNS), "weight_scale_inv": (torch.bfloat16, 6, 2)}, {}),
    (Format.FP8_BLOCK_F16, {"weight": (FP8, ROWS, COLUMNS), "weight_scale": (torch.float16, 6, 2)}, {}),
    (Format.INT4_G32, {"weight_packed": (torch.int32, ROWS, 32), "weight_scale": (torch.bfloat16, ROWS, 8)}, {}),
    (Format.INT4_G128, {"weight_packed": (torch.int32, ROWS, 32), "weight_scale": (torch.bfloat16, ROWS, 2)}, {}),
    (
        Format.INT8_G128,
        {"weight_packed": (torch.int32, ROWS, 64), "weight_scale": (torch.bfloat16, ROWS, 2)},
        {"weight_shape": (torch.int64, 2)},
    ),
    *(
        (
            Format.NVFP4,
            {"weight_packed": (torch.uint8, ROWS, 128), "weight_scale": (FP8, ROWS, 16), "weight_global_scale": scalar},
            {"input_global_scale": scalar},
        )
        for scalar in [(torch.float32,), (torch.float32, 1)]
    ),
]


@pytest.fixture(scope="module")
def weights():
    return tiny.laguna_weights(tiny.laguna_config(**SMALL))


@pytest.fixture
def write(tmp_path, weights):
    """Writes the small model with some tensors replaced (or, by None, removed) and some settings changed."""

    def write(changes=None, **settings):
        tensors = {name: tensor for name, tensor in (weights | (changes or {})).items() if tensor is not None}
        return tiny.write_folder(tmp_path, tiny.laguna_config(**SMALL) | settings, tensors)

    return write


def noise(dtype, *shape):
    data = np.random.default_rng(shape).integers(256, size=math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype).reshape(shape)


def in_place_of_q(parts):
    return {f"{Q}.weight": None} | {f"{Q}.{suffix}": noise(*kind) for suffix, kind in parts.items()}


def holds(matrix, *tensors):
    stored = stored_bytes(matrix)
    return stored.tobytes() == b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)


def test_laguna_config(write):
    config = read_model(write(moe_router_logit_softcapping=30)).config
    yarn = Yarn(16.0, 256, 32.0, 1.0, attention_factor=1 + 0.1 * math.log(16))
    assert config.layers == (LayerConfig(4, None, Rope(64, 5e5, yarn)), LayerConfig(6, 12, Rope(128, 1e4)))
    assert (config.experts, config.top_k, config.scoring, config.routed_scale) == (4, 3, Scoring.SIGMOID, 2.5)
    assert (config.router_softcap, config.attention_scale) == (30.0, 128**-0.5)


def test_rope_settings_of_a_kind_of_layer_win_over_strays(write):
    ropes = tiny.laguna_config()["rope_parameters"] | {"original_max_position_embeddings": 4096}
    ropes["full_attention"]["attention_factor"] = 1.0
    full, sliding = read_model(write(rope_parameters=ropes, partial_rotary_factor=0.5)).config.layers
    assert (full.rope.yarn.original_length, full.rope.yarn.attention_factor, sliding.rope.dims) == (256, 1.0, 128)


def test_every_laguna_tensor_finds_its_place(write, weights):
    model = read_model(write())
    dense, sparse = model.layers
    places = {
        "model.embed_tokens": model.embedding,
        "model.norm": model.norm,
        "lm_head": model.head,
        "model.layers.0.mlp.up_proj": dense.ffn.up,
        f"{LAYER}.input_layernorm": sparse.attention_norm,
        f"{LAYER}.post_attention_layernorm": sparse.ffn_norm,
        f"{LAYER}.self_attn.q_proj": sparse.attention.q,
        f"{LAYER}.self_attn.k_proj": sparse.attention.k,
        f"{LAYER}.self_attn.v_proj": sparse.attention.v,
        f"{LAYER}.self_attn.g_proj": sparse.attention.gate,
        f"{LAYER}.self_attn.o_proj": sparse.attention.output,
        f"{LAYER}.self_attn.q_norm": sparse.attention.q_norm,
        f"{LAYER}.self_attn.k_norm": sparse.attention.k_norm,
        f"{LAYER}.mlp.gate": sparse.router,
        f"{LAYER}.mlp.shared_expert.down_proj": sparse.ffn.down,
        f"{LAYER}.mlp.experts.3.gate_proj": sparse.experts[3].gate,
    }
    assert [stem for stem, matrix in places.items() if not holds(matrix, weights[f"{stem}.weight"])] == []
    assert holds(sparse.router_bias, weights[f"{LAYER}.mlp.experts.e_score_correction_bias"])
    assert (dense.router, dense.router_bias, dense.experts) == (None, None, ())


def test_a_model_like_m1_has_no_window_and_a_gate_for_each_element(tmp_path):
    model = read_model(tiny.write_laguna(tmp_path, **SMALL, sliding_window=0, gating="per-element"))
    assert model.config.window is None
    assert [layer.attention.gate.rows for layer in model.layers] == [4 * 128] * 2


def test_granite_experts_are_cut_from_their_stacks(tmp_path):
    config = tiny.granite_config()
    weights = tiny.granite_weights(config)
    model = read_model(tiny.write_folder(tmp_path, config, weights))
    gate, up = weights[f"{LAYER}.block_sparse_moe.input_linear.weight"][5].chunk(2)
    layer = model.layers[1]
    assert holds(layer.experts[5].gate, gate)
    assert holds(layer.experts[5].up, up)
    assert holds(layer.experts[5].down, weights[f"{LAYER}.block_sparse_moe.output_linear.weight"][5])
    assert (layer.attention.gate, layer.attention.q_norm, layer.ffn, layer.router_bias) == (None,) * 4
    assert model.head is model.embedding
    assert (model.config.embedding_scale, model.config.residual_scale, model.config.logit_scale) == (12, 0.22, 1 / 6)


def test_granite_loads_as_transformers_saves_it(tmp_path):
    original = tiny.write_granite(tmp_path / "original")
    tiny.reference_model(original).save_pretrained(tmp_path / "saved")
    saved = read_model(tmp_path / "saved")
    assert saved.config == read_model(original).config
    assert saved.embedding.format is Format.F32


def fused_experts(width):
    """Returns the changes that replace the experts of LAYER with transformers' fused tensors, in FP8."""
    separate = [
        f"{LAYER}.mlp.experts.{expert}.{part}_proj.weight" for expert in range(4) for part in ("gate", "up", "down")
    ]
    return dict.fromkeys(separate) | {
        f"{LAYER}.mlp.experts.gate_up_proj": noise(FP8, 4, 2 * width, 256),
        f"{LAYER}.mlp.experts.gate_up_proj_scale_inv": noise(torch.float32, 4, math.ceil(width / 64), 2),
        f"{LAYER}.mlp.experts.down_proj": noise(FP8, 4, 256, width),
        f"{LAYER}.mlp.experts.down_proj_scale_inv": noise(torch.float32, 4, 2, math.ceil(width / 128)),
    }


def test_fused_fp8_experts_are_split_with_their_scales(write):
    tensors = fused_experts(256)
    gate_up, gate_up_scales, down, down_scales = (tensor[2] for tensor in tensors.values() if tensor is not None)
    expert = read_model(write(tensors, moe_intermediate_size=256)).layers[1].experts[2]
    assert holds(expert.gate, gate_up[:256], gate_up_scales[:2])
    assert holds(expert.up, gate_up[256:], gate_up_scales[2:])
    assert holds(expert.down, down, down_scales)


def test_fused_experts_whose_halves_share_an_fp8_block_are_refused(write):
    with refused("share FP8 blocks"):
        read_model(write(fused_experts(192), moe_intermediate_size=192))


@pytest.mark.parametrize(("format", "parts", "ignored"), PACKINGS)
def test_a_format_is_told_from_its_tensors(write, format, parts, ignored):
    kv_scales = {f"{LAYER}.self_attn.{part}_scale": torch.ones(1) for part in "kv"}
    q = read_model(write(in_place_of_q(parts | ignored) | kv_scales)).layers[1].attention.q
    assert (q.format, q.rows, q.columns) == (format, ROWS, COLUMNS)
    assert holds(q, *(noise(*kind) for kind in parts.values()))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.weight": None}, "q_proj.weight is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({f"{Q}.bias": torch.zeros(ROWS)}, "no part of this architecture .*q_proj.bias"),
        ({f"{Q}.weight_scale": torch.ones(6, 2)}, "no part of this architecture .*weight_scale"),
        ({f"{Q}.weight": torch.zeros(COLUMNS, ROWS)}, r"is \[256, 768\] where .* \[768, 256\]"),
        ({f"{Q}.weight": torch.zeros(ROWS, COLUMNS, dtype=torch.int8)}, "stored as I8"),
        ({f"{LAYER}.mlp.gate.weight": noise(FP8, 4, 256)}, "stored as F8_E4M3"),
        ({f"{LAYER}.mlp.experts.2.up_proj.weight": torch.zeros(128, 256)}, "experts of layer 1 differ"),
        (in_place_of_q({"weight": (FP8, ROWS, COLUMNS)}), "weight_scale is missing"),
        (in_place_of_q({"weight": (FP8, ROWS, COLUMNS), "weight_scale": (torch.float32, ROWS, 1)}), r"\[6, 2\]"),
        (
            in_place_of_q({"weight_packed": (torch.int32, ROWS, 32), "weight_scale": (torch.bfloat16, ROWS, 4)}),
            "groups of 32 or 128",
        ),
    ],
)
def test_bad_tensors_are_refused(write, changes, cause):
    with refused(cause):
        read_model(write(changes))


def compressed(**settings):
    return {"quantization_config": {"quant_method": "compressed-tensors", **settings}}


def rotated(location):
    return compressed(transform_config={"config_groups": {"R1": {"apply": [{"location": location}]}}})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "llama"}, 'model_type is "llama".* where it is "granitemoe" or "laguna"'),
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "DFlash"),
        ({"moe_apply_router_weight_on_input": True}, "on_input is true"),
        ({"swa_attention_sink_enabled": True}, "sink_enabled is true"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"hidden_size": "256"}, "hidden_size .* whole number"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps .* positive"),
        ({"num_hidden_layers": 10**10}, "at most 1024"),
        ({"num_experts_per_tok": 5}, "5 of 4 experts"),
        ({"num_attention_heads_per_layer": [4]}, "2 items long"),
        ({"num_attention_heads_per_layer": [4, 5]}, "5 query heads"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"rope_parameters": {"full_attention": {"rope_type": "llama3"}}}, "full_attention.rope_type"),
        ({"quantization_config": {"quant_method": "awq"}}, 'quant_method is "awq"'),
        (compressed(config_groups={"group_0": {"weights": {"symmetric": False}}}), "symmetric is false"),
        (rotated("k_cache"), 'location is "k_cache"'),
    ],
)
def test_bad_settings_are_refused(write, settings, cause):
    with refused(cause):
        read_model(write(**settings))


def test_a_rotation_folded_into_the_weights_changes_nothing(write):
    assert read_model(write()) == read_model(write(**rotated("weight_input")))


def test_a_width_that_the_kernels_cannot_step_through_is_refused(tmp_path):
    with refused("48 columns"):
        read_model(tiny.write_laguna(tmp_path, **SMALL, moe_intermediate_size=48))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version 1 of a pointer to a large file", "not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b'"sh pe"', 1), "damaged header"),
        (lambda data: data.replace(b'"shape":[256]', b'"shape":[255]', 1), "do not fit its shape"),
    ],
)
def test_a_damaged_shard_is_refused(write, damage, cause):
    shard = write() / "model-00002-of-00002.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with refused(f"{shard.name} .*{cause}"):
        read_model(shard.parent)


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "config.json"])
def test_a_missing_file_is_named(write, name):
    folder = write()
    (folder / name).unlink()
    with refused(name):
        read_model(folder)


@pytest.mark.parametrize("text", ["{", json.dumps([1]), "[" * 100_000], ids=["cut", "list", "deep"])
def test_a_config_that_is_no_json_object_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with refused("config.json .*JSON"):
        read_model(tmp_path)


def test_opening_a_checkpoint_does_not_import_torch(write):
    script = (
        "import sys, pathlib; from tidegate.checkpoint import open; from tidegate.checkpoint.hub import locate;"
        "open.read_model(locate.find(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, write()]).returncode == 0
