"""`warm`: compile ahead whatever later calls with the same widths, dtypes and layouts can need."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..codegen.target import Target
from ..errors import ArgumentError
from ..integrations.serving import variants
from ..integrations.serving.models import model_layers
from ..integrations.serving.variants import Host
from ..ir.parameters import StaticParameter, TensorParameter
from ..ir.program import sizes_in
from ..runtime import cache
from ..runtime.backend import backend_for, compile_units
from ..runtime.binding import bind
from ..runtime.op import Op, program_for
from ..runtime.routing import route_rows
from ..schedules.choices import TYPICAL_ROWS, TYPICAL_SLOTS, Overrides
from ..testing.cases import Case, forms_of
from .common import BatchInvariant, DeviceName, find_device, find_op, progress, read_settings

# A stage's rows may be a multiple of a size, and doubling that meets every bucket.
_RUN_TIME_SIZES = [2**power for power in range(TYPICAL_ROWS[-1].bit_length())]


def warm(
    words: Annotated[list[str] | None, typer.Argument(metavar="[OP] [NAME=VALUE]...")] = None,
    device: DeviceName = None,
    batch_invariant: BatchInvariant = False,
    host: Annotated[Host | None, typer.Option(help="In place of an OP: this server's LoRA layers.")] = None,
    config: Annotated[Path | None, typer.Option(help="With --host: the model's config.json or folder.")] = None,
    rank: Annotated[int | None, typer.Option(min=1, help="With --host: its --max-lora-rank.")] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option("--tensor-parallel", "--tp", min=1, help="With --host.")
    ] = None,
    fully_sharded: Annotated[bool, typer.Option("--fully-sharded", help="As vLLM's --fully-sharded-loras.")] = False,
) -> None:
    """Compile an op, or a model's LoRA layers in vLLM or SGLang, into the disk cache, for every token count.

    Optional arguments, flags, plans and index dtypes that are not named are compiled in each of their forms.
    """
    names = [word for word in words or () if "=" not in word.rpartition(":")[2]][:1]
    settings = read_settings([word for word in words or () if word not in names])
    if bool(names) == bool(host):
        raise ArgumentError("give either an OP with its sizes, or --host with a model's --config")
    if host:
        if config is None or rank is None:
            raise ArgumentError("--host needs the model's --config and the pool's --rank")
        layers = model_layers(host, config, rank, tensor_parallel or 1, fully_sharded, settings)
        name, target = str(host), backend_for(find_device(device)).target
        sources = variants.sources(layers, target, batch_invariant)
    else:
        if config or rank or tensor_parallel or fully_sharded:
            raise ArgumentError("--config, --rank, --tensor-parallel and --fully-sharded need --host")
        found, target = find_op(names[0]), backend_for(find_device(device)).target
        name, overrides = found.__name__, Overrides(batch_invariant=batch_invariant)
        sources = list(dict.fromkeys(_sources(found, settings, target, overrides)))
    try:
        with progress(f"compiling {name}", len(sources)) as steps:
            compile_units(sources, target, steps.advance)
    except KeyboardInterrupt:
        print("interrupted; what is compiled stays in the cache", file=sys.stderr, flush=True)
        os._exit(130)  # an ordinary exit would wait for the compilers' threads, which nothing can stop
    print(f"{len(sources)} programs for {name} on {target.arch} are in {cache.folder()}")


def _sources(op: Op, settings: dict[str, Any], target: Target, overrides: Overrides) -> Iterator[str]:
    spec = op._spec
    for index_dtype in ("i32", "i64"):
        options: dict[str, list[Any]] = {name: [value] for name, value in settings.items()}
        for parameter in spec.parameters:
            if isinstance(parameter, TensorParameter):
                options[parameter.name] = _ways_to_give(parameter, str(settings.get(parameter.name, "")), index_dtype)
            elif isinstance(parameter, StaticParameter) and parameter.choices:
                options.setdefault(parameter.name, list(parameter.choices))
        names = [symbol.name for symbol in spec.sizes if symbol.runtime]
        # A product of two equal sizes would step over every other bucket.
        factors = (1, 2) if len(names) > 1 else (1,)
        for values, rows, factor in itertools.product(itertools.product(*options.values()), _RUN_TIME_SIZES, factors):
            sizes = {name: rows * (factor if name == names[0] else 1) for name in names}
            binding = bind(spec, Case(op, **dict(zip(options, values)) | sizes).arguments("meta"))
            variant = op._variants.get(binding, target, overrides)
            pools = sizes_in(*(count for planner in variant.planners for count in planner.slot_counts))
            for slots in [{}, *({pool: count} for pool in pools for count in TYPICAL_SLOTS)]:
                yield from variant.program(variant.rows({**binding.sizes, **slots})).units
        if any(isinstance(parameter, TensorParameter) and parameter.type.grouped for parameter in spec.parameters):
            routing = Case(route_rows, T=1, L=1, CAPACITY=1, WORDS=64, indices=index_dtype)
            yield from program_for(route_rows, routing.arguments("meta"), target).units


def _ways_to_give(parameter: TensorParameter, given: str, index_dtype: str) -> list[str]:
    forms, words = forms_of(parameter), set(given.split("+"))
    groups = [("absent", "given", "short"), ("plan", "bare"), ("i32", "i64")]
    open_groups = [[word for word in group if word in forms] for group in groups if not words & set(group)]
    if parameter.type.refinement and not words & {"i32", "i64"}:
        open_groups[-1] = [index_dtype]
    return ["+".join(filter(None, (given, *chosen))) for chosen in itertools.product(*filter(None, open_groups))]
