"""A rank's process: it joins the other ranks, loads its shard, and then carries out the coordinator's commands.

It never exits by itself unless it fails. The launcher that started it ends it.
"""

import gc
import logging
import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from tidegate.distributed.backend import RankBackend
from tidegate.distributed.collectives import ProcessGroups
from tidegate.distributed.control_channel import (
    ERROR_DELAY_S,
    Close,
    ControlChannel,
    RankReply,
    ReleaseMemory,
    open_store,
    record_failure,
)
from tidegate.distributed.expert_parallel import AllToAllDispatcher
from tidegate.distributed.placement import Placement, require_same_settings
from tidegate.distributed.rank import DistributedRank
from tidegate.distributed.topology import Topology
from tidegate.engine.backends.base import Backend
from tidegate.engine.engine import Engine
from tidegate.engine.ipc.protocol import Cancel, GetStats, Loading, LogLine, Ready
from tidegate.engine.ipc.watchdog import Heartbeat, bind_to_parent
from tidegate.engine.load import build_engine, warm_up
from tidegate.engine.messages import Event, Request
from tidegate.engine.self_test.run import run_self_test
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.kernels.progress import note_progress

Chooser = Callable[[Settings], Backend]
RankCommand = Request | Cancel | GetStats | ReleaseMemory | Close


def run_rank(
    settings: Settings, topology: Topology, store_file: str, rank: int, choose: Chooser, heartbeats: Connection
) -> None:
    bind_to_parent()
    failures = open_store(topology, store_file, "notes")
    try:
        channel, coordinator = ControlChannel(topology, store_file, rank), [topology.address_of(0)]

        def report(message: object) -> None:
            if rank == 0:  # the other ranks would only repeat it
                channel.send(message, coordinator)

        engine = _load(Placement(settings, topology, rank), store_file, choose, report)
        heartbeat = Heartbeat(partial(heartbeats.send_bytes, b""))
        report(Ready(engine.context, engine.vocab, engine.max_sequences))
        replica, tp_rank = divmod(rank, settings.tensor_parallel_size)
        logging.getLogger("tidegate").disabled = tp_rank > 0  # a replica's ranks would all log the same
        while True:
            commands = [command for target, command in channel.receive(coordinator)[0] if target in (replica, None)]
            note_progress()
            if Close() in commands:  # saving the KV cache has a time limit of its own
                heartbeat.stop()
                heartbeats.close()
            channel.send(_execute(engine, commands, sends_events=tp_rank == 0), coordinator)
    except TidegateError as error:
        record_failure(failures, str(error))
    except Exception as error:
        time.sleep(2 * ERROR_DELAY_S)  # another rank's failure may be the cause, and should be recorded first
        traceback.print_exc()
        record_failure(failures, f"rank {rank} failed: {error!r}")
    os._exit(1)  # an orderly exit would wait for collectives that never end


def _load(placement: Placement, store_file: str, choose: Chooser, report: Callable[[object], None]) -> Engine:
    def announce(line: str) -> None:
        report(LogLine(line))

    def progress(done: int, total: int) -> None:
        report(Loading(done, total))

    settings = placement.settings
    store = open_store(placement.topology, store_file, "groups")
    groups = ProcessGroups.join(store, settings.split, placement.rank, settings.collectives)
    require_same_settings(groups.world.all_gather(settings))
    for line in placement.describe():
        announce(line)
    local = choose(settings)
    backend = RankBackend(local, groups, placement.share_of)
    engine = build_engine(settings, backend, announce, progress, DistributedRank(groups, local))
    if placement.has_gpu:
        warm_up(engine, announce)
        if settings.self_test:
            run_self_test(engine, local.device, local.ops, announce)
    gc.freeze()  # A full garbage collection of all the imported modules would stall every rank.
    groups.world.all_gather(None)  # this is a barrier, so that the first rank reports only once all are ready
    return engine


def _execute(engine: Engine, commands: list[RankCommand], sends_events: bool) -> RankReply:
    """Carries out the commands, and then one step. A replica's ranks have the same events, so only one sends them."""
    stats = None
    for command in commands:
        match command:
            case Request():
                engine.submit(command)
            case Cancel(request):
                engine.cancel(request)
            case GetStats(may_lag):
                stats = engine.stats(may_lag)
            case ReleaseMemory():
                engine.release_memory()
            case Close():
                engine.close()
                return RankReply([], False, stats)
    events: list[Event] = []
    if isinstance(dispatcher := engine.runner.dispatcher, AllToAllDispatcher):
        events = dispatcher.step_together(engine.step, engine.runner)
    elif engine.busy:
        events = engine.step()
    return RankReply(events if sends_events else [], engine.busy, stats)
