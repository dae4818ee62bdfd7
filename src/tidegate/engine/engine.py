"""The engine's loop: receive requests, schedule a batch, run it, and process the last batch's output."""

from collections.abc import Callable
from dataclasses import dataclass

from tidegate.engine.messages import Event, Request, Stats
from tidegate.engine.output_processor import InFlightBatch, OutputProcessor
from tidegate.engine.rank import Rank
from tidegate.engine.runner import Runner
from tidegate.engine.sampling.constraints import Matchers, TokenMatcher, fail_slow_matcher
from tidegate.engine.sampling.grammar_queue import GrammarQueue
from tidegate.engine.sampling.sampler import Sampler
from tidegate.engine.scheduler import Scheduler
from tidegate.engine.scoring import Scores
from tidegate.engine.sequence import Batch, Sequence
from tidegate.engine.sleep import Sleeper
from tidegate.engine.speculative.speculation import Speculation
from tidegate.kernels.device import Download
from tidegate.kvcache.page_pool import PagePool
from tidegate.memory.guard import trim_heap
from tidegate.moe.experts import RoutedExperts
from tidegate.planning.plan import Plan


@dataclass
class Engine:
    """Only one thread may use it at a time. A thread that takes over from another calls `bind_thread` first."""

    plan: Plan
    scheduler: Scheduler
    pages: PagePool
    runner: Runner
    sampler: Sampler
    experts: RoutedExperts
    matchers: Matchers
    speculation: Speculation | None
    rank: Rank
    sleeper: Sleeper
    overlaps: bool  # whether the host schedules a batch while the device still computes the last one
    bind_thread: Callable[[], None]
    close_backend: Callable[[], None]
    shrink_host_cache: Callable[[], None]  # frees the RAM of experts that can be read from disk again

    def __post_init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}  # the waiting and the running ones, by request id
        self._grammars = GrammarQueue(self.matchers, self.rank)
        self._outputs = OutputProcessor(self.scheduler, self.sampler, self._sequences)
        self._in_flight: InFlightBatch | None = None
        self.matchers.wait_for_tokenizer()

    @property
    def context(self) -> int:
        return self.plan.context

    @property
    def vocab(self) -> int:
        return self.plan.footprint.model.config.vocab

    @property
    def max_sequences(self) -> int:
        return self.plan.max_sequences

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._grammars or self._in_flight or self.pages.has_unsaved)

    def submit(self, request: Request) -> None:
        """Wakes the engine if it sleeps."""
        self.wake_up()
        assert request.prompt and 0 < request.max_tokens <= self.context - len(request.prompt)
        if request.constraints and request.constraints.grammar is not None:
            self._grammars.add(request)
        else:
            self._enqueue(request, self.matchers.start(request) if request.constraints else None)

    def cancel(self, request_id: int) -> None:
        """Ends a request, which then gets no more events. An unknown id is ignored."""
        self._grammars.cancel(request_id)
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)
        if not self._in_flight:
            self.scheduler.release_stopping()

    def step(self) -> list[Event]:
        """Launches the next batch and then reads the last one's tokens, so that the GPU never waits for the host."""
        events = self._receive()
        batch = self._schedule()
        drafts, scores = self._run(batch) if batch else (None, [])
        events += self._process_output()
        if batch:
            self._sample(batch, drafts, scores)  # only now, because a grammar's next mask depends on the last token
            if drafts or not self.overlaps:  # nothing can overlap with this batch, so its tokens need not wait
                events += self._process_output()
        return events

    def release_memory(self) -> None:
        """Returns to the system the memory that only caches hold. It is called between steps."""
        self.pages.release_memory()
        self.shrink_host_cache()
        trim_heap()

    def sleep(self) -> None:
        """Frees the device's memory, or raises `TidegateError` if it may not. Every request must have ended."""
        assert not (self._sequences or self._grammars)
        while self.busy:
            self.step()
        self.sleeper.sleep()

    def wake_up(self) -> None:
        self.sleeper.wake_up()

    def close(self) -> None:
        for request_id in [*self._sequences, *self._grammars.request_ids]:
            self.cancel(request_id)
        self.scheduler.release_stopping()
        while self.pages.has_unsaved:
            self.pages.save_one()
        self.close_backend()

    def stats(self, may_lag: bool = False) -> Stats:
        """Waits for the GPU. With `may_lag` it does not, and the GPU's figures may be those of the previous call."""
        residency = self.sleeper.residency(may_lag and self._in_flight is not None)
        plan, has_gpu = self.plan, self.plan.machine.gpu_bytes is not None
        device_bytes = plan.footprint.non_expert_bytes + plan.resident_bytes + plan.pool_bytes
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self._grammars),
            preemptions=self.scheduler.preemptions,
            pages_in_use=self.pages.pages_in_use,
            non_expert_bytes=0 if self.sleeper.is_sleeping else self.plan.footprint.non_expert_bytes,
            kv_bytes=self.pages.device_bytes,
            expert_bytes=residency.nbytes,
            resident_experts=residency.layers,
            expert_hits=residency.hits,
            expert_fetches=residency.fetches,
            experts_on_cpu=residency.on_cpu,
            gpus=int(has_gpu),
            vram_bytes=0 if plan.machine.has_one_memory else device_bytes,
            host_expert_bytes=residency.host_bytes if has_gpu else 0,
            host_kv_bytes=self.pages.host_bytes,
            disk_expert_bytes=residency.disk_bytes,
            disk_kv_bytes=self.pages.disk_bytes,
        )

    def _enqueue(self, request: Request, matcher: TokenMatcher | None) -> None:
        parent = None if request.parent is None else self._sequences.get(request.parent)
        self._sequences[request.id] = Sequence(request, matcher, parent)
        self.scheduler.waiting.append(self._sequences[request.id])

    def _receive(self) -> list[Event]:
        """Queues the requests whose grammars have compiled, and returns the failures of those whose grammars cannot."""
        if not self._grammars:
            return []
        compiled, failures = self._grammars.take_finished(may_wait=not self._sequences)
        for request, matcher in compiled:
            self._enqueue(request, matcher)
        return failures

    def _schedule(self) -> Batch | None:
        """Returns None if there is nothing to run, or if the batch in flight has to finish first."""
        has_prefill_work = self.scheduler.has_prefill_work
        draft_lengths = {}
        if self.speculation and not has_prefill_work:
            draft_lengths = self.speculation.lengths(self.scheduler.running)
        # A prefill occupies the host, so it would delay the tokens in flight, and drafts continue from those tokens.
        # A prompt chunk must be confirmed before the next plan frees its window pages, or they could not be cached.
        if self._in_flight and (has_prefill_work or draft_lengths or self._in_flight.batch.has_prefill_chunk):
            return None
        batch = self.scheduler.plan(draft_lengths)
        if batch.spans:
            return batch
        if self.pages.has_unsaved and not self._sequences and not self._in_flight:
            self.pages.save_one()  # an idle engine writes its prefix cache to disk, one page in each step
        return None

    def _run(self, batch: Batch) -> tuple[Download | None, list[Scores]]:
        """Launches the drafter and the forward pass. Returns the downloads of the drafts and of the prompts' scores."""
        drafts = None
        if self.speculation and batch.has_drafts:
            self.speculation.drafter.propose(batch)
            drafts = self.runner.download_next_tokens()
        if batch.scores_prompts:
            return drafts, self.runner.forward_and_score(batch)
        self.runner.forward(batch)
        return drafts, []

    def _sample(self, batch: Batch, drafts: Download | None, scores: list[Scores]) -> None:
        """Launches the sampler, after which the batch is in flight."""
        for sequence in batch.admitted:
            self.sampler.admit(sequence)
        spans = batch.sampling
        samples = self.sampler.sample(spans, drafts) if spans else None
        fail_slow_matcher([span.sequence.matcher for span in spans if span.sequence.matcher], self.rank)
        self._in_flight = InFlightBatch(batch, samples, drafts, scores)

    def _process_output(self) -> list[Event]:
        """Waits for the batch in flight, if there is one, and gives its tokens to their sequences."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return []
        if in_flight.samples:
            tokens = in_flight.samples.tokens().tolist()
        else:
            tokens = []
            self.runner.wait()
        self.experts.check()  # raises if the CPU failed to compute the experts that the batch handed to it
        if in_flight.drafts and self.runner.has_recurrent_state:
            self.runner.accept_drafts(in_flight.batch, in_flight.accepted_drafts(tokens))
        events, results = self._outputs.process(in_flight, tokens)
        if self.speculation:
            self.speculation.learn(in_flight.batch, results, self.rank.clock())
        return events
