"""`warm`: compile ahead whatever later calls with the same widths, dtypes and layouts can need."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

from ..codegen.target import Target
from ..ir.parameters import StaticParameter, TensorParameter
from ..runtime import cache
from ..runtime.backend import backend_for
from ..runtime.nvrtc import compile_cuda
from ..runtime.op import Op, program_for
from ..runtime.routing import route_rows
from ..runtime.spirv import compile_sycl
from ..schedules.choices import TYPICAL_ROWS
from ..testing.cases import Case, forms_of
from .common import DeviceName, OpName, Settings, find_device, find_op, progress, read_settings


def warm(op: OpName, settings: Settings = None, device: DeviceName = None) -> None:
    """Compile an op into the disk cache, for every token count.

    Optional arguments, flags, plans and index dtypes that are not named are compiled in each of their forms.
    """
    found, target = find_op(op), backend_for(find_device(device)).target
    sources = list(dict.fromkeys(_sources(found, read_settings(settings), target)))
    build = partial(compile_cuda, arch=target.arch) if target.dialect == "cuda" else compile_sycl
    with progress(f"compiling {found.__name__}", len(sources)) as steps, ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in as_completed([pool.submit(build, source) for source in sources]):
            job.result()
            steps.advance()
    print(f"{len(sources)} programs for {found.__name__} on {target.arch} are in {cache.folder()}")


def _sources(op: Op, settings: dict[str, Any], target: Target) -> Iterator[str]:
    spec = op._spec
    for index_dtype in ("i32", "i64"):
        options: dict[str, list[Any]] = {name: [value] for name, value in settings.items()}
        for parameter in spec.parameters:
            if isinstance(parameter, TensorParameter):
                options[parameter.name] = _ways_to_give(parameter, str(settings.get(parameter.name, "")), index_dtype)
            elif isinstance(parameter, StaticParameter) and parameter.choices:
                options.setdefault(parameter.name, list(parameter.choices))
        for values, rows in itertools.product(itertools.product(*options.values()), TYPICAL_ROWS):
            sizes = {symbol.name: rows for symbol in spec.sizes if symbol.runtime}
            yield program_for(op, Case(op, **dict(zip(options, values)) | sizes).arguments("meta"), target).source()
        if any(isinstance(parameter, TensorParameter) and parameter.type.grouped for parameter in spec.parameters):
            routing = Case(route_rows, T=1, L=1, CAPACITY=1, WORDS=64, indices=index_dtype)
            yield program_for(route_rows, routing.arguments("meta"), target).source()


def _ways_to_give(parameter: TensorParameter, given: str, index_dtype: str) -> list[str]:
    forms, words = forms_of(parameter), set(given.split("+"))
    groups = [("absent", "given", "short"), ("plan", "bare"), ("i32", "i64")]
    open_groups = [[word for word in group if word in forms] for group in groups if not words & set(group)]
    if parameter.type.refinement and not words & {"i32", "i64"}:
        open_groups[-1] = [index_dtype]
    return ["+".join(filter(None, (given, *chosen))) for chosen in itertools.product(*filter(None, open_groups))]
