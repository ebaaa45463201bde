"""One step of continuous batching, which packs its requests' tokens into one sequence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .batches import Batch
from .masters import Masters
from .passes import Context, Pass
from .pool import Pool
from .tickets import ticket_of
from .uses import Uses, slots_of

Names = Sequence[str | None]


@dataclass(frozen=True)
class Serving:
    """The parts of one `Adapters` that a manager needs."""

    uses: Uses
    masters: Masters
    context: Context
    outermost: Callable[[Batch], Pass]


class Steps:
    """Stands in for a model runner's `compute_batch`.

    Its graphs read each token's slot from buffers that every step fills. They can be captured again, so they do not
    keep the pool from growing: they are dropped when it does.
    """

    def __init__(self, processor: Any, serving: Callable[[], Serving], has_adapters: bool) -> None:
        self.has_adapters = has_adapters  # until a step has one, its graphs are the base model's
        runner, self._serving = processor.model_runner, serving
        self._inputs, self._compute = processor.inputs_and_outputs, runner.compute_batch
        self._is_fixed, self._has_graphs = runner.pad_inputs, any(processor.cb_config.cuda_graph_booleans)
        self._trims_logits = getattr(runner, "supports_logits_to_keep", lambda _: False)  # from transformers 5.14
        self._most_tokens: int = processor.max_batch_tokens
        self._buffers: dict[torch.device, Tensor] = {}
        self._captured: object = None  # the pool's addresses in the graphs
        runner.compute_batch = self._compute_batch

    def _compute_batch(self, model: Any, batch_data: dict[str, Any]) -> None:
        serving, requests = self._serving(), self._requests()
        names = [ticket.name if ticket else None for ticket in (ticket_of(one.state) for one in requests)]
        self.has_adapters = (self.has_adapters or any(names)) and serving.uses.pool is not None
        with ExitStack() as held:
            if self._has_graphs:  # a load waits for the device, which would break a capture
                held.enter_context(serving.uses.lock)
                self._drop_stale_graphs(serving.uses.pool if self.has_adapters else None)
            run = None
            if any(names) or (self._is_fixed and self.has_adapters):
                if stream := self._inputs.compute_stream:
                    held.enter_context(torch.get_device_module(stream.device).stream(stream))
                with serving.uses.locked() as pool:
                    batch = self._batch(pool, names, requests, model, batch_data)
                    self._refresh(serving.masters, pool, batch)
                    serving.uses.start(batch)
                held.callback(serving.uses.finish, batch)
                run = serving.outermost(batch)
            with serving.context.inside(run):
                self._compute(model, batch_data)

    def _requests(self) -> Sequence[Any]:
        inputs = self._inputs
        host = inputs.io_pairs[inputs.current_pair].host_io if hasattr(inputs, "io_pairs") else inputs
        requests: Sequence[Any] = host.requests_in_batch
        return requests

    def _drop_stale_graphs(self, pool: Pool | None) -> None:
        if (addresses := pool and pool.addresses) is not self._captured:
            if stream := self._inputs.compute_stream:
                stream.synchronize()
            pairs = getattr(self._inputs, "io_pairs", None)
            for holder in [pair.device_io for pair in pairs] if pairs else [self._inputs]:
                holder.graphs = type(holder.graphs)()
            self._captured = addresses

    def _batch(
        self, pool: Pool, names: Names, requests: Sequence[Any], model: Any, batch_data: Mapping[str, Any]
    ) -> Batch:
        if not self._is_fixed and len(set(names)) == 1:
            return self._filled(pool, names[:1], part=0)
        of_tokens = [name for name, one in zip(names, requests) for _ in range(one.query_length)]
        of_logits = [name for name, one in zip(names, requests) if one.has_new_token]
        batch = self._filled(pool, _padded(of_tokens, batch_data["input_ids"].shape[1]), part=0)
        heads = None
        if self._trims_logits(model):
            heads = self._filled(pool, _padded(of_logits, len(batch_data["logits_indices"])), part=1)
        return replace(batch, is_packed=True, for_heads=heads and replace(heads, is_packed=True))

    def _filled(self, pool: Pool, names: Names, part: int) -> Batch:
        values, slots = slots_of(pool, names), dict[torch.device, Tensor]()
        for device in pool.devices:
            if device not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[device] = torch.empty(2, self._most_tokens, dtype=torch.int32, device=device)
            source = values.pin_memory() if device.type == "cuda" else values  # so the host runs ahead of the device
            slots[device] = self._buffers[device][part, : len(names)].copy_(source, non_blocking=True)
        targets = {name: pool.adapters[name].targets for name in set(names) if name is not None}
        return Batch(names, slots, targets, lambda batch: batch.slots, is_for_all=True)

    def _refresh(self, masters: Masters, pool: Pool, batch: Batch) -> None:
        trained = [name for name in batch.targets if name in masters.adapters]
        if trained and (stream := self._inputs.compute_stream) and stream.device.type == "cuda":
            stream.wait_stream(torch.cuda.default_stream(stream.device))  # for the optimizer
        for name in trained:
            masters.adapters[name].refresh(pool.adapters[name].slot)


def _padded(names: Names, length: int) -> Names:
    return [*names, *[None] * (length - len(names))]
