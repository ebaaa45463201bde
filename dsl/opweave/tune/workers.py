"""Processes that compile and run candidates, so that one that crashes or hangs takes only its own process along."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

from ..codegen.target import Target
from ..runtime.backend import compile_unit

_START_SECONDS = 300.0
_MOST_COMPILE_SECONDS = 120.0
_POLL_SECONDS = 0.1


class Failed(Exception):
    """Why a job gave no result. Its process is gone."""


class Stopped(Exception):
    """The sweep is out of time, or was interrupted."""


class Worker:
    """Starts with its first job, and again after one fails. `should_stop` is asked while it waits."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._should_stop():
            raise Stopped
        try:
            process, connection = self._running or self._start()
            connection.send((function, arguments))
            return self._answer(process, connection, seconds)
        except BaseException:
            self.close()
            raise

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the sweep, which then ends its workers
            )
        self._running = process, ours
        self._answer(process, ours, _START_SECONDS)
        return self._running

    def _answer(self, process: subprocess.Popen[bytes], connection: Connection, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not connection.poll(_POLL_SECONDS):
            if self._should_stop():
                raise Stopped
            if time.monotonic() > deadline:
                raise Failed(f"it hung for {seconds:.0f} s")
        try:
            error, result = connection.recv()
        except (EOFError, OSError):
            raise Failed(f"it crashed with status {process.wait()}") from None
        if error:
            raise Failed(error)
        return result

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            with process, connection:
                process.kill()


def serve(descriptor: int) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection, answer = Connection(descriptor), ("", None)
    while True:
        try:
            connection.send(answer)
            function, arguments = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            answer = "", function(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None


class Compilers:
    """Compiles each source once, into the disk cache, on so many cores."""

    def __init__(self, target: Target, cores: int, should_stop: Callable[[], bool]) -> None:
        self._target, self._threads, self._lock = target, ThreadPoolExecutor(cores), threading.Lock()
        self._jobs: dict[int, Future[None]] = {}
        self._idle: LifoQueue[Worker] = LifoQueue()
        for _ in range(cores):
            self._idle.put(Worker(should_stop))

    def submit(self, source: str) -> Future[None]:
        with self._lock:
            if hash(source) not in self._jobs:
                self._jobs[hash(source)] = self._threads.submit(self._compile, source)
            return self._jobs[hash(source)]

    def _compile(self, source: str) -> None:
        worker = self._idle.get()
        try:
            worker.call(_MOST_COMPILE_SECONDS, compile_unit, source, self._target)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()
