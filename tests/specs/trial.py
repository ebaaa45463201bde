"""One spec with its sizes and data: run as plain Python, run through opweave, and compared."""

import itertools
import linecache
import math
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

import opweave as ow
from opweave.codegen.target import TARGETS
from opweave.reference.evaluator import Evaluator
from opweave.runtime.backend import compile_unit
from opweave.runtime.binding import bind
from opweave.runtime.op import current_overrides, overriding, program_for, target_on
from opweave.schedules.choices import NO_OVERRIDES, Choice
from opweave.testing import MismatchError, evaluate, forcing
from opweave.transforms.codes import multiply_codes
from opweave.transforms.pipeline import PASSES

from .arithmetic import Real, Undecided
from .plain import Array, OutOfRange, TooLong, Type, plain_function
from .slopes import check_gradients

RUNTIME_SIZES, FIXED_SIZES = ("T", "U"), ("N", "K", "G", "D")
FORMS = {"cpu": ("passes", "cpu", "emulated", "compiled"), "cuda": ("cuda",)}
DTYPES = {
    "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn,
    "i64": torch.int64, "i32": torch.int32, "i8": torch.int8, "u8": torch.uint8,
}  # fmt: skip
_MARGIN = 64  # elements around each tensor, which no kernel may write, and which spoil a result if one reads them
_EXTREMES = [sign * (2**power - step) for power in (30, 31, 32, 62, 63) for step in (0, 1, 3) for sign in (1, -1)]
_numbers = itertools.count()


