"""Looks up each weight of a model among a checkpoint's tensors, and refuses a missing or an unexpected tensor."""

from dataclasses import dataclass

from tidegate.checkpoint.config import DeltaNetConfig
from tidegate.checkpoint.formats.tensors import TensorTable
from tidegate.checkpoint.names import (
    DrafterNames,
    ExpertLayout,
    FusedExperts,
    SeparateExperts,
    StackedExperts,
    TensorNames,
)
from tidegate.checkpoint.spec import DrafterSpec, ModelSpec
from tidegate.checkpoint.stored import (
    StoredAttention,
    StoredDeltaNet,
    StoredDrafter,
    StoredFfn,
    StoredLayer,
    StoredMatrix,
    StoredModel,
)
from tidegate.checkpoint.transforms.elementwise import negative_exp, plus_one
from tidegate.checkpoint.transforms.slicing import deinterleave_rows
from tidegate.errors import TidegateError
from tidegate.kernels.layout import MAX_DRAFTS


def assemble(spec: ModelSpec, tensors: TensorTable, names: TensorNames) -> StoredModel:
    config = spec.config
    embedding = tensors.matrix(names.embedding, config.vocab, config.hidden)
    layers = _layers(spec, tensors, names)
    norm = _norm(tensors, names, names.norm, config.hidden)
    if spec.is_tied:
        head = embedding
        tensors.ignore(f"{names.head}.weight")  # Some tools save a copy of the embedding under this name.
    else:
        head = tensors.matrix(names.head, config.vocab, config.hidden)
    skipped = dict.fromkeys(part for prefix, part in spec.skipped.items() if tensors.ignore_under(prefix))
    tensors.refuse_leftovers()
    return StoredModel(config, embedding, layers, norm, head, skipped=tuple(skipped))


def assemble_drafter(spec: DrafterSpec, tensors: TensorTable, names: DrafterNames) -> StoredDrafter:
    hidden, target_count = spec.body.config.hidden, len(spec.target_layers)
    if "{index}" in names.target_norms:
        stems = [names.target_norms.format(index=index) for index in range(target_count)]
        target_norms = [tensors.vector(f"{stem}.weight", hidden) for stem in stems]
    else:
        target_norms = tensors.split_rows(names.target_norms, [1] * target_count, hidden)
    drafter = StoredDrafter(
        config=spec.body.config,
        target_layers=spec.target_layers,
        mask_token=spec.mask_token,
        max_drafts=min(spec.block_size - 1, MAX_DRAFTS),
        target_norms=tuple(target_norms),
        fc=tensors.matrix(names.fc, hidden, target_count * hidden),
        context_norm=tensors.vector(f"{names.context_norm}.weight", hidden),
        layers=_layers(spec.body, tensors, names.body),
        norm=tensors.vector(f"{names.body.norm}.weight", hidden),
    )
    tensors.refuse_leftovers()
    return drafter


def _layers(spec: ModelSpec, tensors: TensorTable, names: TensorNames) -> tuple[StoredLayer, ...]:
    return tuple(_LayerReader(spec, tensors, names, index).layer() for index in range(len(spec.layers)))


def _norm(tensors: TensorTable, names: TensorNames, stem: str, length: int) -> StoredMatrix:
    weight = tensors.vector(f"{stem}.weight", length)
    return plus_one(weight) if names.are_norms_zero_centred else weight


