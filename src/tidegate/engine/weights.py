"""Builds the decoder from a checkpoint's tensors."""

from torch import Tensor, device

from tidegate.checkpoint.config import ModelConfig, Scoring
from tidegate.checkpoint.stored import StoredLayer, StoredMatrix, StoredModel
from tidegate.kernels.operands import HeadNorms, Router
from tidegate.memory.footprint import projections
from tidegate.memory.loader import Loader
from tidegate.model.decoder import Attention, Decoder, Layer
from tidegate.model.rope import Rotary


def build_decoder(stored: StoredModel, loader: Loader, where: device) -> Decoder:
    """Its weights are there once the loader has run."""
    config = stored.config
    embedding = loader.matrix(stored.embedding)
    return Decoder(
        config,
        embedding,
        tuple(_layer(config, layer, loader) for layer in stored.layers),
        norm=_vector(stored.norm, loader),
        head=embedding if stored.head is stored.embedding else loader.matrix(stored.head),
        rotaries={rope: Rotary(rope, config.head_dim, where) for rope in {layer.rope for layer in config.layers}},
    )


def _layer(config: ModelConfig, stored: StoredLayer, loader: Loader) -> Layer:
    norms = router = None
    if stored.q_norm and stored.k_norm:
        norms = HeadNorms(_vector(stored.q_norm, loader), _vector(stored.k_norm, loader), config.norm_eps)
    if stored.router:
        router = Router(
            loader.floats(stored.router),
            _vector(stored.router_bias, loader) if stored.router_bias else None,
            config.top_k,
            config.scoring is Scoring.SOFTMAX,
            config.router_softcap,
            config.routed_scale,
        )
    parts = projections(stored)
    widths = tuple(part.rows for part in parts)
    attention = Attention(loader.stacked(parts), widths, norms, loader.matrix(stored.output), config.attention_scale)
    ffn = loader.ffn(stored.ffn) if stored.ffn else None
    return Layer(_vector(stored.attention_norm, loader), attention, _vector(stored.ffn_norm, loader), ffn, router)


def _vector(stored: StoredMatrix, loader: Loader) -> Tensor:
    return loader.floats(stored)[0]
