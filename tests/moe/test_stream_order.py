"""The emulator runs each kernel at once, so a missing wait between streams changes no result there. This finds one."""

from contextlib import contextmanager

from tests.support.emulator import EmulatedGpu
from tests.support.engines import engine_for, prompt_of, replies
from tests.support.tiny import write_laguna
from tidegate.moe.offload.cpu_split import CpuSplit


class OrderingGpu(EmulatedGpu):
    """Tracks which fetches each stream has waited for. An event is the set of those that precede it."""

    def __init__(self):
        super().__init__()
        self.current, self.awaited = "main", {"main": frozenset()}
        self.fetches, self.dispatches, self.racing_matmuls = [], 0, []

    @contextmanager
    def stream(self, name, after):
        outer, self.current = self.current, name
        self.wait_event(after)
        yield
        self.current = outer

    def record_event(self):
        return self.awaited[self.current]

    def wait_event(self, event):
        self.awaited[self.current] = self.awaited.get(self.current, frozenset()) | (event or frozenset())

    def run_cuda(self, name, constants, *arguments, **options):
        self.dispatches += name == "dispatch"
        if name == "fetch":
            self.fetches.append((self.dispatches, len(self.fetches)))
            self.wait_event({self.fetches[-1]})
        if constants.get("ROUTED"):
            earlier_layers = {fetch for fetch in self.fetches if fetch[0] < self.dispatches}
            if earlier_layers - self.awaited[self.current]:
                self.racing_matmuls.append(self.dispatches)
        super().run_cuda(name, constants, *arguments, **options)


def test_no_expert_is_read_and_no_step_ends_before_a_prefetch_has_arrived(tmp_path, monkeypatch):
    gpu, model = OrderingGpu(), write_laguna(tmp_path, num_hidden_layers=4, num_experts=8)
    engine = engine_for(model, gpu, expert_cache_percent=63, cpu_share=0.5)
    monkeypatch.setattr(CpuSplit, "prefetch_seconds", lambda *prediction: 60)
    replies(engine, [prompt_of(40)], 1)
    assert len(gpu.fetches) > gpu.dispatches > 0, "nothing was prefetched"
    assert gpu.racing_matmuls == []
    assert gpu.awaited["main"] == set(gpu.fetches)
    engine.close()
