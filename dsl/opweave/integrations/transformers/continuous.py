"""Continuous batching, as in `generate_batch`, with an adapter for each request. The manager has its own thread."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ...errors import ArgumentError
from .batching_hooks import check_hooks, missing_hook, wrap
from .own_modules import writes_to_the_cache
from .packed_steps import Names, Serving, Steps
from .passes import Pass
from .patches import Patches
from .pool import SERIALS, Loaded
from .tickets import Prefixes, Ticket, give, sequence_ids, ticket_of

_OURS, _TICKET = "_opweave_adapters", "_opweave_ticket"
_FROM_USE: Any = object()


def install(model: Any, patches: Patches, serving: Serving) -> None:
    init, generate_batch = model.init_continuous_batching, model.generate_batch

    @functools.wraps(init)
    def with_adapters(*arguments: Any, **keywords: Any) -> Any:
        names = _names_in_use(serving) or [None]
        if any(names):
            check_hooks()
        manager = init(*arguments, **keywords)
        requests = getattr(manager, _OURS, None) or _Requests(manager, serving)
        requests.serve(serving, names[0] if len(set(names)) == 1 else None)
        return manager

    @functools.wraps(generate_batch)
    def for_their_adapters(inputs: Any, *arguments: Any, adapter: Any = _FROM_USE, **keywords: Any) -> Any:
        """transformers only logs an error that comes as it adds the requests."""
        names = _for_each("generate_batch", serving, adapter, len(inputs), None)
        if not any(names):
            with serving.context.inside(None):
                return generate_batch(inputs, *arguments, **keywords)
        with _admitted("generate_batch", serving, names) as run, serving.context.inside(run):
            return generate_batch(inputs, *arguments, **keywords)

    patches.put(model, "init_continuous_batching", with_adapters)
    patches.put(model, "generate_batch", for_their_adapters)


class _Prompt(list[int]):
    """`add_requests` sorts its inputs, so each carries its ticket."""

    ticket: Ticket | None


class _Requests:
    """A manager's. An adapter is in use from a request's arrival to its last token."""

    def __init__(self, manager: Any, serving: Serving) -> None:
        self._manager, self._serving = manager, serving
        self._default: str | None = None
        self._open: dict[str, deque[str]] = {}  # an id may come again before its cancellation is through
        self._lock = threading.Lock()
        self._wants_graphs_with_adapters = False
        self._is_too_late = manager.is_running()
        wrap(manager, "add_request", self._add_request)
        wrap(manager, "add_requests", self._add_requests)
        setattr(manager, _OURS, self)
        if missing_hook() or self._is_too_late:
            return
        wrap(manager, "warmup", self._warmup)
        wrap(manager, "destroy", self._destroy)
        wrap(manager, "_get_batch_processor", self._get_batch_processor)
        wrap(manager.input_queue, "put", self._put)
        wrap(manager.output_router, "deliver", self._deliver)
        wrap(manager.output_router, "deliver_batch", self._deliver_batch)

    def serve(self, serving: Serving, default: str | None) -> None:
        """transformers may keep a manager for later calls, and so for later `Adapters`."""
        self._serving, self._default = serving, default
        self._wants_graphs_with_adapters |= any(_names_in_use(serving) or ())
        with serving.uses.lock:
            serving.uses.servers.add(self)

    def names_in_use(self) -> Collection[str]:
        with self._lock:
            names = {name for own in self._open.values() for name in own}
        return names | {self._default} if self._default and self._manager.is_running() else names

    def _add_request(self, add: Any, input_ids: Any, *arguments: Any, adapter: Any = _FROM_USE, **keywords: Any) -> Any:
        if isinstance(input_ids, _Prompt):
            return add(input_ids, *arguments, **keywords, **{_TICKET: input_ids.ticket} if input_ids.ticket else {})
        with self._prompts("add_request", [input_ids], adapter) as (prompt,):
            return self._add_request(add, prompt, *arguments, **keywords)

    def _add_requests(self, add: Any, inputs: Any, *arguments: Any, adapter: Any = _FROM_USE, **keywords: Any) -> Any:
        with self._prompts("add_requests", inputs, adapter) as prompts:
            return add(prompts, *arguments, **keywords)

    @contextmanager
    def _prompts(self, caller: str, inputs: Sequence[Iterable[int]], adapter: Any) -> Iterator[list[_Prompt]]:
        serving, prompts = self._serving, [_Prompt(one) for one in inputs]
        names = _for_each(caller, serving, adapter, len(prompts), self._default)
        if any(names) and self._is_too_late:
            raise ArgumentError(f"{caller}: this manager was started before Adapters(model); make another")
        with ExitStack() as held:
            tickets: dict[str | None, Ticket] = {}
            if any(names):
                held.enter_context(_admitted(caller, serving, list(dict.fromkeys(names))))
                with serving.uses.locked() as pool:
                    tickets = {name: self._ticket(name, pool.adapters[name]) for name in set(names) if name}
            for prompt, name in zip(prompts, names):
                prompt.ticket = tickets.get(name)
            yield prompts

    def _ticket(self, name: str, loaded: Loaded) -> Ticket:
        """Nothing tells when an optimizer has stepped, so a trainable adapter shares blocks only within one call."""
        return Ticket(name, next(SERIALS) if name in self._serving.masters.adapters else loaded.serial)

    def _put(self, put: Any, state: Any, *arguments: Any, **keywords: Any) -> None:
        ids: Collection[str] = ()
        if ticket := state.logit_processor_kwargs.pop(_TICKET, None):
            give(state, ticket)
            with self._lock:
                for request_id in (ids := sequence_ids(state)):
                    self._open.setdefault(request_id, deque()).append(ticket.name)
        try:
            put(state, *arguments, **keywords)
        except BaseException:
            self._close(ids)
            raise

    def _close(self, ids: Iterable[str]) -> None:
        with self._lock:
            for request_id in ids:
                if names := self._open.get(request_id):
                    names.popleft()
                    if not names:
                        del self._open[request_id]

    def _deliver(self, deliver: Any, output: Any) -> None:
        self._close_finished([output])
        deliver(output)

    def _deliver_batch(self, deliver: Any, outputs: Sequence[Any]) -> None:
        self._close_finished(outputs)
        deliver(outputs)

    def _close_finished(self, outputs: Sequence[Any]) -> None:
        """Before the caller hears of them, who may unload their adapter at once."""
        if self._open:
            self._close([one.request_id for one in outputs if one.is_finished() or one.error is not None])

    def _clear_cancelled(self, clear: Any) -> Any:
        states = clear()
        for state in filter(ticket_of, states):
            self._close(sequence_ids(state))
        return states

    def _get_batch_processor(self, get: Any) -> Any:
        with self._serving.context.inside(None):  # transformers sizes its cache by calling the model
            processor = get()
        if not hasattr(processor, _OURS):
            Prefixes(processor.cache, processor.scheduler)
            wrap(processor.scheduler, "clear_cancelled_requests", self._clear_cancelled)
            setattr(processor, _OURS, Steps(processor, lambda: self._serving, self._wants_graphs_with_adapters))
        return processor

    def _warmup(self, warmup: Any) -> None:
        self._wants_graphs_with_adapters |= any(_names_in_use(self._serving) or ())
        if steps := getattr(self._manager.batch_processor, _OURS, None):
            steps.has_adapters |= self._wants_graphs_with_adapters
        with self._serving.context.inside(None):
            warmup()

    def _destroy(self, destroy: Any) -> None:
        destroy()
        with self._lock:
            self._open.clear()


def _names_in_use(serving: Serving) -> Names | None:
    return run.batch.names if (run := serving.context.eager.get()) else None


def _for_each(caller: str, serving: Serving, adapter: Any, count: int, default: str | None) -> Names:
    """A name or None for each request."""
    if adapter is _FROM_USE:
        names, source = _names_in_use(serving) or [default], "use() got"
        if len(set(names)) == 1:
            return [names[0]] * count
    elif adapter is None or isinstance(adapter, str):
        names, source = [adapter] * count, ""
    else:
        names, source = adapter, "adapter holds"
    if not (isinstance(names, Sequence) and all(one is None or (isinstance(one, str) and one) for one in names)):
        raise ArgumentError(f"{caller}: adapter is {adapter!r:.60}, expected a name or None, or one for each request")
    if len(names) != count:
        raise ArgumentError(f"{caller}: {source} {len(names)} names for {count} requests; give one each, or one string")
    return names


@contextmanager
def _admitted(caller: str, serving: Serving, names: Names) -> Iterator[Pass]:
    """An error in a step would end all of the manager's requests, so what can be told now is refused now."""
    check_hooks()
    with serving.uses.holding(names, caller) as batch:
        with serving.uses.locked() as pool:
            held = {name: pool.adapters[name].own for name in batch.targets}
        for name, own in held.items():
            for module, one in own.modules.items() if own else ():
                if writes_to_the_cache(one.module):
                    raise ArgumentError(
                        f"{caller}: {name!r} has its own {module}, which writes to the cache; serve it with generate()"
                    )
        yield serving.outermost(batch)
