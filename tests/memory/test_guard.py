"""Available memory, and what is done as it runs out. No test takes any."""

import mmap
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.engines import engine_for, prompt_of, replies
from tests.support.refusals import refused
from tests.support.serving import eventually, serving, user, write_chat_model
from tests.support.tiny import write_laguna
from tidegate.cli.commands import guard
from tidegate.kvcache.tier import PageHash, PageKind
from tidegate.memory.guard import MemoryGuard, Pressure
from tidegate.memory.host import HostMemory

GIB = 2**30
PRESSURED = [str(Path(__file__).parents[1] / "support" / "pressured.py")]


def machine(root, version, available_gib, levels, mount_root="/"):
    """A machine of 128 GiB. `levels` gives each cgroup's limit, anonymous memory, tmpfs and page cache, in GiB."""
    mount, proc = root / "cgroup", root / "proc"
    (proc / "self").mkdir(parents=True)
    (proc / "meminfo").write_text(f"MemTotal: {128 * 2**20} kB\nMemAvailable: {available_gib * 2**20} kB\n")
    (proc / "self/cgroup").write_text("5:cpu,cpuacct:/\n4:memory:/pod/box\n0::/\n" if version == 1 else "0::/pod/box\n")
    kind = "cgroup cgroup rw,memory" if version == 1 else "cgroup2 cgroup2 rw"
    (proc / "self/mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount_root} {mount} rw x:1 - {kind}\n"
    )
    for level, (limit, anonymous, tmpfs, cache) in levels.items():
        usage, in_files, half = (anonymous + tmpfs + cache) * GIB, (tmpfs + cache) * GIB, cache * GIB // 2
        files = {
            1: {
                "memory.limit_in_bytes": limit * GIB if limit else 2**63 - 4096,
                "memory.usage_in_bytes": usage,
                "memory.stat": f"total_cache {in_files}\ntotal_active_file {half}\ntotal_inactive_file {half}",
            },
            2: {
                "memory.max": limit * GIB if limit else "max",
                "memory.high": "max",
                "memory.current": usage,
                "memory.stat": f"file {in_files}\nactive_file {half}\ninactive_file {half}",
            },
        }
        (mount / level).mkdir(parents=True, exist_ok=True)
        for name, text in files[version].items():
            (mount / level / name).write_text(f"{text}\n")
    return HostMemory(proc)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("levels", "mount_root", "expected_gib"),
    [
        ({"pod/box": (None, 1, 0, 0)}, "/", 100),
        ({"pod/box": (16, 4, 2, 10)}, "/", 10),
        ({"pod/box": (16, 4, 0, 0), "pod": (32, 29, 0, 2)}, "/", 3),
        ({"pod/box": (120, 4, 0, 0)}, "/", 100),
        ({"": (8, 1, 0, 0)}, "/pod/box", 7),
    ],
)
def test_the_tightest_limit_counts(tmp_path, version, levels, mount_root, expected_gib):
    assert machine(tmp_path, version, 100, levels, mount_root).available_bytes() == expected_gib * GIB


@pytest.mark.parametrize("version", [1, 2])
def test_a_machine_full_of_page_cache_is_healthy(tmp_path, version):
    memory = machine(tmp_path, version, 35, {"pod/box": (126, 62, 32, 32)})
    assert MemoryGuard(GIB, memory.available_bytes).poll() is Pressure.NONE


def test_this_machine_is_read():
    assert 0 < HostMemory().available_bytes() < psutil.virtual_memory().total


def test_releasing_memory_frees_idle_pages_and_spares_a_running_request(tmp_path):
    engine, prompt = engine_for(write_chat_model(tmp_path)), prompt_of(300)
    (expected,) = replies(engine, [prompt], 4)
    assert engine.pages.device_bytes
    slabs = engine.pages._slabs
    kv_slabs = engine.pages._pool[: slabs.kv_bytes].view(-1, slabs.slab_bytes).fill_(7)
    engine.release_memory()
    assert engine.pages.device_bytes == 0
    # Discarded memory reads as zeros. A slab keeps the memory pages at its ends, which it shares with its neighbours.
    assert not kv_slabs[:, mmap.PAGESIZE : -mmap.PAGESIZE].any()

    step = engine.step
    engine.step = lambda: engine.release_memory() or step()
    assert replies(engine, [prompt], 4) == [expected]
    engine.close()


