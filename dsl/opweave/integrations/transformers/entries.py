"""Stand-ins for the methods by which a model is entered. They start the passes, and check each as it ends."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ...errors import ArgumentError
from .batches import Batch
from .checkpoints import Checkpoints
from .layers import Layer, Lookup
from .masters import Masters
from .media import KINDS, Inputs, media_in, picked, placeholders_of, towers_of
from .passes import Context, Pass, Traced, UnknownRows
from .patches import Patches, forward_name
from .sites import Site
from .slots import Pooled
from .training import Copies

Method = Callable[..., Any]


class Entries:
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Layer],
        context: Context,
        masters: Masters,
        checkpoints: Checkpoints,
    ) -> None:
        self._model, self._context = model, context
        self._masters, self._checkpoints = masters, checkpoints
        self._models = [one for one in model.modules() if one is model or isinstance(one, PreTrainedModel)]
        self._placeholders = {kind: token for one in self._models for kind, token in placeholders_of(one).items()}
        self._towers = towers_of(model)
        self._heads = {module for one in self._models for module in _head_of(one)}
        self._modules_in = {one: set(one.modules()) for one in self._models}
        self._layers: dict[str, Site] = {}
        self._layers_in: dict[nn.Module, list[Site]] = {one: [] for one in self._models}
        self._tower_layers: set[str] = set()
        self._towers_have_adapters = False
        for layer in layers.values():
            self.add(layer)

    def add(self, site: Site) -> None:
        """A layer that has a switch around it speaks for both."""
        site.is_in_head = site.module in self._heads
        if site.module in self._towers:
            site.is_in_tower, site.has_placeholders = True, bool(self._placeholders)
            self._tower_layers = self._tower_layers | {site.name}
        if site.name not in self._layers:
            self._layers[site.name] = site
            for model in (model for model, modules in self._modules_in.items() if site.module in modules):
                self._layers_in[model].append(site)

    def install(self, patches: Patches) -> None:
        for model in self._models:
            patches.put(model, name := forward_name(model), self._forwarding(model, getattr(model, name)))
            if generate := getattr(model, "generate", None):
                patches.put(model, "generate", self._generating(model, generate))
            for kind in KINDS if placeholders_of(model) else ():
                if encode := getattr(model, name := f"get_{kind}_features", None):
                    patches.put(model, name, self._encoding(kind, encode))

    def note_loaded(self, names: set[str]) -> None:
        """The layers that any loaded adapter has."""
        for name, layer in self._layers.items():
            layer.has_adapters = name in names
        self._towers_have_adapters = bool(self._placeholders and names & self._tower_layers)

    def outermost(self, batch: Batch) -> Pass:
        inputs, copies = Inputs({}, self._placeholders), dict[str, Pooled]() if batch.training else None
        return Pass(batch, inputs, (batch.rows,), copies, is_forward=False, is_generating=False)

    def _forwarding(self, model: nn.Module, forward: Method) -> Method:
        names, sites = _positional_names(forward), self._layers_in[model]
        own_layers = [site for site in sites if isinstance(site, Layer)]

        def copies_for(outer: Pass) -> Copies | None:
            if torch.is_grad_enabled():
                self._checkpoints.install()
            if (training := outer.batch.training) is None:
                return None
            if training.needs_copies(own_layers):
                return training.copies(own_layers)
            if not outer.is_generating:
                training.refresh()
            return None

        def eagerly(*arguments: Any, **keywords: Any) -> Any:
            if (outer := self._context.running()) is None:
                return forward(*arguments, **keywords)
            inputs = Inputs(dict(zip(names, arguments)) | keywords, self._placeholders)
            if outer.batch.resized and inputs.given.get("labels") is not None:
                _refuse_labels(outer.batch)
            if outer.is_forward:
                if model in self._towers:
                    outer.take(outer.inputs)
                elif inputs.given.get("input_ids") is not None and inputs.media:
                    outer.take(inputs)  # a wrapper around the model may have other names for them
                return forward(*arguments, **keywords)
            # A row that ends early may leave Whisper's batch, and then its neighbour's beams would pass for rows.
            heights = outer.heights[-1:] if model in outer.expanded else outer.heights
            inputs = outer.inputs if model in self._towers and outer.inputs.media else inputs
            run = Pass(
                outer.batch, inputs, heights, copies_for(outer), is_forward=True, is_generating=outer.is_generating
            )
            result = self._run(run, forward, arguments, keywords)
            if len(heights) > 1 and heights[-1] in run.heights_seen:
                outer.expanded.add(model)
            if model is self._model:
                self._check_reached(run)
            return result if run.batch.training or not torch.is_grad_enabled() else self._masters.tied(result)

        uncompiled = torch.compiler.disable(eagerly)
        # In a graph, they would compile it again for other adapters.
        copies_outside_the_graph = torch.compiler.disable(lambda: (run := self._context.running()) and copies_for(run))

        def with_copies(traced: Pass | Traced, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
            before, traced.copies = traced.copies, copies_outside_the_graph()
            traced.is_forward = True
            try:
                return forward(*arguments, **keywords)
            finally:
                traced.copies, traced.is_forward = before, False

        @functools.wraps(forward)
        def in_a_pass(*arguments: Any, **keywords: Any) -> Any:
            if not torch.compiler.is_compiling():
                return eagerly(*arguments, **keywords)
            if (traced := self._context.current()) is None:
                return forward(*arguments, **keywords)
            if keywords.get("labels") is not None and traced.batch.resized is not None:
                _refuse_labels(traced.batch)
            has_media = self._placeholders and media_in({**dict(zip(names, arguments)), **keywords})
            if has_media and self._towers_have_adapters and not traced.batch.is_for_all:
                return uncompiled(*arguments, **keywords)  # whose they are depends on the prompts' values
            is_ready = traced.is_forward or (traced.is_generating and not model.training)
            if traced.batch.training is not None and not is_ready:
                result = with_copies(traced, arguments, keywords)
            else:
                result = forward(*arguments, **keywords)
            if skipped := [layer.name for layer in sites if layer.is_skipped_in_a_trace()]:
                _refuse_outside_the_graph(skipped[0])
            return result

        return in_a_pass

    def _generating(self, model: Any, generate: Method) -> Method:
        """Only there may a batch have a multiple of the rows: it repeats each for its beams or returned sequences."""
        names = _positional_names(generate)

        @functools.wraps(generate)
        def with_repeats(*arguments: Any, **keywords: Any) -> Any:
            if (outer := self._context.eager.get()) is None:
                return generate(*arguments, **keywords)
            batch, given = outer.batch, dict(zip(names, arguments)) | keywords
            firsts = *arguments[:1], *map(keywords.get, ("inputs", "input_ids", "inputs_embeds", "input_features"))
            rows = next((len(one) for one in firsts if isinstance(one, Tensor)), batch.rows)
            if rows != batch.rows and not (batch.is_for_all or outer.is_generating):
                raise ArgumentError(f"use() got {batch.rows} names, and generate() got {rows} rows")
            if given.get("inputs") is not None:
                given[getattr(model, "main_input_name", "input_ids")] = given.pop("inputs")
            beams, sequences = (_setting(model, given, name) for name in ("num_beams", "num_return_sequences"))
            if beams > 1 and batch.resized:
                raise ArgumentError(f"generate: beam search takes the vocabulary from the config, and {batch.resized}")
            heights = tuple(sorted({batch.rows, batch.rows * max(beams, sequences)}))
            run = Pass(batch, Inputs(given, self._placeholders), heights, is_forward=False, is_generating=True)
            if batch.training:
                batch.training.refresh()
            with self._context.inside(run):
                return generate(*arguments, **keywords)

        return with_repeats

    def _encoding(self, kind: str, encode: Method) -> Method:
        """Towers lay out tiles, windows and patches as they like, but their results fill the prompts' placeholders."""
        names = _positional_names(encode)

        @functools.wraps(encode)
        def for_their_rows(*arguments: Any, **keywords: Any) -> Any:
            outer = None if torch.compiler.is_compiling() else self._context.running()
            if outer is None or self._tower_layers.isdisjoint(outer.batch.layers):
                return encode(*arguments, **keywords)
            batch, inputs = outer.batch, outer.inputs
            if not inputs.given:
                inputs = Inputs(dict(zip(names, arguments)) | keywords, self._placeholders)

            def encoded(own: Batch) -> Any:
                run = Pass(own, inputs, outer.heights, outer.copies, is_forward=True, is_generating=outer.is_generating)
                return self._run(run, encode, arguments, keywords)

            counts = None if batch.is_for_all else inputs.placeholders_by_row(kind)
            if not counts or len(counts) not in outer.heights:
                return encoded(batch)
            if inputs.rows_with_one_each:
                with suppress(UnknownRows):  # one run will do, unless the tower cuts or joins them
                    return encoded(batch)
            repeats, runs, choices = len(counts) // batch.rows, dict[str | None, int](), list[int]()
            for row, count in enumerate(counts):
                if count:
                    name = batch.names[row // repeats]
                    key = None if name is None or self._tower_layers.isdisjoint(batch.targets[name]) else name
                    runs.setdefault(key, row // repeats)
                    choices += [list(runs).index(key)] * count
            results = [encoded(batch.of_row(row)) for row in runs.values()]
            return results[0] if len(results) == 1 else picked(results, torch.tensor(choices, device="cpu"))

        return for_their_rows

    def _run(self, run: Pass, method: Method, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        with self._context.inside(run):
            result = method(*arguments, **keywords)
        batch = run.batch
        for name in sorted(batch.layers - run.called):
            layer = self._layers[name]
            is_embedded = isinstance(layer, Lookup) and run.inputs.given.get("inputs_embeds") is not None
            if layer.was_read(run) and not (layer.is_called_in_a_trace or is_embedded):
                raise _skipped(batch, name, _READ)
            if name not in batch.idle_layers and not self._is_in_place(layer):
                raise _skipped(batch, name, "it was replaced after Adapters(model), which must come last")
            batch.idle_layers.add(name)
        return result

    def _is_in_place(self, layer: Site) -> bool:
        with suppress(AttributeError):
            return layer.module in self._model.get_submodule(layer.name).modules()
        return False

    def _check_reached(self, run: Pass) -> None:
        """A whole pass of a model in one part has no reason to leave out all of an adapter's linear layers."""
        given = run.inputs.given
        for names in run.batch.targets.values():
            if not names.isdisjoint(run.called) or self._towers or not isinstance(self._model, PreTrainedModel):
                continue
            is_resumed = any(isinstance(one, Cache) for one in given.values()) or given.get("encoder_outputs")
            is_excused = any(
                isinstance(one := self._layers[name], Lookup) or one.is_called_in_a_trace for name in names
            )
            if not (is_resumed or is_excused):
                raise _skipped(run.batch, min(names), "the model called none of the adapter's layers")


_READ = "another module reads its weight and does not call it; merge the adapter into the model instead"


def _skipped(batch: Batch, layer: str, cause: str) -> ArgumentError:
    adapter = next(name for name, layers in batch.targets.items() if layer in layers)
    return ArgumentError(f"adapter {adapter!r} was skipped on {layer}: {cause}")


def _refuse_read(layer: str) -> None:
    raise ArgumentError(f"an adapter was skipped on {layer}: {_READ}")


# A `raise` in the trace would stop Dynamo from compiling that function again, for any model.
_refuse_outside_the_graph = torch.compiler.disable(_refuse_read)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_labels(batch: Batch) -> None:
    raise ArgumentError(f"the model cannot compute a loss from labels, since {batch.resized}")


def _head_of(model: Any) -> set[nn.Module]:
    """The modules after its last hidden states, if it generates."""
    if not hasattr(model, "init_continuous_batching"):
        return set()
    return {*model.modules()} - {*model.base_model.modules()} | {model.get_output_embeddings()}


def _positional_names(method: Method) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


def _setting(model: Any, given: Mapping[str, Any], name: str) -> int:
    configs = given.get("generation_config"), getattr(model, "generation_config", None)
    return next(filter(None, (given.get(name), *(getattr(config, name, None) for config in configs))), 1)