@dataclass
class Trial:
    """An integer tensor whose name starts with `wild` holds extreme values, and one with `far` large positions."""

    source: str
    sizes: dict = field(default_factory=dict)
    seed: int = 0
    schedule: str | None = None
    layouts: dict = field(default_factory=dict)  # "transposed" or "shifted", by the tensor's name
    config: int = 0  # chooses another than the usual one for each kernel of `steps` and `top_k`

    def __repr__(self):
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if value and name != "source")
        return f'Trial("""\n{self.source.strip()}\n""", {settings})'

    def run(self, forms):
        """Raises if a form disagrees with plain Python. Counts what happened, and the schedules that ran."""
        try:
            parameters, given, wanted = self._in_plain_python()
        except Undecided:
            return Counter(["undecided"])
        try:
            op, seen = self.declared(), Counter()
            for form in forms:
                with forcing(gpu_forms=form == "emulated"):
                    seen += self._run_form(op, form, parameters, given, wanted)
        except ow.SpecError as error:
            if error.__cause__:  # a Python error while tracing is no refusal
                raise
            return Counter(["refused"])
        return Counter(["out of range" if wanted is None else "passed", *seen])

    def _in_plain_python(self):
        """It halves the largest size for as long as Python would take too long."""
        while True:
            try:
                function, parameters = plain_function(self.source, self.sizes)
                given = self._values(parameters)
                return parameters, given, _results(function, given)
            except TooLong:
                largest = max(self.sizes, key=self.sizes.get, default=None)
                if self.sizes.get(largest, 0) <= 4:
                    raise Undecided from None
                self.sizes = self.sizes | {largest: self.sizes[largest] // 2}

    def declared(self):
        scope = {name: ow.Size(runtime=name in RUNTIME_SIZES) for name in (*RUNTIME_SIZES, *FIXED_SIZES)}
        file = f"<generated spec {next(_numbers)}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), scope := scope | {"ow": ow, "__name__": __name__})
        return scope["spec"]

    def _values(self, parameters):
        chance = random.Random(self.seed)
        kinds = {name: one.default for name, one in parameters.items()}
        return {name: _filled(name, kind, chance) if isinstance(kind, Type) else kind for name, kind in kinds.items()}

    def _run_form(self, op, form, parameters, given, wanted):
        device, chance = "cuda" if form == "cuda" else "cpu", random.Random(self.seed)
        arguments = {
            name: _tensor(value, self.layouts.get(name), device, chance)
            if isinstance(value, Array)
            else getattr(value, "value", value)
            for name, value in given.items()
        }
        values = list(arguments.values())
        if form == "passes":
            return Counter() if wanted is None else _check_passes(op, values, wanted)
        if form == "gradients":
            return Counter(["differentiated"] if wanted and check_gradients(op, arguments, self.seed) else [])
        target = TARGETS["sm_90a"] if form == "compiled" else target_on(torch.device(device), current_overrides())
        with (
            forcing(self._schedule_that_fits(op, values, target), gpu_forms=form == "emulated"),
            self._configs(op, values, target),
        ):
            program = program_for(op, values, target, current_overrides())
            if form == "compiled":
                for source in program.units:
                    compile_unit(source, target)
            elif wanted is None:
                with suppress(ow.BadValueError):
                    _call(op, arguments, parameters)
            else:
                if form != "emulated":
                    _check_evaluator(evaluate(op, *values), wanted)
                for name, got in _call(op, arguments, parameters).items():
                    _compare(f"{form}: {name}", got, wanted[name])
        return Counter(f"schedule {kernel.schedule}" for kernel in program.kernels)

    def _configs(self, op, values, target):
        chance, choice = random.Random(self.config), Choice()
        for kernel in program_for(op, values, target, current_overrides()).kernels if self.config else ():
            if kernel.options and kernel.schedule in ("steps", "top_k"):
                small = [one for _, one in kernel.options.rankings()[0] if one.threads <= 128 and one.parts <= 8]
                choice = choice.having(kernel.number, chance.choice(small))
        return overriding(choice=choice if choice.configs else None)

    def _schedule_that_fits(self, op, values, target):
        with suppress(ow.ScheduleError), forcing(self.schedule):
            program_for(op, values, target, current_overrides())
            return self.schedule


def _filled(name, kind, chance):
    count = len(Array(kind).elements)
    if kind.promise in ("lengths", "offsets"):
        edges = sorted(chance.randint(0, kind.limit) for _ in range(count))
        return Array(kind, edges if kind.promise == "offsets" else [b - a for a, b in zip([0, *edges], edges)])
    if kind.is_unique:
        if count > kind.limit and not kind.has_none:
            raise Undecided
        return Array(kind, chance.sample([*range(kind.limit), *[-1] * count * kind.has_none], count))
    choices = range(-3, 7)
    if kind.promise:
        choices = range(-kind.has_none, kind.limit + (kind.promise == "extent"))
        choices = chance.sample(choices, min(len(choices), chance.choice([2, 100])))  # few values collide more
    elif kind.dtype in ("f32", "f16", "bf16", "e4m3"):
        choices = [Real(float(value)) for value in (-3, -2, -1, -0.5, 0, 1, 1, 2, 3)]
    elif kind.dtype in ("i8", "u8", "i4", "u4"):
        choices = {"i8": range(-128, 128), "u8": range(256), "i4": range(-8, 8), "u4": range(16)}[kind.dtype]
    elif name.startswith(("wild", "far")):
        most = 2 ** (63 if kind.dtype == "i64" else 31)
        near = [start + step for start in _EXTREMES for step in choices if abs(start) <= 2**62]
        choices = [
            one
            for one in ([*_EXTREMES, *choices, *[-most] * 4] if name.startswith("wild") else near)
            if -most <= one < most
        ]
    if count and not choices:
        raise Undecided
    return Array(kind, [chance.choice(choices) for _ in range(count)])


def _results(function, given):
    """By the arguments' names and the results' numbers, or None if an access leaves its tensor."""
    own = {name: Array(one.kind, one.elements) if isinstance(one, Array) else one for name, one in given.items()}
    try:
        returned = function(**own)
    except OutOfRange:
        return None
    return own | dict(enumerate(returned if isinstance(returned, tuple) else [returned] if returned else []))


def _tensor(array, layout, device, chance):
    kind, numbers = array.kind, [getattr(element, "value", element) for element in array.elements]
    is_float = any(isinstance(number, float) for number in numbers)
    values = torch.tensor(numbers, dtype=torch.float64 if is_float else torch.int64).view(kind.shape)
    if kind.packed_axis is not None:
        codes = values.movedim(kind.packed_axis, -1) & 15
        codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        values = (codes[..., ::2] | codes[..., 1::2] << 4).movedim(-1, kind.packed_axis)
    dtype = DTYPES.get(kind.dtype) or (chance.choice([torch.int32, torch.int64]) if kind.promise else torch.uint8)
    memory = torch.full([values.numel() + 2 * _MARGIN], math.nan if dtype.is_floating_point else 99.0).to(device, dtype)
    start, axes = _MARGIN + (layout == "shifted"), list(range(values.dim()))[:: -1 if layout == "transposed" else 1]
    tensor = memory[start : start + values.numel()].view([values.shape[axis] for axis in axes]).permute(axes)
    return tensor.copy_(values.to(dtype))


def _call(op, arguments, parameters):
    """What it wrote and returned."""

    def margins(tensor):
        memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        start = tensor.storage_offset() * tensor.element_size()
        return torch.cat([memory[:start], memory[start + tensor.numel() * tensor.element_size() :]])

    written = {name: value for name, value in arguments.items() if parameters[name].annotation == "InOut"}
    before = {name: margins(tensor) for name, tensor in written.items()}
    returned = op(*arguments.values())
    for name, tensor in written.items():
        if not torch.equal(margins(tensor), before[name]):
            raise MismatchError(f"the op wrote outside {name}")
    return written | dict(
        enumerate(returned if isinstance(returned, tuple) else () if returned is None else [returned])
    )


def _check_passes(op, values, wanted):
    """The evaluator runs what each pass makes: of the spec itself, and of what the passes before it have made."""
    binding, seen = bind(op._spec, values), Counter()
    first = before = op._variants.get(binding, TARGETS["sm_90a"], NO_OVERRIDES).specialized[0]
    for run in (multiply_codes, *PASSES):
        for source in dict.fromkeys([first, before]):
            if (body := run(source, TARGETS["sm_90a"])) != source:
                seen[f"pass {run.__name__}"] = 1
                _check_evaluator(_evaluated(body, binding), wanted, f"after {run.__name__}")
        before = body
    return seen


def _evaluated(body, binding):
    tensors, given = {tensor.name: tensor for tensor in body.tensors}, binding.logical_tensors()
    given = {name: one.reshape(binding.shape(tensors[name].shape)) for name, one in given.items()}
    results = Evaluator(body, binding.sizes, binding.dtypes, given, binding.scalars, binding.device).run()
    return {
        name: replace(one, value=one.value.view(binding.shape(tensors[name].given_shape)))
        for name, one in results.items()
    }


def _check_evaluator(expected, wanted, what="the evaluator"):
    """Users check their kernels against the evaluator, so it must be right too."""
    for name, result in expected.items():
        key = int(name[3:]) if name.startswith("out") and name[3:].isdigit() else name
        if key in wanted:
            _compare(f"{what}: {name}", result.value, wanted[key])


def _compare(name, got, array):
    if tuple(got.shape) != array.kind.shape:
        raise MismatchError(f"{name} has shape {list(got.shape)}, expected {list(array.kind.shape)}")
    for at, (one, want) in enumerate(zip(got.flatten().tolist(), array.elements)):
        if isinstance(want, Real) and not abs(one - want.value) <= 4 * want.error:
            raise MismatchError(f"{name}: element {at} is {one}, expected {want.value} within {4 * want.error:.3g}")
        if isinstance(want, int) and one != want:
            raise MismatchError(f"{name}: element {at} is {one}, expected {want}")
