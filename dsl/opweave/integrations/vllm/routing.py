"""Follows the batches of one of vLLM's wrappers, which goes on serving the layers that are not ours."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from vllm import envs
from vllm.logger import init_logger

from ...runtime.routing import route
from ..serving.batch import Batch
from ..serving.start import compile_ahead
from ..serving.variants import Layer
from .metadata import updater_of

_logger = init_logger("vllm.opweave")  # vLLM prints only its own loggers
_routings: WeakSet[Routing] = WeakSet()


class Routing:
    def __init__(self, wrapper: Any, slots: int) -> None:
        self.batch = Batch(is_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        self.uncompiled: list[Layer] = []
        indices = wrapper._token_lora_indices
        self._plan = route(indices[:0], slots, capacity=len(indices))
        self.batch.follow(self._plan)
        self._wrapper, self._update_wrapper = wrapper, updater_of(wrapper)
        wrapper.update_metadata = self._update
        _routings.add(self)

    @staticmethod
    def of(wrapper: Any, slots: int) -> Routing:
        if not hasattr(wrapper, "opweave_routing"):
            wrapper.opweave_routing = Routing(wrapper, slots)
        routing: Routing = wrapper.opweave_routing
        return routing

    def _update(self, mapping: Any, *arguments: Any, **keywords: Any) -> None:
        self._update_wrapper(mapping, *arguments, **keywords)
        if self.uncompiled:  # the first batch, so every layer is known and no graph is captured yet
            self._compile_for_all_wrappers()
        self._plan.update(self._wrapper.token_lora_indices)
        self.batch.is_base_only = not any(adapter > 0 for adapter in mapping.index_mapping)

    def _compile_for_all_wrappers(self) -> None:
        """A tower and a connector have their own, which get no batch until a request brings an image."""
        waiting = [routing for routing in _routings if routing.uncompiled]
        layers = [layer for routing in waiting for layer in routing.uncompiled]
        most_rows = max(routing._plan.capacity for routing in waiting)
        _logger.info(compile_ahead(layers, self._plan.device, self._plan.num_slots, self.batch.is_invariant, most_rows))
        for routing in waiting:
            routing.uncompiled.clear()
