"""Builds the decoder and its drafter from a checkpoint's tensors."""

from torch import Tensor, device

from tidegate.checkpoint.config import DeltaNetConfig, ModelConfig, Rope, Scoring
from tidegate.checkpoint.stored import (
    StoredAttention,
    StoredDeltaNet,
    StoredDrafter,
    StoredLayer,
    StoredMatrix,
    StoredModel,
)
from tidegate.kernels.delta_net import DeltaNetWeights
from tidegate.kernels.layout import StateLayout
from tidegate.kernels.operands import HeadNorms, Matrix, Router
from tidegate.memory.weight_loader import WeightLoader
from tidegate.models.decoder import Attention, Decoder, Layer
from tidegate.models.delta_net import DeltaNet
from tidegate.models.dflash import DFlash
from tidegate.models.rope import Rotary


def build_decoder(stored: StoredModel, loader: WeightLoader, torch_device: device) -> Decoder:
    """Only reserves the weights' memory. They hold their values once the loader has run."""
    config = stored.config
    embedding = loader.matrix(stored.embedding)
    layers = []
    for layer, layer_config in zip(stored.layers, config.layers, strict=True):
        projections = loader.stacked(layer.attention.projections)
        attention: Attention | DeltaNet
        if isinstance(layer.attention, StoredDeltaNet):
            assert layer_config.delta_net
            attention = _delta_net(layer_config.delta_net, config.norm_eps, layer.attention, projections, loader)
        else:
            attention = _attention(config, layer.attention, projections, loader)
        layers.append(_layer(config, layer, attention, loader))
    return Decoder(
        config,
        embedding,
        tuple(layers),
        norm=_vector(stored.norm, loader),
        head=embedding if stored.head is stored.embedding else loader.matrix(stored.head),
        rotaries=_rotaries(config, torch_device),
    )


def build_drafter(stored: StoredDrafter, target: Decoder, loader: WeightLoader, torch_device: device) -> DFlash:
    config, layers, kv_projections = stored.config, [], []
    for layer in stored.layers:
        assert isinstance(layer.attention, StoredAttention)
        q, k, v, *gate = layer.attention.projections
        kv_projections.append(loader.stacked([k, v]))
        projections = loader.matrix(q), *kv_projections[-1], *map(loader.matrix, gate)
        layers.append(_layer(config, layer, _attention(config, layer.attention, projections, loader), loader))
    norm = _vector(stored.norm, loader)
    return DFlash(
        Decoder(config, target.embedding, tuple(layers), norm, target.head, _rotaries(config, torch_device)),
        {layer: _vector(norm, loader) for layer, norm in zip(stored.target_layers, stored.target_norms, strict=True)},
        loader.matrix(stored.fc),
        _vector(stored.context_norm, loader),
        tuple(kv_projections),
        stored.mask_token,
    )


def _rotaries(config: ModelConfig, torch_device: device) -> dict[Rope, Rotary]:
    return {rope: Rotary(rope, config.head_dim, torch_device) for rope in {layer.rope for layer in config.layers}}


def _attention(
    config: ModelConfig, stored: StoredAttention, projections: tuple[Matrix, ...], loader: WeightLoader
) -> Attention:
    norms = None
    if stored.q_norm and stored.k_norm:
        norms = HeadNorms(_vector(stored.q_norm, loader), _vector(stored.k_norm, loader), config.norm_eps)
    widths, output = tuple(matrix.rows for matrix in stored.projections), loader.matrix(stored.output)
    return Attention(projections, widths, norms, output, config.attention_scale, config.is_gate_sigmoid)


def _delta_net(
    sizes: DeltaNetConfig, eps: float, stored: StoredDeltaNet, projections: tuple[Matrix, ...], loader: WeightLoader
) -> DeltaNet:
    decay, dt_bias, norm = (_vector(vector, loader) for vector in (stored.decay, stored.dt_bias, stored.norm))
    weights = DeltaNetWeights(loader.floats(stored.conv), decay, dt_bias, norm, eps, sizes.is_tiled)
    layout = StateLayout(sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim)
    return DeltaNet(projections, weights, loader.matrix(stored.output), layout)


def _layer(config: ModelConfig, stored: StoredLayer, attention: Attention | DeltaNet, loader: WeightLoader) -> Layer:
    router = None
    if stored.router:
        router = Router(
            loader.floats(stored.router),
            _vector(stored.router_bias, loader) if stored.router_bias else None,
            config.top_k,
            config.scoring is Scoring.SOFTMAX,
            config.router_softcap,
            config.routed_scale,
        )
    return Layer(
        attention_norm=_vector(stored.attention_norm, loader),
        attention=attention,
        ffn_norm=_vector(stored.ffn_norm, loader),
        ffn=loader.ffn(stored.ffn) if stored.ffn else None,
        router=router,
        ffn_gate=_vector(stored.ffn_gate, loader) if stored.ffn_gate else None,
    )


def _vector(stored: StoredMatrix, loader: WeightLoader) -> Tensor:
    return loader.floats(stored)[0]
