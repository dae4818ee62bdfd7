import contextlib
import random
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from tests.support import tiny, tiny_gguf
from tests.support.refusals import refused
from tests.support.tiny_gguf import decoded, stored_bytes
from tidegate.checkpoint.open import read_model, read_text
from tidegate.errors import TidegateError
from tidegate.kernels.quant.formats import Format

CONFIG = tiny.laguna_config(num_hidden_layers=3, num_experts=4)


@pytest.fixture(scope="module")
def tensors():
    return tiny_gguf.gguf_tensors(CONFIG, tiny.laguna_weights(CONFIG))


@pytest.fixture
def write(tmp_path, tensors):
    """Writes the small model with some keys and tensors replaced or, by None, removed."""

    def write(keys=None, changes=None, **options):
        metadata, contents = (
            {name: value for name, value in merged.items() if value is not None}
            for merged in (tiny_gguf.gguf_metadata(CONFIG) | (keys or {}), tensors | (changes or {}))
        )
        return tiny_gguf.write_gguf(tmp_path / "tiny.gguf", metadata, contents, **options)

    return write


def matrices(model):
    found = [model.embedding, model.norm, model.head]
    for layer in model.layers:
        found += [
            layer.attention_norm,
            layer.attention.q,
            layer.attention.k,
            layer.attention.v,
            layer.attention.gate,
            layer.attention.q_norm,
            layer.attention.k_norm,
        ]
        found += [layer.attention.output, layer.ffn_norm, layer.router, layer.router_bias]
        found += [part for ffn in (layer.ffn, *layer.experts) if ffn for part in (ffn.gate, ffn.up, ffn.down)]
    return [matrix for matrix in found if matrix]


@pytest.mark.parametrize("split", [False, True])
def test_laguna_is_the_same_model_as_in_safetensors(tmp_path, write, split):
    converted, original = read_model(write(split=split)), read_model(tiny.write_laguna(tmp_path, **CONFIG))
    assert converted.config == original.config
    for ours, theirs in zip(matrices(converted), matrices(original), strict=True):
        tolerance = np.abs(decoded(theirs)).max() / 200
        np.testing.assert_allclose(decoded(ours), decoded(theirs), atol=tolerance, equal_nan=False)
    assert {matrix.format for matrix in matrices(converted)} == {Format.F32, Format.F16, Format.BF16, Format.Q8_0}


def test_granite_rotates_neighbours_because_its_rows_are_reordered(tmp_path):
    converted = read_model(tiny.write_granite_gguf(tmp_path / "granite.gguf"))
    original = read_model(tiny.write_granite(tmp_path))
    layers = tuple(replace(layer, rope=replace(layer.rope, interleaved=True)) for layer in original.config.layers)
    assert converted.config == replace(original.config, layers=layers)
    assert converted.head is converted.embedding
    ours, theirs = converted.layers[2], original.layers[2]
    np.testing.assert_allclose(
        decoded(ours.attention.k)[:4], decoded(theirs.attention.k)[[0, 32, 1, 33]], atol=1e-6, equal_nan=False
    )
    assert np.array_equal(decoded(ours.experts[7].up), decoded(theirs.experts[7].up))


@pytest.mark.parametrize("format", [format for format in Format if format.is_rowwise], ids=lambda format: format.name)
def test_experts_of_every_type_are_cut_at_the_right_bytes(write, monkeypatch, format):
    name, kind = "blk.1.ffn_up_exps.weight", gguf.GGMLQuantizationType[format.name]
    stack = np.random.default_rng(0).integers(256, size=(4, 128, format.nbytes(1, 256)), dtype=np.uint8)
    add_tensor = gguf.GGUFWriter.add_tensor

    def add_noise_instead(writer, added, data, raw_dtype):  # the library cannot quantise to most types
        add_tensor(writer, added, stack if added == name else data, raw_dtype=kind if added == name else raw_dtype)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_noise_instead)
    experts = read_model(write()).layers[1].experts
    assert {expert.up.format for expert in experts} == {format}
    np.testing.assert_array_equal([stored_bytes(expert.up) for expert in experts], stack.reshape(4, -1))


def test_any_part_names_the_whole(write):
    first = write(split=True)
    last = first.with_name("tiny-00003-of-00003.gguf")
    assert read_model(last) == read_model(first)
    assert read_text(last).template == tiny.TEMPLATE


