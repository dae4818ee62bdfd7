"""The engine's process: it finds and loads the model, then alternates between the server's commands and steps."""

import gc
import os
import pickle
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tidegate.engine.backends.memory_floor import memory_floor_bytes
from tidegate.engine.interface import EngineInterface
from tidegate.engine.ipc.protocol import (
    LENGTH,
    Cancel,
    Command,
    EngineDead,
    GetStats,
    Loading,
    LogLine,
    ModelResolved,
    Ready,
    Report,
    Sleep,
    SleepResult,
    WakeUp,
    frame,
)
from tidegate.engine.ipc.watchdog import Heartbeat, bind_to_parent
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.kernels.progress import note_progress
from tidegate.memory.guard import MemoryGuard, Pressure
from tidegate.memory.host import HostMemory
from tidegate.units import MIB

IDLE_WAKE_MS = 100  # An idle engine wakes this often to check for memory pressure.
RELEASE_EVERY_S = 5

Resolver = Callable[[str, Settings, Callable[[str], None]], Path]
EngineFactory = Callable[[Settings, Callable[[str], None], Callable[[int, int], None]], EngineInterface]


class _ServerConnection:
    """The engine's blocking end of the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()  # Heartbeats and loading progress are sent from other threads.
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, report: Report) -> None:
        with self._sending:
            self._connection.sendall(frame(report))

    def has_command(self, wait_ms: int) -> bool:
        return bool(self._poll.poll(wait_ms))

    def receive(self) -> Command:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        command: Command = pickle.loads(self._read(length))
        return command

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._connection.recv(length - len(data))):
                raise ConnectionResetError
            data += piece
        return data


class _MemoryReleaser:
    """Makes the engine release its caches while RAM is low."""

    def __init__(self, engine: EngineInterface, guard: MemoryGuard) -> None:
        self._engine, self._guard = engine, guard
        self._due_at, self._has_warned = 0.0, False

    def release_if_needed(self) -> None:
        """Releases at most once in RELEASE_EVERY_S, and warns once for each period of pressure."""
        if time.monotonic() < self._due_at:
            return
        if self._guard.pressure is Pressure.NONE:
            self._has_warned = False
            return
        before = self._guard.available_bytes
        self._engine.release_memory()
        self._guard.poll()
        if not self._has_warned:
            warning = f"Memory fell to {before // MIB:,} MiB; after releasing caches, {self._guard.summary}"
            print(warning, file=sys.stderr)
        self._due_at, self._has_warned = time.monotonic() + RELEASE_EVERY_S, True


def run_engine(sock: socket.socket, model: str, settings: Settings, resolve: Resolver, load: EngineFactory) -> None:
    """Runs the engine until the server disconnects. Any failure is sent to the server as `EngineDead`."""
    bind_to_parent()
    server = _ServerConnection(sock)
    try:
        guard = MemoryGuard(memory_floor_bytes(settings), HostMemory().available_bytes)
        guard.start(partial(_exit_on_low_memory, server, guard))
        engine = _start(server, model, settings, resolve, load)
        _serve(server, engine, guard)
        engine.close()
    except TidegateError as error:
        server.send(EngineDead(str(error)))
        sys.exit(1)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            server.send(
                EngineDead(f"cannot use {error.filename} ({error.strerror}); check the path and its permissions")
            )
            sys.exit(1)
        traceback.print_exc()
        server.send(EngineDead(f"The engine failed: {error!r}"))
        sys.exit(1)


def _start(
    server: _ServerConnection, model: str, settings: Settings, resolve: Resolver, load: EngineFactory
) -> EngineInterface:
    def announce(line: str) -> None:
        server.send(LogLine(line))

    settings = replace(settings, model=resolve(model, settings, announce))
    server.send(ModelResolved(settings.model))
    engine = load(settings, announce, lambda *counts: server.send(Loading(*counts)))
    gc.freeze()  # A full garbage collection of all the imported modules would stall a step.
    server.send(Ready(engine.context, engine.vocab, engine.max_sequences))
    return engine


def _serve(server: _ServerConnection, engine: EngineInterface, guard: MemoryGuard) -> None:
    """Handles the waiting commands, runs one step and sends its events, until the server disconnects."""
    releaser = _MemoryReleaser(engine, guard)
    Heartbeat(partial(server.send, []))
    should_sleep = False
    try:
        while True:
            note_progress()
            releaser.release_if_needed()
            while server.has_command(0 if engine.busy or should_sleep else IDLE_WAKE_MS):
                note_progress()
                releaser.release_if_needed()
                match server.receive():
                    case list(requests):
                        for request in requests:
                            engine.submit(request)
                    case Cancel(request_id):
                        engine.cancel(request_id)
                    case GetStats(may_lag):
                        server.send(engine.stats(may_lag))
                    case Sleep():
                        should_sleep = True
                    case WakeUp():
                        server.send(_attempt(engine.wake_up))
            if engine.busy and (events := engine.step()):
                server.send(events)
            if should_sleep and not engine.busy:
                should_sleep = False
                server.send(_attempt(engine.sleep))
    except ConnectionError:
        return


def _attempt(sleep_or_wake_up: Callable[[], None]) -> SleepResult:
    try:
        sleep_or_wake_up()
    except TidegateError as error:
        return SleepResult(str(error))
    return SleepResult(None)


def _exit_on_low_memory(server: _ServerConnection, guard: MemoryGuard) -> None:
    """Exits at once, without saving the cache, since the engine's thread may be what is using up the memory."""
    reason = f"stopped before the machine ran out of memory ({guard.summary}); close other programs or lower -c"
    try:
        server.send(EngineDead(reason))
    finally:
        os._exit(1)
