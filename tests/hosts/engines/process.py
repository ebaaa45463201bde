"""Starts an engine in a process of its own, and calls it there."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from .cases import ON_GPU
from .settings import BASE, SETTINGS, options_of

NO_TABLES = "opweave's tuning tables are switched off"
_PRIVATE = dict(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo",
)  # fmt: skip


class EngineError(Exception):
    pass


class EngineProcess:
    """It starts in the background, and the first call waits for that."""

    def __init__(self, name, case, checkpoint, options, log, deadline):
        self.name, self.has_lora, self.log, self._deadline = name, name != BASE, log, deadline
        self._connection, theirs = Pipe()
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | _PRIVATE | SETTINGS[name].environment
        environment |= dict(
            PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1",
            # As in `vllm serve`. Asking torch for a GPU has started the driver, which a fork could not use.
            VLLM_WORKER_MULTIPROC_METHOD="spawn",
            # torch's TCP store would listen on every interface.
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=(checkpoint.folder / f"{name}.meeting").as_uri(),
            # A host's kernels call the compilers in its environment.
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        )  # fmt: skip
        if not ON_GPU:  # one process and one thread, since tiny tensors gain nothing from more
            environment = dict(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1") | environment
        with log.open("w") as output, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.serving", str(theirs.fileno())], env=environment,
                stdout=output, stderr=subprocess.STDOUT, pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip
        self._connection.send((case, checkpoint, self.has_lora, options_of(name, options)))

    def call(self, method, *arguments):
        """The result, and the seconds that it took in the engine's process."""
        try:
            self._connection.send((method, arguments))
            # Its workers may hold the pipe open after it has died.
            while not self._connection.poll(1):
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() > self._deadline:
                    raise EngineError(f"it ran out of time; see {self.log.name}")
            return self._connection.recv()
        except (EOFError, OSError):
            raise EngineError(f"it stopped; see {self.log.name}") from None

    def stop(self):
        if not self._connection.closed:
            self._connection.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
