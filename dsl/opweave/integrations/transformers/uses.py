"""Who uses the pool: the batches that run, the CUDA graphs that were captured, and continuous batching's requests."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from ...errors import ArgumentError
from .batches import Batch, is_capturing
from .masters import Masters
from .pool import Pool
from .training import Member, Training


class Server(Protocol):
    def names_in_use(self) -> Collection[str]: ...


class Uses:
    def __init__(self, pool: Pool, masters: Masters) -> None:
        self.lock = threading.RLock()
        self.pool: Pool | None = pool
        self.servers: WeakSet[Server] = WeakSet()
        self._masters, self._running = masters, list[Batch]()
        self._graphs: dict[tuple[int, int], Batch] = {}  # by the thread that captured them, and their rows

    @contextmanager
    def locked(self) -> Iterator[Pool]:
        with self.lock:
            if self.pool is None:
                raise ArgumentError("these Adapters were removed from their model")
            yield self.pool

    def end(self) -> Pool | None:
        """Gives up the pool, unless that has happened."""
        if self._running or any(one.names_in_use() for one in self.servers):
            raise ArgumentError("cannot remove Adapters while use() is active, or continuous batching runs")
        pool, self.pool, self._graphs = self.pool, None, {}
        return pool

    def check_idle(self, verb: str, name: str) -> None:
        users = *(batch.targets for batch in self._running), *(one.names_in_use() for one in self.servers)
        if any(name in names for names in users):
            raise ArgumentError(f"cannot {verb} {name!r} while it is in use")

    def check_loaded(self, caller: str, name: object) -> None:
        with self.locked() as pool:
            if not (isinstance(name, str) and name in pool.adapters):
                raise ArgumentError(
                    f"{caller}: no adapter is named {name!r:.60}; those loaded are {list(pool.adapters)!r:.200}"
                )

    @contextmanager
    def holding(self, names: Sequence[str | None] | str, caller: str = "use") -> Iterator[Batch]:
        if not (isinstance(names, Sequence) and len(names)):
            raise ArgumentError(
                f"{caller}: names is {names!r:.40}, expected a name or None for each row, or one string"
            )
        if is_capturing():
            raise ArgumentError(f"{caller}: a CUDA graph is being captured; enter use() around the capture")
        rows = (names,) if isinstance(names, str) else tuple(names)
        with self.locked() as pool:
            for name in rows:
                if name is not None:
                    self.check_loaded(caller, name)
            if self._masters.have_moved():
                pool.follow_the_model()
                self.after_a_change(pool)
            if (batch := self.batch(pool, rows, isinstance(names, str))).training:
                batch.training.refresh()  # for the replays of graphs
            self.start(batch)
        try:
            yield batch
        finally:
            self.finish(batch)

    def start(self, batch: Batch) -> None:
        self._running.append(batch)

    def finish(self, batch: Batch) -> None:
        with self.locked() as pool:
            self._running.remove(batch)
            self._free_retired(pool)

    def batch(self, pool: Pool, rows: Sequence[str | None], is_for_all: bool) -> Batch:
        used = {name: pool.adapters[name] for name in rows if name is not None}
        members = {name: Member(loaded.slot, self._masters.adapters.get(name)) for name, loaded in used.items()}
        is_trained, devices = any(one.trainable for one in members.values()), pool.devices
        slots = {device: slots_of(pool, rows).to(device, non_blocking=is_trained) for device in devices}
        training = Training(rows, members, devices, self.lock) if is_trained else None
        targets = {name: loaded.targets for name, loaded in used.items()}
        resized = next((loaded.resized for loaded in used.values() if loaded.resized), None)
        return Batch(rows, slots, targets, self._for_graphs, is_for_all, training, resized)

    def _for_graphs(self, batch: Batch) -> Mapping[torch.device, Tensor]:
        with self.locked() as pool:
            pool.is_captured = True
            return self._graphs.setdefault((threading.get_ident(), batch.rows), replace(batch)).slots

    def steer_graphs(self, batch: Batch) -> None:
        with self.locked() as pool:
            if captured := self._graphs.get((threading.get_ident(), batch.rows)):
                captured.names = batch.names
                _write_slots(pool, captured)

    def after_a_change(self, pool: Pool) -> None:
        """A graph knows its rows' adapters by name, so it never runs one that took another's slot."""
        for captured in self._graphs.values():
            _write_slots(pool, captured)
        if self._graphs:
            pool.wait()
        self._masters.forget_the_pool()
        self._free_retired(pool)

    def _free_retired(self, pool: Pool) -> None:
        if pool.retired and not self._running:
            pool.wait()
            pool.retired.clear()


def slots_of(pool: Pool, names: Sequence[str | None]) -> Tensor:
    slots = [loaded.slot if name and (loaded := pool.adapters.get(name)) else -1 for name in names]
    with torch.inference_mode(False):
        return torch.tensor(slots, dtype=torch.int32, device="cpu")


def _write_slots(pool: Pool, captured: Batch) -> None:
    for tensor in captured.slots.values():
        tensor.copy_(slots_of(pool, captured.names))
