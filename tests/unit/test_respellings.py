"""Random spellings of one layer get the same schedules, and estimates within 10%."""

import linecache
import random

import pytest

import opweave as ow
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for
from opweave.testing import Case


class Spelling:
    """A spec's source. Seed 0 takes every first choice, which is the plain one."""

    def __init__(self, seed):
        self.chance, self.is_plain = random.Random(seed), seed == 0
        self.rows = self.pick({"t": "T"}, {"b": "B", "s": "S"})
        self.depth = self.pick({"k": "4096"}, {"h": "32", "d": "128"})
        self.t, self.k = (", ".join(loops) for loops in (self.rows, self.depth))
        self.T, self.K = (", ".join(loops.values()) for loops in (self.rows, self.depth))
        self.lines = []

    def pick(self, *choices):
        return choices[0] if self.is_plain else self.chance.choice(choices)

    def shuffled(self, things):
        return list(things) if self.is_plain else self.chance.sample(list(things), len(things))

    def times(self, *factors):
        return " * ".join(self.shuffled(factors))

    def over(self, loops, is_ordered=False):
        names = list(loops) if is_ordered else self.shuffled(loops)
        return f"for {', '.join(names)}, in ow.grid({', '.join(loops[name] for name in names)})"

    def dot(self, row):
        return f"ow.sum({self.times(f'x[{self.t}, {self.k}]', f'w[{row}, {self.k}]')} {self.over(self.depth, True)})"

    def store(self, name, loops, value, make="empty(F"):
        self.lines += [f"{name} = ow.{make}[{', '.join(loops.values())}])", f"{self.over(loops)}:"]
        self.lines.append(f"    {name}[{', '.join(loops)}] = {value}")
        return f"{name}[{', '.join(loops)}]"

    def helper(self, name, loops, value):
        """Inlined or stored."""
        return f"({value})" if self.pick(True, False) else self.store(name, loops, value, "temp(ow.f32")

    def planned(self, parameters, tokens):
        head = f"@ow.op\ndef spec({', '.join(f'{name}: ow.In = {kind}' for name, kind in parameters.items())}):\n"
        source = head + "".join(f"    {line}\n" for line in [*self.lines, "return y"])
        scope = {"ow": ow, "F": ow.DType(), "__name__": __name__, **{name: ow.Size(runtime=True) for name in "TBS"}}
        file = f"<spelling {id(self)}>"
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), scope)
        case = Case(scope["spec"], **{"T": tokens} if "t" in self.rows else {"B": 2, "S": tokens // 2})
        return source, program_for(case.op, case.arguments("meta"), TARGETS["sm_90a"])


def linear(s):
    z = s.helper("z", s.rows | {"n": "4096"}, s.dot("n"))
    s.store("y", s.rows | {"n": "4096"}, f"ow.maximum({z} + bias[n], 0)")
    return {"x": f"F[{s.T}, {s.K}]", "w": f"F[4096, {s.K}]", "bias": "F[4096]"}


def gated(s):
    gate = s.helper("gate", s.rows | {"n": "4096"}, s.dot("n"))
    s.store("y", s.rows | {"n": "4096"}, s.times(gate, f"ow.sigmoid({gate})", s.dot("4096 + n")))
    return {"x": f"F[{s.T}, {s.K}]", "w": f"F[8192, {s.K}]"}


def experts(s):
    every, expert = s.rows | {"j": "4", "n": "1024"}, f"ids[{s.t}, j]"
    gate = s.helper("gate", every, s.dot(f"{expert}, n"))
    s.store("y", every, s.times(gate, f"ow.sigmoid({gate})", s.dot(f"{expert}, 1024 + n")))
    return {"x": f"F[{s.T}, {s.K}]", "w": f"F[32, 2048, {s.K}]", "ids": f"ow.index(32)[{s.T}, 4]"}


def logsumexp_of_logits(s):
    z, words = s.helper("z", s.rows | {"n": "32000"}, s.dot("n")), "for n in ow.span(32000)"
    top = f"ow.amax({z} {words})"
    s.store("y", s.rows, f"{top} + ow.log(ow.sum(ow.exp({z} - {top}) {words}))")
    return {"x": f"F[{s.T}, {s.K}]", "w": f"F[32000, {s.K}]"}


def norm(s):
    x = f"x[{s.t}, {s.k}]"
    factor = s.helper("factor", s.rows, f"ow.rsqrt(ow.sum({x} * {x} {s.over(s.depth, True)}) / 4096)")
    s.store("y", s.rows | s.depth, s.times(x, factor, f"gain[{s.k}]"))
    return {"x": f"F[{s.T}, {s.K}]", "gain": f"F[{s.K}]"}


def activation(s):
    every, x = s.rows | s.depth, f"x[{s.t}, {s.k}]"
    s.store("y", every, s.times(s.helper("z", every, f"ow.sigmoid({x})"), x, f"up[{s.t}, {s.k}]"))
    return {"x": f"F[{s.T}, {s.K}]", "up": f"F[{s.T}, {s.K}]"}


def attention(s):
    s.rows, keys = {"t": "T"}, "for j in ow.span(t + 1)"
    heads, head, pair = s.pick(({"h": "32"}, "h", "h // 4"), ({"g": "8", "i": "4"}, "g * 4 + i", "g"))
    dot = f"ow.sum({s.times(f'q[t, {head}, e]', f'k[j, {pair}, e]')} for e in ow.span(128))"
    score = s.pick(s.times("0.1", dot), f"{dot} / 10")
    share = f"ow.exp({score} - ow.amax({score} {keys}))"
    total, value = f"ow.sum({share} {keys})", f"v[j, {pair}, d]"
    mixed = s.pick(
        f"ow.sum({s.times('ow.cast(F, p)', value)} for j, p in ow.softmax(lambda j: {score}, t + 1))",
        f"ow.sum({s.times(f'ow.cast(F, {share} / {total})', value)} {keys})",
        f"ow.sum({s.times(f'ow.cast(F, {share})', value)} {keys}) / {total}",
    )
    s.store("y", s.rows | heads | {"d": "128"}, mixed)
    return {"q": "F[T, 32, 128]", "k": "F[T, 8, 128]", "v": "F[T, 8, 128]"}


def plan_of(family, seed, tokens):
    spelling = Spelling(seed)
    return spelling.planned(family(spelling), tokens)


@pytest.mark.parametrize("family", [linear, gated, experts, logsumexp_of_logits, norm, activation, attention])
@pytest.mark.parametrize("tokens", [16, 2048])
def test_every_spelling_gets_the_plain_ones_kernels(family, tokens):
    _, plain = plan_of(family, 0, tokens)
    for seed in range(1, 13):
        source, program = plan_of(family, seed, tokens)
        assert [one.schedule for one in program.kernels] == [one.schedule for one in plain.kernels], source
        assert program.microseconds == pytest.approx(plain.microseconds, rel=0.1), source
        assert ("ONLY_SCALES = true" in program.sources[0].hooks) == (family is attention), source
