"""`warm`: compile ahead whatever later calls with the same widths, dtypes and layouts can need."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..codegen.target import Target
from ..errors import ArgumentError
from ..integrations.serving import variants
from ..integrations.serving.expert_models import expert_layers
from ..integrations.serving.models import model_layers
from ..integrations.serving.variants import Host, Sharded, Whole
from ..ir.parameters import StaticParameter, TensorParameter
from ..ir.program import sizes_in
from ..runtime import cache
from ..runtime.backend import backend_for, compile_units
from ..runtime.binding import Binding, bind
from ..runtime.op import Op, program_for
from ..runtime.routing import route_rows
from ..runtime.variants import Variant, first_of_each_program
from ..schedules.choices import TYPICAL_ROWS, TYPICAL_SLOTS, Overrides
from ..testing.cases import Case, forms_of
from ..tune import model_cases
from ..tune.cells import rows_for_each
from .common import (
    Backward,
    BatchInvariant,
    DeviceName,
    ExpertParallel,
    Unfused,
    Wrt,
    cases_for,
    find_device,
    find_op,
    progress,
    read_settings,
    read_wanted,
)

# A stage's rows may be a multiple of a size, and doubling that meets every bucket.
_RUN_TIME_SIZES = [2**power for power in range(TYPICAL_ROWS[-1].bit_length())]


def warm(
    words: Annotated[list[str] | None, typer.Argument(metavar="[OP] [NAME=VALUE]...")] = None,
    device: DeviceName = None,
    batch_invariant: BatchInvariant = False,
    host: Annotated[Host | None, typer.Option(help="In place of an OP: this server's LoRA layers.")] = None,
    config: Annotated[Path | None, typer.Option(help="A model's config.json or folder, for its sizes.")] = None,
    rank: Annotated[int | None, typer.Option(min=1, help="With --config: the pool's rank.")] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option("--tensor-parallel", "--tp", min=1, help="With --config.")
    ] = None,
    expert_parallel: ExpertParallel = None,
    fully_sharded: Annotated[bool, typer.Option("--fully-sharded", help="As vLLM's --fully-sharded-loras.")] = False,
    unfused: Unfused = False,
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Compile an op, or a model's LoRA layers in vLLM or SGLang, into the disk cache, for every token count.

    Optional arguments, flags, plans and index dtypes that are not named are compiled in each of their forms.
    """
    names = [word for word in words or () if "=" not in word.rpartition(":")[2]][:1]
    settings = read_settings([word for word in words or () if word not in names])
    shards = tensor_parallel or 1, expert_parallel or 1
    if bool(names) == bool(host):
        raise ArgumentError("give either an OP with its sizes, or --host with a model's --config")
    if host:
        if read_wanted(backward, wrt) or backward:
            raise ArgumentError("a server does not train, so --backward goes with an OP and not with --host")
        if config is None or rank is None:
            raise ArgumentError("--host needs the model's --config and the pool's --rank")
        if unfused:
            raise ArgumentError("--unfused is transformers' layout, so it goes with an OP and not with --host")
        layers = model_layers(host, config, rank, shards[0], fully_sharded, settings)
        dtype = next(one.dtype for one in layers if isinstance(one, Whole | Sharded))
        layers += expert_layers(host, config, dtype, rank, *shards, fully_sharded)
        name, target = str(host), backend_for(find_device(device)).target
        sources = variants.sources(layers, target, batch_invariant)
    else:
        if fully_sharded or (not config and (rank or tensor_parallel or expert_parallel or unfused)):
            raise ArgumentError("--rank, --tp, --ep and --unfused need --config, and --fully-sharded needs --host")
        name, target = find_op(names[0]).__name__, backend_for(find_device(device)).target
        calls = [(find_op(names[0]), settings)]
        if config:
            cases = model_cases(
                config, ranks=[rank or 16], tokens=[1], tensor_parallel=shards[0], expert_parallel=shards[1],
                fused=not unfused, ops=names, settings=settings,
            )  # fmt: skip
            calls = [(case.op, _for_any_batch(case, settings)) for case in cases]
        overrides = Overrides(batch_invariant=batch_invariant)
        cases_of = partial(cases_for, backward=backward, wrt=wrt)
        sources = [*dict.fromkeys(source for call in calls for source in _sources(*call, cases_of, target, overrides))]
    try:
        with progress(f"compiling {name}", len(sources)) as steps:
            compile_units(sources, target, steps.advance)
    except KeyboardInterrupt:
        print("interrupted; what is compiled stays in the cache", file=sys.stderr, flush=True)
        os._exit(130)  # an ordinary exit would wait for the compilers' threads, which nothing can stop
    print(f"{len(sources)} programs for {name} on {target.arch} are in {cache.folder()}")


