import json
from dataclasses import replace

import pytest
import torch

from tests.support.refusals import refused
from tests.support.tiny import write_granite, write_laguna, write_laguna_gguf
from tests.support.tiny_drafter import (
    drafter_config,
    drafter_metadata,
    drafter_weights,
    read_config,
    save_drafter,
    save_drafter_gguf,
    write_drafter,
    write_drafter_gguf,
)
from tests.support.tiny_gguf import decoded
from tidegate.checkpoint.config import Rope
from tidegate.checkpoint.drafter import locate_drafter, with_drafter
from tidegate.checkpoint.headers import read_headers
from tidegate.checkpoint.open import read_model, read_text


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("target"))


@pytest.fixture
def config(target):
    return drafter_config(read_config(target))


def drafter_at(path, target):
    return with_drafter(read_model(target), path).drafter


@pytest.mark.parametrize("write", [write_drafter, write_drafter_gguf])
def test_each_matrix_is_found_in_either_container(tmp_path, target, config, write):
    drafter, weights = drafter_at(write(tmp_path / "drafter", target), target), drafter_weights(config)
    found = {"fc": [drafter.fc], "hidden_norm": [drafter.context_norm], "norm": [drafter.norm]}
    found |= {f"aux_hidden_norms.{index}": [norm] for index, norm in enumerate(drafter.target_norms)}
    for index, layer in enumerate(drafter.layers):
        parts = {
            "input_layernorm": [layer.attention_norm],
            "self_attn.qkv_proj": [layer.attention.q, layer.attention.k, layer.attention.v],
            "self_attn.q_norm": [layer.attention.q_norm],
            "self_attn.k_norm": [layer.attention.k_norm],
            "self_attn.g_proj": [layer.attention.gate],
            "self_attn.o_proj": [layer.attention.output],
            "post_attention_layernorm": [layer.ffn_norm],
            **{f"mlp.{part}_proj": [getattr(layer.ffn, part)] for part in ("gate", "up", "down")},
        }
        found |= {f"layers.{index}.{stem}": matrices for stem, matrices in parts.items()}
        assert (
            layer.attention.q.rows,
            layer.attention.k.rows,
            layer.attention.v.rows,
            layer.router,
            layer.experts,
        ) == (768, 256, 256, None, ())
    assert {f"{stem}.weight" for stem in found} == set(weights)
    for stem, matrices in found.items():
        expected = torch.atleast_2d(weights[f"{stem}.weight"]).float()
        assert torch.equal(torch.cat([torch.tensor(decoded(matrix)) for matrix in matrices]), expected), stem
    assert (drafter.target_layers, drafter.mask_token, drafter.max_drafts) == ((0, 2, 3), 12, 15)
    assert {(layer.heads, layer.window, layer.rope) for layer in drafter.config.layers} == {(6, 12, Rope(128, 5e5))}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 7.0, "rope_parameters": {"sliding_attention": {"rope_theta": 10000.0}}},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 7.0}},
        {"rope_theta": None, "rope_parameters": {"sliding_attention": {"rope_theta": 7.0}}},
    ],
)
def test_the_rope_base_is_found_in_either_place(tmp_path, target, settings):
    assert drafter_at(write_drafter(tmp_path, target, **settings), target).config.layers[0].rope == Rope(128, 7.0)


def test_a_gguf_that_states_no_window_has_512(tmp_path, target, config):
    metadata, model = drafter_metadata(config), read_model(target)
    del metadata["dflash.attention.sliding_window"], metadata["tokenizer.ggml.tokens"]
    path = save_drafter_gguf(tmp_path / "drafter.gguf", metadata, config, drafter_weights(config))
    layers = tuple(replace(layer, window=layer.window and 512) for layer in model.config.layers)
    assert with_drafter(replace(model, config=replace(model.config, layers=layers)), path).drafter.config.window == 512


def test_a_config_alone_implies_the_same_matrices(tmp_path, target):
    def sizes(drafter):
        layer = drafter.layers[-1]
        matrices = (
            drafter.fc,
            *drafter.target_norms,
            layer.attention.q,
            layer.attention.k,
            layer.attention.v,
            layer.attention.gate,
            layer.ffn.down,
        )
        return [(matrix.format, matrix.rows, matrix.columns) for matrix in matrices]

    folder = write_drafter(tmp_path, target)
    assert sizes(drafter_at(folder / "config.json", target)) == sizes(drafter_at(folder, target))


@pytest.mark.parametrize(("block", "drafts"), [(4, 3), (32, 15)])
def test_the_block_limits_the_drafts(tmp_path, target, block, drafts):
    assert drafter_at(write_drafter(tmp_path, target, block_size=block), target).max_drafts == drafts


