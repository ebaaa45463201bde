"""One run: some engines start side by side on one case, and then take turns."""

import json
import random
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import torch

from . import checks
from .cases import ON_GPU
from .checkpoint import Checkpoint
from .process import EngineError, EngineProcess
from .settings import HOST

_SHORT_ANSWER = 8


class Run:
    """`record` is saved in `folder` after each stage. An engine that fails leaves the others running."""

    def __init__(self, case, names, options, folder):
        self._case, self._options, self._folder, self._began = case, options, folder, time.monotonic()
        self._engines = {name: {} for name in names}
        self._running = []
        self.record = {
            "host": f"{HOST} {version(HOST)}",
            "device": torch.cuda.get_device_name() if ON_GPU else "the CPU",
            "torch": str(torch.__version__),
            "model": case.title,
            "options": options,
            "engines": self._engines,
        }

    def measure(self, rounds, seconds):
        self._folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            (checkpoint := Checkpoint(Path(scratch))).write(self._case)
            torch.cuda.empty_cache()
            self._finished("the checkpoint")
            with ExitStack() as stack:
                for name in self._engines:
                    log = self._folder / f"{name}.log"
                    engine = EngineProcess(name, self._case, checkpoint, self._options, log, self._began + seconds)
                    stack.callback(engine.stop)
                    self._running.append(engine)
                answers = self._in_turns(self._answers, "the answers")
                self._in_turns(lambda engine: self._rates(engine, steps=1), "the warm-up")
                for _ in range(rounds):
                    self._in_turns(self._time, "a round")
            for name, found in checks.distances(self._case, checkpoint, answers).items():
                self._engines[name]["distances"] = found
                with self._failures_of(name):
                    checks.require_near(found)
            self._finished("the reference")
        torch.cuda.empty_cache()

    def _in_turns(self, work, stage):
        results = {}
        for engine in self._running:
            with self._failures_of(engine.name):
                results[engine.name] = work(engine)
            if engine.name not in results:
                engine.stop()
        self._running = [engine for engine in self._running if engine.name in results]
        self._finished(stage)
        return results

    @contextmanager
    def _failures_of(self, name):
        try:
            yield
        except EngineError as error:
            self._engines[name]["failure"] = str(error)

    def _finished(self, stage):
        (self._folder / "run.json").write_text(json.dumps(self.record, indent=1))
        print(f"{self._folder.name}: {stage} after {time.monotonic() - self._began:.0f} s", file=sys.stderr, flush=True)

    def _batch(self, engine, requests, length, among=None):
        """Every engine gets the same prompts, and no two batches share one."""
        draw = random.Random(f"{requests} {length} {among}")
        prompts = [draw.choices(range(self._case.config["vocab_size"]), k=length) for _ in range(requests)]
        adapters = (among or range(self._case.load.adapters)) if engine.has_lora else [None]
        return prompts, list(islice(cycle(adapters), requests))

    def _answers(self, engine):
        load, record, found = self._case.load, self._engines[engine.name], []
        record["mode"], _ = engine.call("mode")
        mixed = [None, *range(load.adapters)]
        for requests, among in [*((count, None) for count in load.requests), (2, [None]), (len(mixed), mixed)]:
            prompts, adapters = self._batch(engine, requests, load.checked[0], among)
            scored, _ = engine.call("score", prompts, adapters, load.checked[1])
            if [tokens[: -load.checked[1]] for tokens, _ in scored] != prompts:
                raise EngineError("its answers do not follow its prompts")
            found.append([(adapter, *answer) for adapter, answer in zip(adapters, scored)])
        record["plug-in"] = checks.start_line(engine.name, self._case, engine.log.read_text(errors="replace"))
        return found

    def _time(self, engine):
        for batch, rate in self._rates(engine, self._case.load.steps).items():
            self._engines[engine.name].setdefault("rates", {}).setdefault(batch, []).append(rate)

    def _rates(self, engine, steps):
        """Tokens a second. The difference between two lengths of answer leaves the prefill out of decode."""
        load, rates = self._case.load, {}
        for requests in load.requests:
            short, long = (self._seconds(engine, requests, load.prompt, _SHORT_ANSWER + more) for more in (0, steps))
            rates[f"Decode, {requests}"] = requests * steps / (long - short)
        requests, length = load.prefill
        rates[f"Prefill, {requests} x {length}"] = requests * length / self._seconds(engine, requests, length, 1)
        return rates

    def _seconds(self, engine, requests, length, count):
        answers, seconds = engine.call("generate", *self._batch(engine, requests, length), count)
        if list(map(len, answers)) != [count] * requests:
            raise EngineError(f"it did not give {count} tokens for each of {requests} requests")
        return seconds
