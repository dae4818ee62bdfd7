"""Builds the decoder and its drafter from a checkpoint's tensors."""

from torch import Tensor, device

from tidegate.checkpoint.config import ModelConfig, Rope, Scoring
from tidegate.checkpoint.stored import StoredAttention, StoredDrafter, StoredLayer, StoredMatrix, StoredModel
from tidegate.kernels.operands import HeadNorms, Matrix, Router
from tidegate.memory.weight_loader import WeightLoader
from tidegate.models.decoder import Attention, Decoder, Layer
from tidegate.models.dflash import DFlash
from tidegate.models.rope import Rotary


def build_decoder(stored: StoredModel, loader: WeightLoader, torch_device: device) -> Decoder:
    """Only reserves the weights' memory. They hold their values once the loader has run."""
    config = stored.config
    embedding = loader.matrix(stored.embedding)
    return Decoder(
        config,
        embedding,
        tuple(_layer(config, layer, loader.stacked(layer.attention.projections), loader) for layer in stored.layers),
        norm=_vector(stored.norm, loader),
        head=embedding if stored.head is stored.embedding else loader.matrix(stored.head),
        rotaries=_rotaries(config, torch_device),
    )


def build_drafter(stored: StoredDrafter, target: Decoder, loader: WeightLoader, torch_device: device) -> DFlash:
    config, layers, kv_projections = stored.config, [], []
    for layer in stored.layers:
        q, k, v, *gate = layer.attention.projections
        kv_projections.append(loader.stacked([k, v]))
        layers.append(_layer(config, layer, (loader.matrix(q), *kv_projections[-1], *map(loader.matrix, gate)), loader))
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


def _layer(config: ModelConfig, stored: StoredLayer, matrices: tuple[Matrix, ...], loader: WeightLoader) -> Layer:
    norms = router = None
    weights = stored.attention
    assert isinstance(weights, StoredAttention)
    if weights.q_norm and weights.k_norm:
        norms = HeadNorms(_vector(weights.q_norm, loader), _vector(weights.k_norm, loader), config.norm_eps)
    if stored.router:
        router = Router(
            loader.floats(stored.router),
            _vector(stored.router_bias, loader) if stored.router_bias else None,
            config.top_k,
            config.scoring is Scoring.SOFTMAX,
            config.router_softcap,
            config.routed_scale,
        )
    widths = tuple(matrix.rows for matrix in weights.projections)
    attention = Attention(matrices, widths, norms, loader.matrix(weights.output), config.attention_scale)
    ffn = loader.ffn(stored.ffn) if stored.ffn else None
    return Layer(_vector(stored.attention_norm, loader), attention, _vector(stored.ffn_norm, loader), ffn, router)


def _vector(stored: StoredMatrix, loader: WeightLoader) -> Tensor:
    return loader.floats(stored)[0]
