"""Turns a finished batch's sampled tokens into progress of its sequences, and into events for their requests."""

from dataclasses import dataclass

from tidegate.engine.messages import Drafted, Event, Failed, Finish, Invalid, Prefilled, Token
from tidegate.engine.sampling.sampler import NOT_FINITE, Sampler, Samples, drafts_of
from tidegate.engine.scheduler import Scheduler
from tidegate.engine.scoring import Scores
from tidegate.engine.sequence import Batch, Sequence, Span
from tidegate.engine.speculative.draft_length import DraftResult
from tidegate.kernels.device import Download

NOT_FINITE_REASON = (
    "The model's logits were not finite (NaN or infinity), so this request was stopped. "
    "If it happens again, the model's files may be damaged; download them again, or report it."
)


@dataclass(frozen=True)
class InFlightBatch:
    """A batch that has been launched on the device, and whose tokens the host has not read yet."""

    batch: Batch
    samples: Samples | None  # None if the batch holds only unfinished prompts
    drafts: Download | None  # of `Runner.next_tokens`, if the batch has drafts
    scores: list[Scores]

    def kept_tokens(self, span: Span, tokens: list[int], first_row: int) -> list[int]:
        """Returns the span's accepted drafts, and the token after them. `tokens` has one for each sampled row."""
        sampled = tokens[first_row : first_row + 1 + span.drafts]
        if not span.drafts:
            return sampled
        return verified(sampled, drafts_of(span, self.drafts), span.sequence.request.stop_tokens)

    def accepted_drafts(self, tokens: list[int]) -> list[int]:
        """Returns how many drafts each of the batch's spans has accepted."""
        counts, row = [], 0
        for span in self.batch.spans:
            counts.append(len(self.kept_tokens(span, tokens, row)) - 1 if span.drafts else 0)
            row += len(span.sampled_positions)
        return counts


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, sampler: Sampler, sequences: dict[int, Sequence]) -> None:
        """`sequences` is the engine's own table, by request id. A sequence is taken out of it when it ends."""
        self._scheduler, self._sampler, self._sequences = scheduler, sampler, sequences

    def process(self, in_flight: InFlightBatch, tokens: list[int]) -> tuple[list[Event], list[DraftResult]]:
        """`tokens` has one token for each sampled row. Returns the events, and how each sequence's drafts fared."""
        events: list[Event] = [
            scores.event() or self._fail_not_finite(scores.sequence)
            for scores in in_flight.scores
            if not scores.sequence.is_finished
        ]
        for span in in_flight.batch.spans:
            sequence = span.sequence
            if not span.samples:
                self._scheduler.confirm(sequence, span.start, span.end)
            if not sequence.is_finished and not sequence.output_length:
                events.append(Prefilled(sequence.request.id, sequence.cached, span.end - span.drafts))
        if self._scheduler.stopping:
            self._release_stopping(in_flight.batch, tokens)

        results, row = [], 0
        for span in in_flight.batch.sampling:
            if not span.sequence.is_finished:
                kept = in_flight.kept_tokens(span, tokens, row)
                results.append(DraftResult(span.drafts, len(kept) - 1))
                events += self._commit(span, kept, in_flight, row)
            row += 1 + span.drafts
        return events, results

    def _release_stopping(self, batch: Batch, tokens: list[int]) -> None:
        """Confirms the step of each sequence that ended while it ran, so that its recurrent state can be cached."""
        row = 0
        for span in batch.sampling:
            if span.sequence.is_finished and tokens[row] != NOT_FINITE:
                self._scheduler.confirm(span.sequence, span.start, span.end - span.drafts)
            row += 1 + span.drafts
        self._scheduler.release_stopping()

    def _commit(self, span: Span, tokens: list[int], in_flight: InFlightBatch, first_row: int) -> list[Event]:
        """Adds the verified tokens to the span's sequence, or fails its request.

        The keys and values of rejected drafts need no rollback, since they are overwritten before anything reads them.
        """
        assert in_flight.samples
        sequence, accepted = span.sequence, len(tokens) - 1
        if tokens[-1] == NOT_FINITE:
            return [self._fail_not_finite(sequence)]
        sequence.computed += accepted
        self._scheduler.confirm(sequence, span.start, span.end - span.drafts + accepted)
        if sequence.matcher and (failure := sequence.matcher.failure):
            self._remove(sequence)
            return [Invalid(sequence.request.id, failure)]
        sequence.pending += accepted
        if in_flight.drafts:
            self._sampler.count(span, tokens)
        events: list[Event] = [Drafted(sequence.request.id, span.drafts, accepted)] if span.drafts else []
        for row, token in enumerate(tokens, first_row):
            events.append(self._append(sequence, token, in_flight.samples, row))
        return events

    def _append(self, sequence: Sequence, token: int, samples: Samples, row: int) -> Token:
        """Adds one token to the sequence, ends the sequence if it was the last, and returns the token's event."""
        request = sequence.request
        sequence.tokens.append(token)
        sequence.pending -= 1
        finish = None
        if token in request.stop_tokens or sequence.output_length == request.max_tokens:
            finish = Finish.STOP if token in request.stop_tokens else Finish.LENGTH
            self._remove(sequence)
        elif sequence.matcher:
            sequence.matcher.advance(token)
        if request.logprobs is None:
            return Token(request.id, token, finish)
        assert samples.logprobs and samples.top_ids
        logprob, *top_logprobs = samples.logprobs()[row].tolist()
        alternatives = tuple(zip(samples.top_ids()[row].tolist(), top_logprobs, strict=True))
        return Token(request.id, token, finish, logprob, alternatives[: request.logprobs])

    def _fail_not_finite(self, sequence: Sequence) -> Failed:
        self._remove(sequence)
        self._scheduler.invalidate_pages(sequence)
        return Failed(sequence.request.id, NOT_FINITE_REASON)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)


def verified(sampled: list[int], drafts: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """Returns the sampled tokens, up to and including the first that differs from its draft or ends the reply."""
    count = 0
    while count < len(drafts) and sampled[count] == drafts[count] and sampled[count] not in stop_tokens:
        count += 1
    return sampled[: count + 1]
