"""`Adapters`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...quant.given import refusing_deep_nesting
from . import files
from .batches import Batch, is_capturing
from .checkpoints import Checkpoints, Use
from .config import ends_with_any
from .continuous import Served, managing
from .creating import created
from .entries import Entries
from .expert_layers import expert_layers_of
from .layers import Layer, layers_of
from .masters import Masters
from .passes import Context, Pass
from .patches import ATTACHED, Patches
from .pool import Limits, Pool
from .reading import Stored, adapter_of, read_stored
from .trainable import Trainable
from .training import Member, Training


class Adapters:
    """Serves and trains PEFT's LoRA adapters on a model, a different one for each row of a batch.

    The pool has `slots` adapters of up to `rank`, on the layers whose names end in one of `targets`. What is not given
    starts at 8, 16 and all linear layers but the head, and grows as adapters need until a CUDA graph is captured.
    Experts and their routers are layers too, which it takes in when `targets` or an adapter names them.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        slots: int | None = None,
        rank: int | None = None,
        targets: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"Adapters: model is a {type(model).__name__}, expected a torch module")
        for name, value in (("slots", slots), ("rank", rank)):
            if value is not None and not (type(value) is int and value > 0):
                raise ArgumentError(f"Adapters: {name} is {value!r:.40}, expected a whole number above 0")
        self._model: Any = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        self._context = Context()
        self._lock, self._running = threading.RLock(), list[Batch]()
        self._graphs: dict[tuple[int, int], Batch] = {}  # by the thread that captured them, and their rows
        layers = *layers_of(self._model, self._context), *expert_layers_of(self._model, self._context)
        self._layers = {layer.name: layer for layer in layers}
        if any(layer.module in ATTACHED for layer in self._layers.values()):
            raise ArgumentError("Adapters: this model has Adapters already; remove() them first")
        first = _first_layers(self._model, self._layers, targets)
        self._pool: Pool | None = Pool(self._layers, first, Limits(slots, rank, None if targets is None else first))
        self._patches = Patches()
        self._masters = Masters(self._model, self._patches)
        self._checkpoints = Checkpoints(self._model, self._layers, self._patches, self._context, self._again)
        self._entries = Entries(self._model, self._layers, self._context, self._masters, self._checkpoints)
        self._entries.install(self._patches)
        for layer in self._layers.values():
            layer.install(self._patches)
        for one in self._model.modules():
            if hasattr(one, "init_continuous_batching"):
                self._patches.put(one, "init_continuous_batching", managing(one, self._context, self._serve))

    @property
    def names(self) -> tuple[str, ...]:
        with self._locked() as pool:
            return tuple(pool.adapters)

    @property
    def nbytes(self) -> int:
        """Of the pool, whether its slots are taken or not."""
        with self._locked() as pool:
            return pool.nbytes

    def load(
        self, name: str, source: str | os.PathLike[str], *, trainable: bool = False, any_base: bool = False,
        subfolder: str | None = None, revision: str | None = None, token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None, local_files_only: bool = False,
    ) -> None:  # fmt: skip
        """Load an adapter from a folder or a hub id, in place of any with that name. If it fails, nothing has changed.

        `trainable` gives it parameters, as `create` does. `any_base` accepts one whose config names another base model,
        if the shapes agree.
        """
        _check_name("load", name)
        if not isinstance(source, str | os.PathLike):
            raise ArgumentError(f"load: source is a {type(source).__name__}, expected a folder or a hub id")
        with self._locked():
            self._check_idle("replace", name)
        hub_options = {"subfolder": subfolder, "revision": revision, "token": token, "cache_dir": cache_dir}
        hub_options |= {"local_files_only": local_files_only}
        with refusing_deep_nesting(f"{files.CONFIG[0]} in {source}"):
            self._put(name, read_stored(source, self._model, self._layers, any_base, hub_options), trainable)

    def create(
        self, name: str, *, r: int = 8, lora_alpha: float = 8, target_modules: str | Collection[str] | None = None,
        lora_dropout: float = 0.0, **options: Any,
    ) -> None:  # fmt: skip
        """Start a trainable adapter, from the fields of PEFT's `LoraConfig` and with its initialization.

        The first trainable adapter freezes the model's own parameters.
        """
        _check_name("create", name)
        with self._locked() as pool:
            if name in pool.adapters:
                raise ArgumentError(f"create: an adapter is named {name!r} already; unload it first")
            fields = {"r": r, "lora_alpha": lora_alpha, "target_modules": target_modules, "lora_dropout": lora_dropout}
            self._put(name, created(fields | options, self._model, self._layers), True)

    def parameters(self, name: str | None = None) -> list[nn.Parameter]:
        """The f32 weights of one trainable adapter, or of all. Each stacks the As or the Bs of one kind of layer."""
        with self._locked():
            if name is None and not self._masters.adapters:
                raise ArgumentError("parameters: no adapter is trainable; create one, or load one with trainable=True")
            chosen = self._masters.adapters.values() if name is None else [self._trainable("parameters", name)]
            return [stack.values for one in chosen for stack in one.stacks]

    def state_dict(self, name: str) -> dict[str, Tensor]:
        """Copies of a trainable adapter's weights on the CPU, under their keys in PEFT's files."""
        return self._trainable("state_dict", name).tensors()

    def save(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Write a trainable adapter as PEFT does. If it fails, the folder is as it was."""
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentError(f"save: folder is a {type(folder).__name__}, expected a path")
        tensors = (trainable := self._trainable("save", name)).tensors()
        for key in (key for key, tensor in tensors.items() if not tensor.isfinite().all()):
            raise ArgumentError(f"save: {key} of {name!r} holds NaN or infinity, so nothing could load it")
        files.write(Path(folder).expanduser(), trainable.config, tensors)

    def unload(self, name: str) -> None:
        with self._locked() as pool:
            self._check_loaded("unload", pool, name)
            self._check_idle("unload", name)
            del pool.adapters[name]
            self._masters.put(name, None)
            self._after_a_change(pool)

    @contextmanager
    def use(self, names: Sequence[str | None] | str) -> Iterator[None]:
        """Inside, row i of the model's batches takes adapter `names[i]`, or none for None. One string serves all rows.

        It holds in the thread or task that entered it, and for the CUDA graphs which that thread has captured.
        """
        outer = self._context.eager.get()
        with self._holding(names) as run, self._context.inside(run), self._checkpoints.noting(run.batch):
            try:
                self._steer_graphs(run.batch)
                yield
            finally:
                if outer:
                    self._steer_graphs(outer.batch)

    def remove(self) -> None:
        """Give the model back as it was, and free the pool. Graphs that were captured inside `use` end here too."""
        with self._lock:
            if self._running:
                raise ArgumentError("cannot remove Adapters while use() is active, or continuous batching runs")
            if self._pool:
                self._pool.wait()
                self._masters.clear()
                self._patches.undo()
                for layer in self._layers.values():
                    layer.slots = None
            self._pool, self._graphs = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @contextmanager
    def _locked(self) -> Iterator[Pool]:
        with self._lock:
            if self._pool is None:
                raise ArgumentError("these Adapters were removed from their model")
            yield self._pool

    def _put(self, name: str, stored: Stored, is_trainable: bool) -> None:
        adapter = adapter_of(stored, self._layers)
        trainable = Trainable(stored, self._layers) if is_trainable else None
        with self._locked() as pool:
            self._check_idle("replace", name)
            pool.put(name, adapter)
            self._masters.put(name, trainable)
            self._after_a_change(pool)

    def _trainable(self, caller: str, name: str) -> Trainable:
        with self._locked() as pool:
            self._check_loaded(caller, pool, name)
            if name not in self._masters.adapters:
                raise ArgumentError(f"{caller}: {name!r} is frozen; load it with trainable=True")
            return self._masters.adapters[name]

    def _restore(self, folders: Mapping[str, Path]) -> None:
        """All or none, into the parameters that the adapters have, which an optimizer may hold."""
        pairs = []
        for name, folder in folders.items():
            adapter_of(stored := read_stored(folder, self._model, self._layers, False, {}), self._layers)
            own, saved = self._trainable("resume", name), Trainable(stored, self._layers)
            if own.layout != saved.layout:
                raise ArgumentError(f"{folder} holds an adapter with other layers, ranks or scales than {name!r}")
            pairs += [(one.values, other.values.cpu()) for one, other in zip(own.stacks, saved.stacks)]
        for parameter, values in pairs:
            parameter.detach().copy_(values.detach())

    def _check_idle(self, verb: str, name: str) -> None:
        if any(name in batch.names for batch in self._running):
            raise ArgumentError(f"cannot {verb} {name!r} while it is in use")

    @staticmethod
    def _check_loaded(caller: str, pool: Pool, name: object) -> None:
        if not (isinstance(name, str) and name in pool.adapters):
            raise ArgumentError(
                f"{caller}: no adapter is named {name!r:.60}; those loaded are {list(pool.adapters)!r:.200}"
            )

    @contextmanager
    def _holding(self, names: Sequence[str | None] | str) -> Iterator[Pass]:
        if not (isinstance(names, Sequence) and len(names)):
            raise ArgumentError(f"use: names is {names!r:.40}, expected a name or None for each row, or one string")
        if is_capturing():
            raise ArgumentError("use: a CUDA graph is being captured; enter use() around the capture")
        rows = (names,) if isinstance(names, str) else tuple(names)
        with self._locked() as pool:
            for name in rows:
                if name is not None:
                    self._check_loaded("use", pool, name)
            if self._masters.have_moved():
                pool.follow_the_model()
                self._after_a_change(pool)
            if (batch := self._batch(pool, rows, isinstance(names, str))).training:
                batch.training.refresh()  # for the replays of graphs
            self._running.append(batch)
        try:
            yield self._entries.outermost(batch)
        finally:
            with self._locked() as pool:
                self._running.remove(batch)
                self._free_retired(pool)

    def _batch(self, pool: Pool, rows: Sequence[str | None], is_for_all: bool) -> Batch:
        used = {name: pool.adapters[name] for name in rows if name is not None}
        members = {name: Member(loaded.slot, self._masters.adapters.get(name)) for name, loaded in used.items()}
        is_trained, devices = any(one.trainable for one in members.values()), pool.devices
        slots = {device: _slots_of(pool, rows).to(device, non_blocking=is_trained) for device in devices}
        training = Training(rows, members, devices, self._lock) if is_trained else None
        targets = {name: loaded.targets for name, loaded in used.items()}
        return Batch(rows, slots, targets, self._for_graphs, is_for_all, training)

    def _again(self, use: Use) -> Callable[[], Pass]:
        """Checks that a forward can run again, and gives a way to start its `use` anew."""
        with self._locked() as pool:
            for name, targets in use.targets.items():
                if name not in pool.adapters or pool.adapters[name].targets is not targets:
                    raise ArgumentError(f"{name!r} was unloaded or replaced before a checkpoint ran its forward again")
        return lambda: self._entries.outermost(self._batch(pool, use.names, use.is_for_all))

    def _serve(self, name: str) -> Served:
        """For a continuous batching manager, whose graphs no later `use` may steer."""
        with self._locked() as pool:
            loaded, kept = pool.adapters[name], dict[torch.device, Tensor]()

        def for_graphs(batch: Batch) -> Mapping[torch.device, Tensor]:
            with self._locked():
                pool.captors.add(hold)
                return {device: kept.setdefault(device, slots) for device, slots in batch.slots.items()}

        @contextmanager
        def hold() -> Iterator[Pass]:
            with self._holding(name) as run:
                if pool.adapters[name] is not loaded:
                    raise ArgumentError(f"{name!r} was replaced after this continuous batching manager was made")
                run.batch.for_graphs = for_graphs
                yield run

        return Served(name, loaded, hold, lambda: pool.captors.discard(hold))

    def _for_graphs(self, batch: Batch) -> Mapping[torch.device, Tensor]:
        with self._locked() as pool:
            pool.captors.add(self)
            return self._graphs.setdefault((threading.get_ident(), batch.rows), replace(batch)).slots

    def _steer_graphs(self, batch: Batch) -> None:
        with self._locked() as pool:
            if captured := self._graphs.get((threading.get_ident(), batch.rows)):
                captured.names = batch.names
                _write_slots(pool, captured)

    def _after_a_change(self, pool: Pool) -> None:
        """A graph knows its rows' adapters by name, so it never runs one that took another's slot."""
        for captured in self._graphs.values():
            _write_slots(pool, captured)
        if self._graphs:
            pool.wait()
        self._masters.forget_the_pool()
        self._entries.note_loaded({name for loaded in pool.adapters.values() for name in loaded.targets})
        self._free_retired(pool)

    def _free_retired(self, pool: Pool) -> None:
        if pool.retired and not self._running:
            pool.wait()
            pool.retired.clear()


def _check_name(caller: str, name: object) -> None:
    if not (isinstance(name, str) and name):
        raise ArgumentError(f"{caller}: name is {name!r:.40}, expected a string")


def _slots_of(pool: Pool, names: Sequence[str | None]) -> Tensor:
    slots = [loaded.slot if name and (loaded := pool.adapters.get(name)) else -1 for name in names]
    with torch.inference_mode(False):
        return torch.tensor(slots, dtype=torch.int32, device="cpu")


def _write_slots(pool: Pool, captured: Batch) -> None:
    for tensor in captured.slots.values():
        tensor.copy_(_slots_of(pool, captured.names))


def _first_layers(model: Any, layers: Mapping[str, Layer], targets: Sequence[str] | None) -> list[str]:
    if targets is None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        found = [name for name, layer in layers.items() if layer.is_in_the_first_pool and layer.module is not head]
    elif isinstance(targets, str) or not all(isinstance(target, str) for target in targets):
        raise ArgumentError(f"Adapters: targets is {targets!r:.40}, expected a list of names such as ['q_proj']")
    else:
        for target in (target for target in targets if not any(ends_with_any(name, [target]) for name in layers)):
            raise ArgumentError(f"Adapters: targets holds {target!r}, and no layer's name ends in that")
        found = [name for name in layers if ends_with_any(name, list(targets))]
    if not found:
        raise ArgumentError(f"Adapters: this {type(model).__name__} has no linear layers to adapt")
    return found
