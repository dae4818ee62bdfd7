"""Lays a batch out as the integers that the model's kernels read. They are one array, so that one upload sends them."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tidegate.engine.sequence import Batch, Span
from tidegate.kernels.layout import MAX_DECODE_GRAPH_ROWS
from tidegate.kernels.operands import PREFILL_BLOCK_ROWS, BatchRows

# The array is [INPUT_FIELDS, rows]. A token that the host has not read yet is taken on the device, from
# `next_tokens[SLOT, COLUMN]`. SAMPLED_ROW lists the rows that need logits, and IS_SAMPLED marks them. BLOCKS lists the
# blocks of prefill attention, each as its first row and its length. Its last row has the number of decode rows.
INPUT_FIELDS = 7
TOKEN, COLUMN, POSITION, SLOT, SAMPLED_ROW, IS_SAMPLED, BLOCKS = range(INPUT_FIELDS)
KNOWN = -1  # the COLUMN of a token that the host knows; as an index it is a spare column, which takes unwanted writes

# In a graph, a span of up to this many rows attends row by row, which bounds the number of blocks.
MAX_DECODE_SPAN = 16
# The first tokens of a reply tend to use the same experts as so many of the prompt's last tokens.
KEPT_PROMPT_TOKENS = 8


def inputs_shape(rows: int) -> tuple[int, int]:
    """An even width keeps each field on a 16-byte boundary. Triton would compile again for one that is not."""
    return INPUT_FIELDS, rows + rows % 2


def inputs_of(batch: Batch, rows: int, spare_slot: int, max_decode_span: int) -> NDArray[np.int64]:
    """Returns the inputs of `rows` rows. Those past the batch's are padding, at position 0 of the spare slot."""
    inputs = np.zeros(inputs_shape(rows), np.int64)
    inputs[COLUMN], inputs[SLOT] = KNOWN, spare_slot
    tokens: list[int] = []
    sampled_rows: list[int] = []
    for span in batch.spans:
        known = span.sequence.tokens[span.start : span.end]
        sampled = len(span.sampled_positions)  # These are the sequence's last token, and then each draft.
        tokens += known
        for column in range(sampled - (span.count - len(known)), sampled):
            inputs[COLUMN, len(tokens)] = column
            tokens.append(0)
        sampled_rows += range(len(tokens) - sampled, len(tokens))
    spans = np.array([(span.start, span.slot, span.count) for span in batch.spans], np.int64)
    starts, slots, counts = spans.reshape(-1, 3).T
    positions = np.arange(len(tokens)) + (starts + counts - counts.cumsum()).repeat(counts)
    inputs[POSITION, : len(tokens)], inputs[SLOT, : len(tokens)] = positions, slots.repeat(counts)
    blocks, decode_rows = attention_blocks(batch.spans, max_decode_span)
    inputs[BLOCKS, rows - 1] = decode_rows  # Only graphs read this, and their blocks never reach it.
    for field, values in (TOKEN, tokens), (SAMPLED_ROW, sampled_rows), (BLOCKS, blocks):
        inputs[field, : len(values)] = values
    inputs[IS_SAMPLED, sampled_rows] = 1
    return inputs


def attention_blocks(spans: list[Span], max_decode_span: int) -> tuple[list[int], int]:
    """Returns the first row and length of each block of prefill attention, and the number of rows before the blocks."""
    row = decode_rows = sum(span.count for span in spans if span.count <= max_decode_span)
    blocks = []
    for span in spans:
        if span.count > max_decode_span:
            for offset in range(0, span.count, PREFILL_BLOCK_ROWS):
                blocks += [row + offset, min(span.count - offset, PREFILL_BLOCK_ROWS)]
            row += span.count
    return blocks, decode_rows


def graph_batch_rows(inputs: Tensor) -> BatchRows:
    """Describes the rows of a graph, for every batch that it may run."""
    rows = inputs.shape[1]
    if rows <= MAX_DECODE_GRAPH_ROWS:
        return BatchRows(inputs[POSITION], inputs[SLOT], rows, None)
    blocks = inputs[BLOCKS, : 2 * (rows // MAX_DECODE_SPAN)].view(-1, 2)
    return BatchRows(inputs[POSITION], inputs[SLOT], rows, blocks, inputs[BLOCKS, -1:])


def prompt_rows(batch: Batch) -> range:
    """Returns the rows whose experts are not worth keeping in a cache. A few rows are all treated as decoding."""
    if (rows := batch.rows) <= MAX_DECODE_GRAPH_ROWS:
        return range(0)
    begin = sum(span.count for span in batch.spans if span.count <= KEPT_PROMPT_TOKENS)
    return range(begin, rows - KEPT_PROMPT_TOKENS) if begin < rows else range(0)