def _for_any_batch(case: Case, given: dict[str, Any]) -> dict[str, Any]:
    of_the_batch = {"T", "L", "plan", "shards"} - given.keys()  # what is not named is compiled in each form
    return {name: value for name, value in case.settings.items() if name not in of_the_batch}


def _sources(
    op: Op, settings: dict[str, Any], cases_of: Callable[[Case], list[Case]], target: Target, overrides: Overrides
) -> Iterator[str]:
    spec, refusals, has_a_form = op._spec, [], False
    run_time = [symbol.name for symbol in spec.sizes if symbol.runtime]
    for index_dtype in ("i32", "i64"):
        options: dict[str, list[Any]] = {name: [value] for name, value in settings.items()}
        for parameter in spec.parameters:
            if isinstance(parameter, TensorParameter):
                options[parameter.name] = _ways_to_give(parameter, str(settings.get(parameter.name, "")), index_dtype)
            elif isinstance(parameter, StaticParameter) and parameter.choices:
                options.setdefault(parameter.name, list(parameter.choices))
        for values in itertools.product(*options.values()):
            try:
                for case in cases_of(Case(op, **dict(zip(options, values)) | dict.fromkeys(run_time, 1))):
                    yield from _of_one_form(case, target, overrides)
                has_a_form = True
            except ArgumentError as refusal:  # as of an activation without a gate, at the widths of one with it
                refusals.append(refusal)
        if any(isinstance(parameter, TensorParameter) and parameter.type.grouped for parameter in spec.parameters):
            routing = Case(route_rows, T=1, L=1, CAPACITY=1, WORDS=64, indices=index_dtype)
            yield from program_for(route_rows, routing.arguments("meta"), target).units
    if not has_a_form:
        raise refusals[0]


def _of_one_form(case: Case, target: Target, overrides: Overrides) -> Iterator[str]:
    op = case.op
    names = [symbol.name for symbol in op._spec.sizes if symbol.runtime]

    def bound(rows: int, factor: int = 1) -> tuple[Binding, Variant]:
        sizes = {name: rows * factor if name == names[0] else min(rows, _RUN_TIME_SIZES[-1]) for name in names}
        binding = bind(op._spec, case._maker(**sizes)(op).arguments("meta"))
        return binding, op._variants.get(binding, target, overrides)

    multiple = rows_for_each(bound(1)[1], names[0]) if names else 1
    starts = first_of_each_program(multiple) if multiple > 1 else []
    # A product of two equal sizes would step over every other bucket.
    for size in itertools.product(sorted({*_RUN_TIME_SIZES, *starts}), (1, 2) if len(names) > 1 else (1,)):
        binding, variant = bound(*size)
        pools = sizes_in(*(count for planner in variant.planners for count in planner.slot_counts))
        for slots in [{}, *({pool: count} for pool in pools for count in TYPICAL_SLOTS)]:
            yield from variant.program(variant.rows({**binding.sizes, **slots})).units


def _ways_to_give(parameter: TensorParameter, given: str, index_dtype: str) -> list[str]:
    forms, words = forms_of(parameter), set(given.split("+"))
    groups = [("absent", "given", "short"), ("plan", "bare"), ("i32", "i64")]
    open_groups = [[word for word in group if word in forms] for group in groups if not words & set(group)]
    if parameter.type.refinement and not words & {"i32", "i64"}:
        open_groups[-1] = [index_dtype]
    return ["+".join(filter(None, (given, *chosen))) for chosen in itertools.product(*filter(None, open_groups))]
