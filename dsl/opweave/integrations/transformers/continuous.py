"""Continuous batching, as in `generate_batch`. Its manager runs the model in a thread of its own, on packed rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from ...errors import ArgumentError
from .passes import Context, Pass
from .pool import Loaded

_SERVED = "_opweave_adapter"


@dataclass(frozen=True)
class Served:
    """A manager keeps the adapter that it was made with, since its cached prefixes and its graphs hold that one."""

    name: str
    loaded: Loaded
    hold: Callable[[], AbstractContextManager[Pass]]  # keeps it in its slot
    release: Callable[[], None]  # once the manager's graphs are gone


def managing(model: Any, context: Context, serve: Callable[[str], Served]) -> Callable[..., Any]:
    """A stand-in for `init_continuous_batching`, which the other ways in call."""
    init = model.init_continuous_batching

    def name_in_use() -> str | None:
        if (run := context.eager.get()) is None:
            return None
        if not run.batch.is_uniform:
            raise ArgumentError("use() got several names, and continuous batching mixes its requests; give one string")
        return run.batch.names[0]

    @functools.wraps(init)
    def with_the_adapter(*arguments: Any, **keywords: Any) -> Any:
        served = None if (name := name_in_use()) is None else serve(name)
        if (kept := getattr(model, "_cached_continuous_batching_manager", None)) is not None:
            _check_same(kept, served)
        manager = init(*arguments, **keywords)
        if manager is not kept:
            add_request = manager.add_request

            def checked(*arguments: Any, **keywords: Any) -> Any:
                if context.eager.get():
                    _check_same(manager, None if (name := name_in_use()) is None else serve(name))
                return add_request(*arguments, **keywords)

            manager.add_request = checked
            if served:
                _bind(manager, served, context)
        return manager

    return with_the_adapter


def _check_same(manager: Any, wanted: Served | None) -> None:
    own = getattr(manager, _SERVED, None)
    if (own and own.loaded) is not (wanted and wanted.loaded):
        raise ArgumentError(
            f"this continuous batching manager was made for {f'adapter {own.name!r}' if own else 'the base model'}, "
            "and keeps its results. Make another inside use(), after destroy_cached_continuous_batching_manager()"
        )


def _bind(manager: Any, served: Served, context: Context) -> None:
    if not hasattr(manager, "_run_generation_loop"):
        raise ArgumentError("Adapters cannot reach the thread of this transformers' continuous batching; use generate")
    warmup, start, loop, destroy = manager.warmup, manager.start, manager._run_generation_loop, manager.destroy

    def warmup_inside() -> None:
        with served.hold() as run, context.inside(run):
            warmup()

    def start_inside() -> None:
        if manager.is_running():
            start()
            return
        held = ExitStack()  # from here, so that nothing unloads the adapter before the thread runs
        run = held.enter_context(served.hold())

        def loop_inside(*arguments: Any, **keywords: Any) -> None:
            with held, context.inside(run):
                loop(*arguments, **keywords)

        manager._run_generation_loop = loop_inside
        try:
            start()
        except BaseException:
            held.close()
            raise

    def destroy_and_release() -> None:
        destroy()
        served.release()

    manager.warmup, manager.start, manager.destroy = warmup_inside, start_inside, destroy_and_release
    setattr(manager, _SERVED, served)
