"""`Adapters`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from ...errors import ArgumentError
from ...quant.given import refusing_deep_nesting
from . import continuous, files
from .checkpoints import Checkpoints, Use
from .config import ends_with_any
from .creating import created
from .entries import Entries
from .expert_layers import expert_layers_of
from .layers import Layer, layers_of
from .masters import Masters
from .own_creating import embedding_tensors
from .packed_steps import Serving
from .passes import Context, Pass
from .patches import ATTACHED, Patches
from .pool import Limits, Pool
from .reading import adapter_of, given_stored, read_stored
from .stored import Stored
from .switches import Switch
from .trainable import Trainable
from .uses import Uses
from .warming import warm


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
        layers = *layers_of(self._model, self._context), *expert_layers_of(self._model, self._context)
        self._layers = {layer.name: layer for layer in layers}
        if any(layer.module in ATTACHED for layer in self._layers.values()):
            raise ArgumentError("Adapters: this model has Adapters already; remove() them first")
        first = _first_layers(self._model, self._layers, targets)
        self._patches = Patches()
        self._masters = Masters(self._model, self._patches)
        limits = Limits(slots, rank, None if targets is None else first)
        self._uses = Uses(Pool(self._layers, first, limits, self._switch_for), self._masters)
        self._checkpoints = Checkpoints(self._model, self._layers, self._patches, self._context, self._again)
        self._entries = Entries(self._model, self._layers, self._context, self._masters, self._checkpoints)
        self._entries.install(self._patches)
        for layer in self._layers.values():
            layer.install(self._patches)
        serving = Serving(self._uses, self._masters, self._context, self._entries.outermost)
        for one in self._model.modules():
            if hasattr(one, "init_continuous_batching"):
                continuous.install(one, self._patches, serving)

    @property
    def _pool(self) -> Pool | None:
        return self._uses.pool

    @property
    def names(self) -> tuple[str, ...]:
        with self._uses.locked() as pool:
            return tuple(pool.adapters)

    @property
    def nbytes(self) -> int:
        """Of the pool, whether its slots are taken or not."""
        with self._uses.locked() as pool:
            return pool.nbytes

    def load(
        self, name: str, source: str | os.PathLike[str] | Mapping[str, Tensor], *, config: Any = None,
        trainable: bool = False, any_base: bool = False, subfolder: str | None = None, revision: str | None = None,
        token: str | bool | None = None, cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> None:  # fmt: skip
        """Load an adapter, in place of any with that name. If it fails, nothing has changed.

        `source` is a folder, a hub id, or tensors under PEFT's keys, which are copied. Those need a `config`: a dict or
        PEFT's `LoraConfig`. `trainable` gives it parameters, as `create` does. `any_base` accepts one whose config or
        saved embeddings are another base model's, if the shapes agree.
        """
        _check_name("load", name)
        hub_options = {"subfolder": subfolder, "revision": revision, "token": token, "cache_dir": cache_dir}
        hub_options |= {"local_files_only": local_files_only}
        _check_source(source, config, hub_options)
        with self._uses.locked():
            self._uses.check_idle("replace", name)
        if isinstance(source, Mapping):
            self._put(name, given_stored(source, config, self._model, self._layers, any_base), trainable)
            return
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
        with self._uses.locked() as pool:
            if name in pool.adapters:
                raise ArgumentError(f"create: an adapter is named {name!r} already; unload it first")
            fields = {"r": r, "lora_alpha": lora_alpha, "target_modules": target_modules, "lora_dropout": lora_dropout}
            self._put(name, created(fields | options, self._model, self._layers), True)

    def parameters(self, name: str | None = None) -> list[nn.Parameter]:
        """The f32 weights of one trainable adapter, or of all. Most stack the As or the Bs of one kind of layer."""
        with self._uses.locked():
            if name is None and not self._masters.adapters:
                raise ArgumentError("parameters: no adapter is trainable; create one, or load one with trainable=True")
            chosen = self._masters.adapters.values() if name is None else [self._trainable("parameters", name)]
            return [parameter for one in chosen for parameter in one.parameters.values()]

    def state_dict(self, name: str) -> dict[str, Tensor]:
        """Copies of a trainable adapter's weights on the CPU, under their keys in PEFT's files."""
        return self._trainable("state_dict", name).tensors()

    def config(self, name: str) -> dict[str, Any]:
        """A copy of a trainable adapter's config, as in PEFT's file. With its `state_dict`, it is what `load` takes."""
        return copy.deepcopy(self._trainable("config", name).config)

    def save(self, name: str, folder: str | os.PathLike[str], *, save_embedding_layers: bool = False) -> None:
        """Write a trainable adapter as PEFT does. If it fails, the folder is as it was.

        `save_embedding_layers` adds the model's embeddings and head, as an adapter needs if the model was resized.
        """
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentError(f"save: folder is a {type(folder).__name__}, expected a path")
        tensors = (trainable := self._trainable("save", name)).tensors()
        if save_embedding_layers and not trainable.has_embeddings:
            tensors |= embedding_tensors(tensors, trainable.config, self._model, self._layers)
        for key in (key for key, tensor in tensors.items() if not tensor.isfinite().all()):
            raise ArgumentError(f"save: {key} of {name!r} holds NaN or infinity, so nothing could load it")
        files.write(Path(folder).expanduser(), trainable.config, tensors)

    def unload(self, name: str) -> None:
        with self._uses.locked() as pool:
            self._uses.check_loaded("unload", name)
            self._uses.check_idle("unload", name)
            pool.unload(name)
            self._masters.put(name, None)
            self._after_a_change(pool)

    @contextmanager
    def use(self, names: Sequence[str | None] | str) -> Iterator[None]:
        """Inside, row i of the model's batches takes adapter `names[i]`, or none for None. One string serves all rows.

        It holds in the thread or task that entered it, and for the CUDA graphs which that thread has captured. In
        continuous batching the names are those of the requests.
        """
        outer = self._context.eager.get()
        with (
            self._uses.holding(names) as batch,
            self._context.inside(self._entries.outermost(batch)),
            self._checkpoints.noting(batch),
        ):
            try:
                self._uses.steer_graphs(batch)
                yield
            finally:
                if outer:
                    self._uses.steer_graphs(outer.batch)

    def warm(self, max_tokens: int = 8192) -> None:
        """Compile what serving needs for batches of up to that many tokens, with the pool's present shape.

        That covers the pool's layers, and quantized layers and our experts outside `use` too.
        """
        if not (type(max_tokens) is int and max_tokens > 0):
            raise ArgumentError(f"warm: max_tokens is {max_tokens!r:.40}, expected a whole number above 0")
        with self._uses.holding([None], "warm") as batch:
            batch.is_for_all = True
            warm(self._model, self._layers, self._context, lambda: self._entries.outermost(batch), max_tokens)

    def remove(self) -> None:
        """Give the model back as it was, and free the pool. Graphs that were captured inside `use` end here too."""
        with self._uses.lock:
            if pool := self._uses.end():
                pool.clear()
                self._masters.clear()
                self._patches.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _put(self, name: str, stored: Stored, is_trainable: bool) -> None:
        adapter = adapter_of(stored, self._layers)
        trainable = Trainable(stored, self._layers) if is_trainable else None
        with self._uses.locked() as pool:
            self._uses.check_idle("replace", name)
            pool.put(name, adapter, stored.own)
            if trainable:
                trainable.serve_from(pool.adapters[name].own)
            self._masters.put(name, trainable)
            self._after_a_change(pool)

    def _trainable(self, caller: str, name: str) -> Trainable:
        with self._uses.locked():
            self._uses.check_loaded(caller, name)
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
            pairs += [(one, saved.state[key].cpu()) for key, one in own.state.items()]
        for parameter, values in pairs:
            parameter.detach().copy_(values.detach())

    def _again(self, use: Use) -> Callable[[], Pass]:
        """Checks that a forward can run again, and gives a way to start its `use` anew."""
        with self._uses.locked() as pool:
            for name, targets in use.targets.items():
                if name not in pool.adapters or pool.adapters[name].targets is not targets:
                    raise ArgumentError(f"{name!r} was unloaded or replaced before a checkpoint ran its forward again")
        return lambda: self._entries.outermost(self._uses.batch(pool, use.names, use.is_for_all))

    def _switch_for(self, name: str) -> Switch:
        """Only once an adapter has its own weights for a module, so that the others pay nothing."""
        switch = Switch(name, self._model.get_submodule(name), self._context)
        self._entries.add(switch)
        switch.install(self._patches)
        return switch

    def _after_a_change(self, pool: Pool) -> None:
        self._uses.after_a_change(pool)
        self._entries.note_loaded({name for loaded in pool.adapters.values() for name in loaded.targets})


def _check_name(caller: str, name: object) -> None:
    if not (isinstance(name, str) and name):
        raise ArgumentError(f"{caller}: name is {name!r:.40}, expected a string")


def _check_source(source: object, config: object, hub_options: Mapping[str, Any]) -> None:
    if not isinstance(source, str | os.PathLike | Mapping):
        kind = type(source).__name__
        raise ArgumentError(f"load: source is a {kind}, expected a folder or a hub id, or tensors by their names")
    if not isinstance(source, Mapping):
        if config is not None:
            raise ArgumentError(f"load: config goes with tensors, and {source} has its own {files.CONFIG[0]}")
        return
    if config is None:
        raise ArgumentError("load: tensors need config=, a dict of PEFT's fields or its LoraConfig")
    for option in (option for option, value in hub_options.items() if value):
        raise ArgumentError(f"load: {option} goes with a folder or a hub id, and source holds tensors")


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
