"""A spec's source as it is being written, and the expressions to write in it. Each first choice is the plainest."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

from hypothesis import strategies as st

from .trial import FIXED_SIZES, RUNTIME_SIZES

SIZES = (*RUNTIME_SIZES, *FIXED_SIZES)
FLOATS = ("f32", "bf16", "f16")
SMALL_CONSTANTS = (1, 2, 3, -1, 4, -2, 7, 8, -5, 16)
LARGE_CONSTANTS = (
    0x5851F42D4C957F2D, 2654435761, -0x61C8864680B583EB, 2**31, 2**31 - 1, -(2**31), 2**32, 2**40 + 1, 2**62, 2**63 - 1,
)  # fmt: skip


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple
    is_written: bool = False

    @property
    def is_float(self):
        return self.dtype in (*FLOATS, "e4m3")


class Writer:
    def __init__(self, draw):
        self._draw, self._counts = draw, {}
        self.parameters, self.allocations, self.lines, self.returned = {}, [], [], []
        self.tensors = []  # that later code may use
        self.loops = {}  # each open loop's variable, and a size that it stays below
        self.depth = 1
        self.dtype = self.pick(*FLOATS)

    def pick(self, *choices):
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def one_in(self, count):
        return self._draw(st.integers(1, count)) == count

    def some(self, *makers):
        return self.pick(*makers)()

    def name(self, stem):
        self._counts[stem] = number = self._counts.get(stem, -1) + 1
        return f"{stem}{number}"

    def source(self):
        body = [*(f"    {line}" for line in self.allocations), *self.lines]
        body += [f"    return {', '.join(self.returned)}"] * bool(self.returned)
        parameters = [f"{name}: {kind}" for name, kind in self.parameters.items()]
        used = set(re.findall(r"\b[A-Z]\b", " ".join([*parameters, *body])))
        axes = [axis for kind in self.parameters.values() for axis in re.findall(r"(?<=[\[ ])[A-Z](?=[,\]])", kind)]
        parameters += [f"size_{size}: ow.Int = {size}" for size in SIZES if size in used and axes.count(size) == 0]
        if not any("[" in kind for kind in self.parameters.values()):
            parameters.append("device: ow.In = ow.f32[1]")
        return "\n".join(["@ow.op", "def spec(", *(f"    {one}," for one in parameters), "):", *body, ""])

    # Statements.

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header, **loops):
        self.line(f"{header}:")
        self.depth += 1
        with self.inside(**loops):
            yield
        self.depth -= 1

    @contextmanager
    def inside(self, **loops):
        outer, self.loops = self.loops, self.loops | loops
        yield
        self.loops = outer

    def grid(self, **loops):
        if len(loops) == 1:
            return self.block("for {} in ow.span({})".format(*loops, *loops.values()), **loops)
        return self.block(f"for {', '.join(loops)} in ow.grid({', '.join(loops.values())})", **loops)

    @contextmanager
    def maybe_guarded(self, odds=4, *conditions):
        if self.one_in(odds):
            with self.block(f"with ow.when({self.some(*conditions, self.condition)})"):
                yield
        else:
            yield

    def bounds(self, size):
        """The arguments of a span that stays within a size, as a rule."""
        return self.some(
            *[lambda: size] * 5,
            lambda: self.refined(f"extent({size})"),
            lambda: f"{self.refined(f'extent({size})')}, {size}",
            lambda: f"ow.minimum({self.integer(1)}, {size})",
            lambda: f"ow.maximum({self.integer(1)}, 0), ow.minimum({self.integer(1)}, {size})",
            lambda: f"1, {size}",
            lambda: f"{size} - {self.pick(1, 3)}",
            lambda: f"ow.minimum({self.variable()} + 1, {size})",
        )

    # Tensors.

    def argument(self, stem, dtype, *shape, role="In", wrapper="{}"):
        name = self.name(stem)
        self.parameters[name] = f"ow.{role} = " + wrapper.format(f"ow.{dtype}[{', '.join(shape)}]")
        self.tensors.append(Tensor(name, dtype, shape, role == "InOut"))
        return name

    def floats(self, *shape):
        """A tensor of that shape to read: an earlier store's, or a new argument."""
        known = [one.name for one in self.tensors if one.shape == shape and one.is_float and one.is_written]
        return self.pick(*known) if known and self.one_in(2) else self.argument("x", self.some_dtype(), *shape)

    def some_dtype(self):
        return self.pick(*[self.dtype] * 7, "f32")

    def target(self, *shape, dtype=None, ways=("empty", "zeros", "InOut")):
        """A new tensor to store to. `finish` lets later code read it."""
        dtype, way = dtype or self.pick("f32", self.dtype), self.pick(*ways)
        if way == "InOut":
            name = self.name("y")
            self.parameters[name] = f"ow.InOut = ow.{dtype}[{', '.join(shape)}]"
        else:
            name = self.name("h" if way == "temp" else "out")
            self.allocations.append(f"{name} = ow.{way}(ow.{dtype}[{', '.join(shape)}])")
            self.returned += [name] * (way != "temp")
        return Tensor(name, dtype, shape, True)

    def sum_target(self, *shape, dtype=None):
        return self.target(*shape, dtype=dtype, ways=("zeros", "InOut"))

    def finish(self, tensor):
        self.tensors += [tensor] * (tensor not in self.tensors)

    def scalar(self, value):
        name = self.name("s")
        self.parameters[name] = f"ow.{'Float' if isinstance(value, float) else 'Int'} = {value}"
        return name

    def group(self):
        """The size G, as a size or as a Python int."""
        if self.one_in(2):
            self.parameters["group"] = "ow.Static = G"
            return "group"
        return "G"

    def by_loops(self, stem, dtype, most=2):
        """An element of a new argument that the open loops index directly."""
        chosen = list(dict.fromkeys(self.variable() for _ in range(self.pick(*range(1, most + 1)))))
        name = self.argument(stem, dtype, *(self.loops.get(one, "1") for one in chosen))
        return f"{name}[{', '.join(chosen)}]"

    def refined(self, promise):
        return self.by_loops("at" if promise.startswith("index") else "count", promise, 1)

    def load(self, tensor):
        return f"{tensor.name}[{', '.join(map(self.index, tensor.shape))}]"

    # Indices.

    def variable(self):
        return self.pick(*reversed(self.loops)) if self.loops else "0"

    def index(self, size):
        """For an axis of that size."""
        own = [name for name, bound in reversed(self.loops.items()) if bound == size]
        direct = [lambda: self.pick(*own)] * 12 + [lambda: f"{size} - 1 - {self.pick(*own)}"] if own else []
        return self.some(
            *direct,
            lambda: f"{self.integer(2)} % ({size})",
            lambda: f"{self.hashed()} % ({size})",
            lambda: self.refined(f"index({size})"),
            lambda: f"ow.minimum(ow.maximum({self.integer(2)}, 0), {size} - 1)",
            lambda: "0",
        )

    def axis(self, first=None):
        """An index, and the size of an axis that holds it."""
        a, b = first or self.variable(), self.variable()
        size, other, step = self.loops.get(a, "1"), self.loops.get(b, "1"), self.pick(2, 3, 4, 8)
        return self.some(
            *[lambda: (a, size)] * 8,
            lambda: (f"{a} // {self.group()}", f"ow.cdiv({size}, G)"),
            lambda: (f"{a} // {step}", f"ow.cdiv({size}, {step})"),
            lambda: (f"{a} % {self.group()}", "G"),
            lambda: (f"{a} * ({other}) + {b}", f"({size}) * ({other})"),
            lambda: (f"{a} + {b}", f"{size} + {other}"),
            lambda: (f"{a} + {step}", f"{size} + {step}"),
            lambda: (f"{a} + {self.scalar(step - 1)}", f"{size} + {step}"),
            lambda: (f"{step} * {a} + 1", f"{step} * ({size})"),
            lambda: (f"{size} - 1 - {a}", size),
            lambda: (self.index(size := self.pick(*SIZES)), size),
        )

    def element(self, dtype, *variables, stem="x"):
        """Of a new argument, with an axis for each variable."""
        indices, shape = zip(*map(self.axis, variables or [None] * self.pick(1, 2)))
        return f"{self.argument(stem, dtype, *shape)}[{', '.join(indices)}]"

    # Expressions.

    def hashed(self):
        product = f"({self.integer(0)} * {self.pick(*LARGE_CONSTANTS)})"
        return self.some(
            lambda: product,
            lambda: f"({product} + {self.pick(*LARGE_CONSTANTS)})",
            lambda: f"({product} // {self.pick(3, 8, 2**33)})",
            lambda: f"({product} * {self.integer(0)})",
            lambda: f"abs({product})",
        )

    def integer(self, depth):
        known = [one for one in self.tensors if one.dtype in ("i32", "i64", "i8", "u8")]
        leaves = [
            *[self.variable] * 4 * bool(self.loops),
            lambda: self.pick(*SIZES),
            lambda: self.by_loops("n", self.pick("i32", "i64", "i8", "u8")),
            lambda: self.by_loops("wild", self.pick("i64", "i32")),
            lambda: self.scalar(self.pick(*SMALL_CONSTANTS, *LARGE_CONSTANTS)),
            *[lambda: self.load(self.pick(*known))] * bool(known and depth),
        ]
        if depth <= 0 or self.one_in(4):
            return self.some(*leaves)

        def inner():
            return self.integer(depth - 1)

        def other():
            return self.some(lambda: self.pick(*SMALL_CONSTANTS), inner, inner, lambda: self.pick(*LARGE_CONSTANTS))

        return self.some(
            *[lambda: f"({inner()} {self.pick('+', '-', '*', '//', '%')} {other()})"] * 5,
            lambda: f"({inner()} {self.pick('&', '|', '^', '<<', '>>')} {other()})",
            lambda: f"ow.{self.pick('cdiv', 'minimum', 'maximum')}({inner()}, {other()})",
            lambda: f"{self.pick('-', 'abs', '~')}({inner()})",
            lambda: f"ow.where({self.condition(depth - 1)}, {inner()}, {other()})",
            lambda: f"ow.cast(ow.{self.pick('i32', 'i8', 'i64')}, {self.some(inner, lambda: self.real(depth - 1))})",
            lambda: self.reduction(inner),
            self.hashed,
        )

    def condition(self, depth=1):
        sign = self.pick("<", ">=", "!=", "==", "<=", ">")
        simple = [
            lambda: f"{self.integer(depth)} {sign} {self.some(lambda: self.pick(0, 1, 2), lambda: self.integer(0))}",
            lambda: f"{self.real(0)} {sign} {self.pick(0, 1, -1)}",
        ]
        joined = [
            lambda: f"({self.condition(depth - 1)}) {self.pick('&', '|', '^')} ({self.condition(depth - 1)})",
            lambda: f"~({self.condition(depth - 1)})",
        ]
        return self.some(*simple * 2, *joined * (depth > 0))

    def real(self, depth):
        known = [one for one in self.tensors if one.is_float]
        leaves = [
            lambda: self.element(self.some_dtype()),
            *[lambda: self.load(self.pick(*reversed(known)))] * 2 * bool(known),
        ]
        if depth <= 0 or self.one_in(4):
            return self.some(*leaves)

        def inner():
            return self.real(depth - 1)

        def other():
            return self.some(inner, inner, lambda: self.pick(2.0, -1.0, 0.5, 0.0), lambda: self.scalar(1.5))

        return self.some(
            *[lambda: f"({inner()} {self.pick('+', '*', '-')} {other()})"] * 3,
            lambda: f"ow.where({self.condition(depth - 1)}, {inner()}, {other()})",
            lambda: self.reduction(inner),
            lambda: f"ow.{self.pick('minimum', 'maximum')}({inner()}, {other()})",
            lambda: f"ow.cast(ow.{self.dtype}, {inner()})",
            lambda: f"ow.cast(ow.f32, {self.integer(depth)} % 8)",
            lambda: f"{self.pick('-', 'abs', 'ow.tanh')}({inner()})",
            lambda: f"({inner()} / {self.pick(2, 3)})",
            self.padded,
        )

    def padded(self):
        """A load that only its own test keeps in range."""
        at, size = self.integer(2), self.pick(*SIZES)
        return f"ow.where((0 <= {at}) & ({at} < {size}), {self.floats(size)}[{at}], 0.0)"

    def reduction(self, term):
        variable, size = self.name("r"), self.pick("K", *SIZES)
        bounds = self.bounds(size)
        with self.inside(**{variable: size}):
            return f"ow.{self.pick('sum', 'sum', 'amax', 'amin')}({term()} for {variable} in ow.span({bounds}))"