@pytest.fixture
def set_available(tmp_path, monkeypatch):
    def set_available(mib):
        (tmp_path / "next").write_text(str(mib))
        (tmp_path / "next").replace(tmp_path / "available")

    monkeypatch.setenv("AVAILABLE_MIB", str(tmp_path / "available"))
    set_available(2000)
    return set_available


def test_a_server_releases_caches_then_refuses_then_stops(tmp_path, set_available):
    folder = write_chat_model(tmp_path / "model")
    with serving(folder, program=PRESSURED) as server:
        assert server.chat("Hi").is_success and not (folder / "gave-back").exists()
        set_available(900)
        eventually((folder / "gave-back").exists)
        assert server.chat("Hi").is_success
        set_available(600)
        eventually(lambda: server.chat("Hi").status_code == 503)
        assert "600 MiB is available and the floor is 512 MiB); try again" in server.chat("Hi").text
        for route in ("completions", "chat/completions", "responses", "messages"):
            asked = {"prompt": "a", "input": "a", "messages": [user("a")], "max_tokens": 1}
            refusal = server.post(f"/v1/{route}", **asked, stream=True)
            assert (refusal.status_code, refusal.json()["error"]["type"]) == (503, "overloaded_error")
            assert "retry-after" in refusal.headers
        set_available(2000)
        eventually(lambda: server.chat("Hi").is_success)
        set_available(500)
        assert server.process.wait(120) == 1
        assert "stopped before the machine ran out of memory" in server.log and "Traceback" not in server.log


def test_a_server_stops_while_loading_too(tmp_path, set_available):
    folder = write_chat_model(tmp_path / "model")
    (folder / "still-loading").touch()
    with serving(folder, program=PRESSURED, ready=False) as server:
        eventually(lambda: "The plan" in server.log)
        set_available(500)
        assert server.process.wait(120) == 1
        assert "ran out of memory" in server.log


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill $$", 143)])
def test_a_guarded_command_keeps_its_status(script, status):
    assert guard.main(["--", "sh", "-c", script], measure=lambda: 3 * GIB) == status


def test_a_stubborn_command_is_killed_with_its_workers(tmp_path):
    worker = tmp_path / "worker"
    script = f"trap '' TERM; setsid sleep 600 & echo $! > {worker}.new; mv {worker}.new {worker}; wait"
    with refused("stopped sh before"):
        guard.main(["--memory-floor", "1024", "--", "sh", "-c", script], lambda: 0 if worker.exists() else GIB)
    pid = int(worker.read_text())
    eventually(lambda: all(each.info["pid"] != pid or each.info["status"] == "zombie" for each in processes()))


def processes():
    return psutil.process_iter(["pid", "status"])


@pytest.mark.parametrize(
    ("arguments", "available", "cause"),
    [
        (["--", sys.executable], GIB, "did not start"),
        (["--", "/absent"], 3 * GIB, "cannot run /absent"),
        (["true"], 3 * GIB, "after --"),
        (["--"], 3 * GIB, "after --"),
    ],
)
def test_a_command_that_cannot_start_is_explained(arguments, available, cause):
    with refused(cause):
        guard.main(arguments, lambda: available)


def test_the_host_kv_cache_is_released_and_can_fill_again(tmp_path, gpu):
    engine = engine_for(write_laguna(tmp_path, num_hidden_layers=2), gpu, host_kv_slabs=2)
    pages, name = engine.pages, PageHash(PageKind.GLOBAL, b"key")

    def send_to_host():
        (page,) = pages.allocate(PageKind.GLOBAL, 1)
        pages._gpu_bytes(name.kind, page).fill_(7)
        pages.publish(name, page)
        pages.free(PageKind.GLOBAL, [page])
        pages.clear_idle()
        pages._pool.zero_()

    send_to_host()
    assert (name in pages, len(gpu._pinned)) == (True, 1)
    engine.release_memory()
    assert (name in pages, len(gpu._pinned), pages._host_pool.any()) == (False, 0, False)
    send_to_host()
    assert (pages._gpu_bytes(name.kind, *pages.acquire([name])) == 7).all()