def test_a_missing_or_renamed_part_is_refused(write):
    first = write(split=True)
    renamed = first.with_name("tiny-00002-of-00003.gguf").rename(first.with_name("other.gguf"))
    with refused("tiny-00002-of-00003.gguf is missing"):
        read_model(first)
    with refused("one of 3 parts"):
        read_model(renamed)


def test_yarn_scales_attention_alike_whatever_the_converter_stored(write):
    def attention_factor(**keys):
        path = write({f"laguna.rope.scaling.{key}": value for key, value in keys.items()})
        return read_model(path).config.layers[0].rope.yarn.attention_factor

    assert attention_factor(yarn_attn_factor=1.0) == attention_factor(yarn_attn_factor=1.2773) == attention_factor()
    assert attention_factor(attn_factor=0.5) == pytest.approx(1.2773 / 2, abs=1e-4)


def test_one_head_count_serves_all_layers_of_a_model_with_no_window(tmp_path):
    config = tiny.laguna_config(num_hidden_layers=2, sliding_window=0)
    metadata = tiny_gguf.gguf_metadata(config) | {"laguna.attention.head_count": 4}
    tensors = tiny_gguf.gguf_tensors(config, tiny.laguna_weights(config))
    layers = read_model(tiny_gguf.write_gguf(tmp_path / "m.gguf", metadata, tensors)).config.layers
    assert [(layer.heads, layer.window, layer.rope.dims) for layer in layers] == [(4, None, 64)] * 2


@pytest.mark.parametrize(
    ("keys", "changes", "cause"),
    [
        ({"general.architecture": "llama"}, {}, 'general.architecture is "llama".* "granitemoe" or "laguna"'),
        ({"laguna.expert_count": None}, {}, "has no laguna.expert_count"),
        ({"laguna.expert_gating_func": 1}, {}, "laguna.expert_gating_func is 1"),
        ({"laguna.rope.scaling.type": "linear"}, {}, 'laguna.rope.scaling.type is "linear"'),
        ({"laguna.rope.dimension_count": 256}, {}, "256 of a head's 128"),
        ({"laguna.expert_count": 5}, {}, r"is \[4, 256\] where .* \[5, 256\]"),
        ({}, {"output.weight": None}, "output.weight is missing"),
        ({}, {"blk.1.attn_sinks.weight": torch.zeros(6)}, "no part of this architecture .*attn_sinks"),
    ],
)
def test_bad_keys_and_tensors_are_refused(write, keys, changes, cause):
    with refused(cause):
        read_model(write(keys, changes))


def test_an_unsupported_type_is_refused_with_those_that_work(write):
    def type_of(name, tensor):
        return gguf.GGMLQuantizationType.TQ2_0 if "gate_exps" in name else tiny_gguf.gguf_type(name, tensor)

    with refused("ffn_gate_exps.weight is stored as TQ2_0.*Q4_K"):
        read_model(write(type_of=type_of))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "is truncated"),
        (lambda data: data[:2000], "is truncated"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>Not found</html>", "not a GGUF file"),
        (lambda data: b"GGUF\x01" + data[5:], "version 1"),
        (lambda data: data.replace(b"general.name\x08", b"general.name\x63"), "damaged header"),
    ],
)
def test_a_damaged_file_is_refused(write, damage, cause):
    path = write()
    path.write_bytes(damage(path.read_bytes()))
    with refused(cause):
        read_model(path)


def test_a_wrong_byte_in_the_header_is_harmless_or_refused(write):
    path = write()
    header_bytes = min(extent.offset for matrix in matrices(read_model(path)) for extent in matrix.extents)
    intact, rng, opened = path.read_bytes()[:header_bytes], random.Random(0), 0
    for _ in range(150):
        header = bytearray(intact)
        header[rng.randrange(header_bytes)] = rng.randrange(256)
        with path.open("r+b") as file:
            file.write(header)
        with contextlib.suppress(TidegateError):
            read_model(path), read_text(path)
            opened += 1
    assert opened < 75


def test_a_path_that_is_not_a_model_file_is_explained(write, tmp_path):
    with refused("cannot read .*absent.gguf"):
        read_model(tmp_path / "absent.gguf")
    with refused("name a GGUF file itself, such as .*tiny.gguf"):
        read_model(write().parent)
