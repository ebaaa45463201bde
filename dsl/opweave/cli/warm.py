"""`warm`: compile ahead whatever later calls with the same widths, dtypes and layouts can need."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from ..codegen.target import Target
from ..ir.parameters import StaticParameter, TensorParameter
from ..runtime import cache
from ..runtime.backend import backend_for, compile_unit
from ..runtime.op import Op, program_for
from ..runtime.routing import route_rows
from ..schedules.choices import TYPICAL_ROWS, Overrides
from ..testing.cases import Case, forms_of
from .common import BatchInvariant, DeviceName, OpName, Settings, find_device, find_op, progress, read_settings

# A stage's rows may be a multiple of a size, and doubling that meets every bucket.
_RUN_TIME_SIZES = [2**power for power in range(TYPICAL_ROWS[-1].bit_length())]


def warm(
    op: OpName, settings: Settings = None, device: DeviceName = None, batch_invariant: BatchInvariant = False
) -> None:
    """Compile an op into the disk cache, for every token count.

    Optional arguments, flags, plans and index dtypes that are not named are compiled in each of their forms.
    """
    found, target = find_op(op), backend_for(find_device(device)).target
    sources = list(
        dict.fromkeys(_sources(found, read_settings(settings), target, Overrides(batch_invariant=batch_invariant)))
    )
    with progress(f"compiling {found.__name__}", len(sources)) as steps, ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in as_completed([pool.submit(compile_unit, source, target) for source in sources]):
            job.result()
            steps.advance()
    print(f"{len(sources)} programs for {found.__name__} on {target.arch} are in {cache.folder()}")


def _sources(op: Op, settings: dict[str, Any], target: Target, overrides: Overrides) -> Iterator[str]:
    spec = op._spec
    for index_dtype in ("i32", "i64"):
        options: dict[str, list[Any]] = {name: [value] for name, value in settings.items()}
        for parameter in spec.parameters:
            if isinstance(parameter, TensorParameter):
                options[parameter.name] = _ways_to_give(parameter, str(settings.get(parameter.name, "")), index_dtype)
            elif isinstance(parameter, StaticParameter) and parameter.choices:
                options.setdefault(parameter.name, list(parameter.choices))
        for values, rows in itertools.product(itertools.product(*options.values()), _RUN_TIME_SIZES):
            sizes = {symbol.name: rows for symbol in spec.sizes if symbol.runtime}
            case = Case(op, **dict(zip(options, values)) | sizes)
            yield from program_for(op, case.arguments("meta"), target, overrides).units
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