@pytest.mark.parametrize("write", [write_drafter, write_drafter_gguf])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": 128}, "another model: its hidden width is 128, and the model's is 256"),
        ({"vocab_size": 600}, "vocabulary size is 600"),
        ({"num_key_value_heads": 1}, "KV heads is 1"),
        ({"head_dim": 64}, "head size is 64"),
        ({"sliding_window": 13}, "window is 13"),
        ({"target_layer_ids": [1, 4]}, "reads layer 4, and the model's last is 3"),
        ({"target_layer_ids": [2, 1]}, "target_layer.* rising"),
        ({"target_layer_ids": [-1, 1]}, "target_layer.* rising"),
        ({"mask_token_id": 512}, "mask_token_id is 512"),
        ({"block_size": 1}, "block_size is 1"),
        ({"num_attention_heads": 5}, "5 query heads"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, target, write, settings, cause):
    with refused(cause):
        drafter_at(write(tmp_path / "drafter", target, **settings), target)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_target_layers": 40}, "target layers is 40"),
        ({"causal": False}, "causal is false"),
        ({"architectures": ["DFlashDraftModel"]}, "DFlashDraftModel"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_theta": None}, "no rope_parameters.rope_theta"),
    ],
)
def test_other_kinds_of_drafter_are_refused(tmp_path, target, settings, cause):
    with refused(cause):
        drafter_at(write_drafter(tmp_path, target, **settings), target)


@pytest.mark.parametrize(
    ("key", "value"),
    [("general.architecture", "dflash-draft"), ("dflash.decoder_arch", "qwen3"), ("dflash.attention.causal", False)],
)
def test_other_dialects_of_gguf_are_refused(tmp_path, target, config, key, value):
    metadata = drafter_metadata(config) | {key: value}
    with refused(f"{key} is {json.dumps(value)}, which is not supported"):
        drafter_at(save_drafter_gguf(tmp_path / "drafter.gguf", metadata, config, drafter_weights(config)), target)


def test_a_tensor_too_many_is_refused(tmp_path, target, config):
    with refused("no part of this architecture .*lm_head"):
        drafter_at(save_drafter(tmp_path, config, drafter_weights(config) | {"lm_head.weight": torch.ones(1)}), target)


def test_a_model_without_sliding_layers_takes_no_drafter(tmp_path, target):
    with refused("window is 12, and the model's is unlimited"):
        drafter = write_drafter(tmp_path / "drafter", target, vocab_size=515, head_dim=64)
        drafter_at(drafter, write_granite(tmp_path / "granite"))


def test_a_model_and_a_drafter_are_not_taken_for_each_other(tmp_path, target):
    with refused("is not a DFlash drafter"):
        drafter_at(target, target)
    for drafter in (write_drafter(tmp_path, target), write_drafter_gguf(tmp_path / "drafter.gguf", target)):
        for read in (read_model, read_text):
            with refused("is a DFlash drafter; .*--draft"):
                read(drafter)


def test_auto_is_the_drafter_that_a_folder_names(tmp_path):
    with refused("names no drafter .*--draft lookup"):
        locate_drafter("auto", tmp_path)
    (drafter := tmp_path / "drafter").mkdir()
    speculation = {"method": "dflash", "model": str(drafter)}
    (tmp_path / "generation_config.json").write_text(json.dumps({"speculative_config": speculation}))
    assert locate_drafter("auto", tmp_path) == drafter


def test_auto_is_the_one_drafter_beside_a_gguf(tmp_path):
    (model := tmp_path / "m-Q4_K_M.gguf").touch()
    with refused("found 0 DFlash GGUF files beside"):
        locate_drafter("auto", model)
    (drafter := tmp_path / "m-DFlash-BF16.gguf").touch()
    assert locate_drafter("auto", model) == drafter
    (tmp_path / "other-dflash.gguf").touch()
    with refused("found 2 DFlash GGUF files beside"):
        locate_drafter("auto", model)


@pytest.mark.parametrize(("name", "mask"), [("owner/model", 7), ("owner/model:Q8_0", 8)])
def test_a_plan_finds_a_repositorys_own_drafter(tmp_path, hub, name, mask):
    repo = write_laguna(tmp_path / "owner/model")
    (repo / "generation_config.json").write_text(json.dumps({"speculative_config": {"model": "owner/drafter"}}))
    write_drafter(tmp_path / "owner/drafter", repo, mask_token_id=7)
    write_laguna_gguf(repo / "m-Q8_0.gguf")
    write_drafter_gguf(repo / "m-DFlash-BF16.gguf", repo, mask_token_id=8)
    hub.publish("owner/model", repo)
    hub.publish("owner/drafter", tmp_path / "owner/drafter")
    assert read_headers(name, "auto").drafter.mask_token == mask
    assert read_headers(name).drafter is None