@dataclass(frozen=True)
class _LayerReader:
    spec: ModelSpec
    tensors: TensorTable
    names: TensorNames
    index: int

    def layer(self) -> StoredLayer:
        config, layer, names = self.spec.config, self.spec.layers[self.index], self.names
        hidden, delta_net = config.hidden, config.layers[self.index].delta_net
        ffn_stem = names.shared_expert if layer.expert_width else names.dense_ffn
        return StoredLayer(
            attention_norm=self.norm(names.attention_norm, hidden),
            attention=self.delta_net(delta_net) if delta_net else self.attention(),
            ffn_norm=self.norm(names.ffn_norm, hidden),
            ffn=self.ffn(ffn_stem, layer.ffn_width) if layer.ffn_width else None,
            router=self.router() if layer.expert_width else None,
            router_bias=self.router_bias() if layer.has_router_bias else None,
            experts=self.experts(layer.expert_width) if layer.expert_width else (),
            ffn_gate=self.shared_expert_gate() if layer.has_shared_expert_gate else None,
        )

    def attention(self) -> StoredAttention:
        config, layer, names = self.spec.config, self.spec.layers[self.index], self.names
        heads, gate = config.layers[self.index].heads, None
        for name in names.kv_scales:  # The 8-bit KV caches compute a scale for each vector instead.
            self.tensors.ignore(self.full_name(name))
        q, k, v = self.qkv(2 * heads if names.is_gate_in_q else heads)
        if names.is_gate_in_q:
            q, gate = deinterleave_rows(q, config.head_dim)
        elif layer.has_attention_gate:
            gate = self.attention_gate(heads)
        return StoredAttention(
            q=q,
            k=k,
            v=v,
            gate=gate,
            q_norm=self.norm(names.q_norm, config.head_dim) if layer.has_qk_norm else None,
            k_norm=self.norm(names.k_norm, config.head_dim) if layer.has_qk_norm else None,
            output=self.matrix(names.output, config.hidden, heads * config.head_dim),
        )

    def delta_net(self, sizes: DeltaNetConfig) -> StoredDeltaNet:
        names, hidden, heads = self.names.delta_net, self.spec.config.hidden, sizes.value_heads
        assert names, "a family with delta nets must name their tensors"
        values = heads * sizes.value_dim
        channels = 2 * sizes.key_heads * sizes.key_dim + values
        decay = self.tensors.vector(self.full_name(names.decay), heads)
        return StoredDeltaNet(
            qkv=self.matrix(names.qkv, channels, hidden),
            z=self.matrix(names.z, values, hidden),
            beta=self.matrix(names.beta, heads, hidden),
            alpha=self.matrix(names.alpha, heads, hidden),
            conv=self.tensors.small(self.full_name(f"{names.conv}.weight"), channels, sizes.conv_width),
            decay=negative_exp(decay) if names.is_decay_logarithm else decay,
            dt_bias=self.tensors.vector(self.full_name(names.dt_bias), heads),
            norm=self.tensors.vector(self.full_name(f"{names.norm}.weight"), sizes.value_dim),
            output=self.matrix(names.output, hidden, values),
        )

    def qkv(self, heads: int) -> list[StoredMatrix]:
        config, names = self.spec.config, self.names
        row_counts = [count * config.head_dim for count in (heads, config.kv_heads, config.kv_heads)]
        if names.qkv:
            return self.tensors.split_rows(self.full_name(names.qkv), row_counts, config.hidden)
        stems = names.q, names.k, names.v
        return [self.matrix(stem, rows, config.hidden) for stem, rows in zip(stems, row_counts, strict=True)]

    def attention_gate(self, heads: int) -> StoredMatrix:
        assert self.names.attention_gate, "a family with an attention gate must name its tensor"
        config, stem = self.spec.config, self.full_name(self.names.attention_gate)
        return self.tensors.matrix(stem, self.tensors.gate_rows(stem, heads, config.head_dim), config.hidden)

    def router(self) -> StoredMatrix:
        config = self.spec.config
        return self.tensors.floats(self.full_name(self.names.router), config.experts, config.hidden)

    def router_bias(self) -> StoredMatrix:
        assert self.names.router_bias, "a family with a router bias must name its tensor"
        return self.tensors.vector(self.full_name(self.names.router_bias), self.spec.config.experts)

    def shared_expert_gate(self) -> StoredMatrix:
        assert self.names.shared_expert_gate, "a family that gates its shared expert must name the gate's tensor"
        return self.tensors.small(self.full_name(f"{self.names.shared_expert_gate}.weight"), 1, self.spec.config.hidden)

    def experts(self, width: int) -> tuple[StoredFfn, ...]:
        count, hidden = self.spec.config.experts, self.spec.config.hidden
        # If no layout is there, reading the usual one reports its first tensor as missing.
        match next(filter(self.has_layout, self.names.experts), self.names.experts[0]):
            case SeparateExperts(stem):
                experts = tuple(self.ffn(stem.format(expert=expert, part="{part}"), width) for expert in range(count))
                self.refuse_mixed_formats(experts)
                return experts
            case StackedExperts(stem):
                gates = self.tensors.stack(self.full_name(stem.format(part="gate")), count, width, hidden)
                ups = self.tensors.stack(self.full_name(stem.format(part="up")), count, width, hidden)
                downs = self.tensors.stack(self.full_name(stem.format(part="down")), count, hidden, width)
            case FusedExperts(gate_up, down):
                halves = self.tensors.stack(self.full_name(gate_up), count, width, hidden, parts=2)
                gates, ups = halves[0::2], halves[1::2]
                downs = self.tensors.stack(self.full_name(down), count, hidden, width)
        return tuple(map(StoredFfn, gates, ups, downs))

    def has_layout(self, layout: ExpertLayout) -> bool:
        stem = layout.gate_up if isinstance(layout, FusedExperts) else layout.stem.format(expert=0, part="up")
        return self.tensors.has_weight(self.full_name(stem))

    def refuse_mixed_formats(self, experts: tuple[StoredFfn, ...]) -> None:
        if len({expert.layout for expert in experts}) > 1:
            raise TidegateError(
                f"{self.tensors.path}: the experts of layer {self.index} differ in format; "
                "use a checkpoint that quantises all of a layer's experts alike"
            )

    def ffn(self, stem: str, width: int) -> StoredFfn:
        hidden = self.spec.config.hidden
        return StoredFfn(
            gate=self.matrix(stem.format(part="gate"), width, hidden),
            up=self.matrix(stem.format(part="up"), width, hidden),
            down=self.matrix(stem.format(part="down"), hidden, width),
        )

    def matrix(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        return self.tensors.matrix(self.full_name(stem), rows, columns)

    def norm(self, stem: str, length: int) -> StoredMatrix:
        return _norm(self.tensors, self.names, self.full_name(stem), length)

    def full_name(self, name: str) -> str:
        return self.names.layer.format(index=self.index) + name
