"""Turns a batch into tensors and runs the model on it.

A step of up to 512 rows on a GPU, or 32 on the CPU, replays a captured graph, whatever mix of decoding and prompts it
holds. A larger one takes the prefill path, which launches each kernel from Python.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tidegate.engine.graphs import Graphs, graph_rows
from tidegate.engine.rank import Rank
from tidegate.engine.recurrent_states import RecurrentStates
from tidegate.engine.sampling.top_k import argmax
from tidegate.engine.scoring import PromptScorer, Scores
from tidegate.engine.sequence import Batch
from tidegate.engine.settings import Settings
from tidegate.engine.step_inputs import (
    BLOCKS,
    COLUMN,
    IS_SAMPLED,
    KNOWN,
    MAX_DECODE_SPAN,
    POSITION,
    SAMPLED_ROW,
    SLOT,
    TOKEN,
    attention_blocks,
    graph_batch_rows,
    inputs_of,
    inputs_shape,
    prompt_rows,
)
from tidegate.kernels.delta_net import StateLayer
from tidegate.kernels.device import Device, Download
from tidegate.kernels.layout import (
    MAX_DECODE_GRAPH_ROWS,
    MAX_DRAFTS,
    MAX_GEMV_ROWS,
    PAGE_TOKENS,
    aligned,
)
from tidegate.kernels.operands import TRANSIENT, BatchRows, KvLayer
from tidegate.kernels.reference import Kernels
from tidegate.kvcache.page_tables import PageTables
from tidegate.memory.pool import SlabPool
from tidegate.models.decoder import Decoder, Experts
from tidegate.models.dflash import DFlash
from tidegate.moe.experts import RoutedExperts
from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import Plan


class Runner:
    def __init__(
        self,
        settings: Settings,
        rank: Rank,
        device: Device,
        ops: Kernels,
        model: Decoder,
        drafter: DFlash | None,
        experts: RoutedExperts,
        plan: Plan,
        slabs: SlabPool,
        pool: Tensor,
    ) -> None:
        self._rank, self._device, self._ops = rank, device, ops
        self._model, self._drafter, self._experts = model, drafter, experts
        self._plan, self._slabs, self._pool = plan, slabs, pool
        self.dispatcher = rank.make_dispatcher(experts, plan.footprint.model)
        self._spare_slot = plan.max_sequences  # no sequence has it, so dummy runs and padding may write to it
        slots = plan.max_sequences + 1
        self._tables = PageTables(device, plan, pool, slots)
        self._states = RecurrentStates(device, plan, pool) if plan.footprint.state_bytes else None
        self._caches: list[KvLayer | StateLayer] = list(self._tables.layers)  # what each layer of the model keeps
        for index, layer in self._states.layers.items() if self._states else ():
            self._caches.insert(index, layer)
        sampled_rows = max(plan.max_sequences, MAX_DECODE_GRAPH_ROWS)
        self.logits = device.zeros(torch.float32, sampled_rows, model.config.vocab)
        self.next_tokens = device.zeros(torch.int64, slots, MAX_DRAFTS + 2)  # a slot's last token, then its drafts
        self._graph_inputs = cache(lambda rows: device.zeros(torch.int64, *inputs_shape(rows)))
        self._graph_hidden: dict[int, Tensor] = {}  # where each graph leaves its final hidden states
        # The graphs' workspace starts with a KV page for their padding rows, and the transient pages of their prompts.
        page_bytes, max_rows = aligned(plan.footprint.kv_layout.nbytes), plan.machine.max_graph_rows
        sections = [page_bytes, page_bytes * (1 + pages_for(max_rows))]
        _, self._graph_pages, self._graph_workspace = pool[plan.pool_bytes :].tensor_split(sections)
        for table in (self._tables.global_table, self._tables.window_table):
            table.write(self._spare_slot, 0, [plan.pool_bytes + TRANSIENT])
        self._model_graphs = Graphs(device, self._run_graph, settings.graphs)
        self._draft_graphs = Graphs(device, self._draft, settings.graphs)
        self._accept_graphs = Graphs(device, self._accept_drafts, settings.graphs)

    @property
    def has_recurrent_state(self) -> bool:
        return self._states is not None

    @property
    def decoders(self) -> list[Decoder]:
        """The model's decoder, and the drafter's if there is one."""
        return [self._model, *([self._drafter.decoder] if self._drafter else [])]

    def forward(self, batch: Batch) -> None:
        """Writes `logits`. On a GPU it returns before the work is done."""
        rows = self.dispatcher.begin_step(batch.rows, prompt_rows(batch))
        if rows > self._plan.machine.max_graph_rows:
            inputs, hidden = self._prefill(batch)
        else:
            rows = graph_rows(self._device, rows)
            inputs = self._prepare_graph_inputs(batch, rows)
            if self._drafter and not batch.has_drafts and rows <= MAX_DECODE_GRAPH_ROWS:
                # Looking the drafter's graph up captures it during the warm-up, so that no request waits for that.
                self._draft_graphs[rows]
            self._replay(batch, rows)
            if rows <= MAX_DECODE_GRAPH_ROWS:
                return
            hidden = self._graph_hidden[rows]
        if sampled := sum(len(span.sampled_positions) for span in batch.spans):
            self._compute_logits(hidden[inputs[SAMPLED_ROW, :sampled]])

    def wait(self) -> None:
        """Waits until the device has finished the steps that it was given."""
        self.download_next_tokens()()

    def draft(self, batch: Batch) -> None:
        """Runs the drafter before `forward`. It writes the drafts to `next_tokens`, and every row's `logits`."""
        rows = graph_rows(self._device, batch.rows)
        self._prepare_graph_inputs(batch, rows)
        self._draft_graphs[rows]()

    def accept_drafts(self, batch: Batch, accepted: list[int]) -> None:
        """Advances the recurrent states over each span's accepted drafts. Call it before the next step runs."""
        assert self._states
        graph = self._accept_graphs[MAX_DECODE_GRAPH_ROWS]
        if any(accepted):
            self._states.prepare_accepted(batch, accepted)
            graph()

    def dummy_run(self, rows: int) -> None:
        """Runs a step of nothing but padding, so that an idle replica still takes part in the collectives.

        It replays the whole graph, because NCCL requires all ranks to launch the graph that they captured together.
        """
        self._prepare_graph_inputs(Batch([], []), rows)
        self._replay(Batch([], []), rows)

    def reserve_workspace(self, rows: int) -> None:
        """Extends the workspace into the pool for a prefill step, and moves the cached experts out of its way."""
        start = self._slabs.set_workspace(self._plan.borrowed_workspace_bytes(rows))
        self._ops.workspace.move_to(self._pool[start:])
        self._experts.sync_with_pool()

    def forward_and_score(self, batch: Batch) -> list[Scores]:
        """Does what `forward` does, for a batch that also scores prompts. Such a step never runs as a graph."""
        self.dispatcher.begin_step(batch.rows, prompt_rows(batch), is_eager=True)
        inputs, hidden = self._prefill(batch, reads_all_rows=True)
        scores = PromptScorer(self._device, self._rank, self._compute_logits).score(batch, hidden)
        if sampled := len(batch.sampling):
            self._compute_logits(hidden[inputs[SAMPLED_ROW, :sampled]])
        return scores

    def download_next_tokens(self) -> Download:
        return self._device.download(self.next_tokens)

    def logits_of_every_row(self, batch: Batch) -> Iterator[Tensor]:
        """Runs the batch in place of `forward`, and yields all of its logits on the CPU, a few rows at a time."""
        self.dispatcher.begin_step(batch.rows, range(batch.rows))
        _, all_hidden = self._prefill(batch, reads_all_rows=True)
        for hidden in all_hidden.split(MAX_GEMV_ROWS):
            self._compute_logits(hidden)
            yield self.logits[: len(hidden)].to("cpu", copy=True)

    def _prepare_graph_inputs(self, batch: Batch, rows: int) -> Tensor:
        self._slabs.set_workspace(0)  # graphs have a workspace of their own, so the pool's goes back to the experts
        self._experts.sync_with_pool()
        self._ops.workspace.move_to(self._graph_pages)
        self._write_page_tables(batch)
        inputs = self._graph_inputs(rows)
        max_decode_span = rows if rows <= MAX_DECODE_GRAPH_ROWS else MAX_DECODE_SPAN
        self._device.upload(inputs_of(batch, rows, self._spare_slot, max_decode_span), inputs)
        return inputs

    def _replay(self, batch: Batch, rows: int) -> None:
        graph = self._model_graphs[rows]  # A capture may run the step, so the graph gets its segments only after that.
        if self._states:
            self._states.prepare_graph(batch, rows)
        graph()

    def _accept_drafts(self, count: int) -> None:
        """Is the work that the graph of `accept_drafts` captures."""
        assert self._states
        self._ops.workspace.move_to(self._graph_workspace)
        self._model.accept_drafts(self._ops, count, self._states.accepted_segments.tensor, self._caches)

    def _draft(self, count: int) -> None:
        """Is the work that a draft graph captures."""
        assert self._drafter
        self._ops.workspace.move_to(self._graph_workspace)
        inputs, logits = self._graph_inputs(count)[:, :count], self.logits[:count]
        rows = graph_batch_rows(inputs)
        is_draft = inputs[COLUMN] > 0
        self._drafter.predict(self._ops, inputs[TOKEN], is_draft, rows, self._tables.drafter_layers, logits)
        drafts = self._rank.broadcast(argmax(logits))
        self.next_tokens[inputs[SLOT], torch.where(is_draft, inputs[COLUMN], KNOWN)] = drafts

    def _run_graph(self, count: int) -> None:
        """Is the work that a graph of the model captures. In a large one, few of the rows may need logits."""
        self._ops.workspace.move_to(self._graph_workspace)
        inputs = self._graph_inputs(count)[:, :count]
        rows = graph_batch_rows(inputs)
        if self._states:
            rows = replace(rows, segments=self._states.graph_segments(count).tensor)
        hidden = self._graph_hidden[count] = self._run_model(
            inputs, rows, self.dispatcher.for_graph, reads_all_rows=count <= MAX_DECODE_GRAPH_ROWS
        )
        if count <= MAX_DECODE_GRAPH_ROWS:
            self._compute_logits(hidden[inputs[SAMPLED_ROW]])
        self._ops.join_side_stream()

    def _prefill(self, batch: Batch, reads_all_rows: bool = False) -> tuple[Tensor, Tensor]:
        """Runs a step without a graph, and returns its inputs and its final hidden states."""
        self.reserve_workspace(self.dispatcher.workspace_rows(batch.rows))
        experts = self.dispatcher.for_prefill(batch.rows)
        self._write_page_tables(batch)
        inputs = self._device.tensor(inputs_of(batch, batch.rows, self._spare_slot, max_decode_span=1))[:, : batch.rows]
        blocks, decode_rows = attention_blocks(batch.spans, max_decode_span=1)
        block_table = inputs[BLOCKS, : len(blocks)].view(-1, 2) if blocks else None
        segments = self._states.prepare_prefill(batch) if self._states else None
        rows = BatchRows(inputs[POSITION], inputs[SLOT], decode_rows, block_table, segments=segments)
        hidden = self._run_model(inputs, rows, experts, reads_all_rows)
        self._ops.join_side_stream()
        return inputs, hidden

    def _run_model(self, inputs: Tensor, rows: BatchRows, experts: Experts, reads_all_rows: bool) -> Tensor:
        """The drafter's KV cache is written on the side stream, beside the output head. The caller must join it."""
        tokens = torch.where(inputs[COLUMN] == KNOWN, inputs[TOKEN], self.next_tokens[inputs[SLOT], inputs[COLUMN]])
        taps = self._drafter.taps() if self._drafter else None
        is_unread = None if reads_all_rows else inputs[IS_SAMPLED] == 0
        hidden = self._model(self._ops, tokens, rows, self._caches, experts, taps, is_unread)
        if self._drafter and taps:
            with self._ops.side_stream():
                self._drafter.write_context_kv(self._ops, taps, rows, self._tables.drafter_layers)
        return hidden

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.logits[: len(hidden)]
        self._model.logits(self._ops, hidden, logits)
        return logits

    def _write_page_tables(self, batch: Batch) -> None:
        admitted = set(batch.admitted)
        for sequence in batch.admitted:
            assert sequence.slot is not None
            self._tables.global_table.write(sequence.slot, 0, sequence.kv.global_pages)
        window = self._model.config.window
        for span in batch.spans:
            if span.count == 1 and span.start % PAGE_TOKENS and span.sequence not in admitted:
                continue  # The sequence's last step wrote the entries of the same pages.
            first, end = span.start // PAGE_TOKENS, pages_for(span.end)
            self._tables.global_table.write(span.slot, first, span.sequence.kv.global_pages[first:end])
            if window:
                held = span.sequence.kv.window_pages
                first = max(span.start - window + 1, 0) // PAGE_TOKENS
                transient = self._transient_pages(sum(index not in held for index in range(first, end)))
                entries = [held[index] if index in held else next(transient) for index in range(first, end)]
                self._tables.window_table.write(span.slot, first, entries)

    def _transient_pages(self, count: int) -> Iterator[int]:
        """Yields table entries of pages in the workspace, for positions that leave the window within this step."""
        page_bytes = aligned(self._plan.footprint.kv_layout.nbytes)
        start = self._ops.workspace.take(torch.uint8, count * page_bytes).data_ptr() - self._pool.data_ptr()
        yield from range(start + TRANSIENT, start + count * page_bytes, page_bytes)
