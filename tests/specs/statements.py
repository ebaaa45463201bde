"""Loop nests of any shape, and for each schedule its own shape with changes that it may or may not take."""

from contextlib import ExitStack

from hypothesis import strategies as st

from . import orders, regions
from .trial import Trial
from .writer import LARGE_CONSTANTS, SIZES, Writer

_LENGTHS = (2, 1, 3, 4, 5, 8, 8, 16, 16, 17, 32, 33, 40, 64)


def any_nest(w):
    with ExitStack() as stack:
        for _ in range(w.pick(1, 2, 2, 3)):
            name, size = w.name("i"), w.pick(*SIZES)
            stack.enter_context(w.block(f"for {name} in ow.span({w.bounds(size)})", **{name: size}))
            stack.enter_context(w.maybe_guarded(6))
            if w.one_in(5):
                _any_store(w)
        _any_store(w)


def _any_store(w):
    written = [one for one in w.tensors if one.is_written]
    if written and w.one_in(3):
        tensor, sign = w.pick(*written), w.pick("=", "+=")
        target = w.load(tensor)
    else:
        sign = w.pick("=", "+=", "+=", "-=")
        axes = [w.axis(name) for name in w.loops if sign == "=" or not w.one_in(4)]
        indices, shape = zip(*axes or [("0", "1")])
        dtype = w.pick("f32", w.dtype, "i64", "i32", "i8")
        tensor = (w.target if sign == "=" else w.sum_target)(*shape, dtype=dtype)
        target = f"{tensor.name}[{', '.join(indices)}]"
    _update(w, target, sign, (w.real if tensor.is_float else w.integer)(w.pick(1, 2, 3)))
    w.finish(tensor)


def _update(w, target, sign, value, odds=4):
    """A `+=` may also read its own element, in its term or in a guard."""
    if sign != "=" and w.one_in(odds):
        w.some(
            lambda: w.line(f"{target} {sign} {value} - {target}"),
            lambda: (w.line(f"with ow.when({target} < 2):"), w.line(f"    {target} {sign} {value}")),
            lambda: w.line(f"{target} = {value} + {target}"),
            lambda: w.line(f"{target} {sign} ow.amax({value} - {target} for _ in ow.span({w.pick(32, 2)}))"),
            lambda: w.line(f"{target} = {target} * 2 + {value}"),
        )
    else:
        w.line(f"{target} {sign} {value}")


def integers(w):
    """Arithmetic on values at the ends of their types."""
    out = w.target("T", dtype="i64", ways=["empty"])
    with w.grid(t="T"):
        a, b = (w.some(lambda: w.by_loops("wild", "i64"), lambda: w.by_loops("n", "i32"), w.hashed) for _ in "ab")
        a = w.some(lambda: a, lambda: f"ow.maximum({a}, 0) + {w.pick(1, *LARGE_CONSTANTS)}", lambda: f"abs({a})")
        value = w.some(
            lambda: f"ow.cdiv({a}, {b})",
            lambda: f"({a}) {w.pick('%', '//')} {w.pick(7, -1, 'T')}",
            lambda: f"({a}) {w.pick('//', '%', '*', '+', '-', '<<', '>>')} {w.pick(b, 7, -1, 16)}",
            lambda: f"ow.where({a} {w.pick('<', '>=')} {w.pick(b, 0, f'{a} + 1')}, 1, 0)",
            lambda: w.integer(3),
        )
        w.line(f"{out.name}[t] = {value}")
    w.finish(out)


def pooling(w):
    """A `+=` at an index that sizes give, and that may come to one element for a whole loop."""
    group, wraps = w.group(), f"k * {2**62} * 4"
    at, size = w.pick(
        (f"k // {group}", "ow.cdiv(K, G)"), ("0", "1"), (f"k % {group}", "G"), ("k // 2", "K"), ("0", "1"), (wraps, "1")
    )
    out = w.sum_target("T", size)
    with w.grid(t="T"):
        old = at == "0" and w.one_in(2) and w.name("old")
        if old:
            w.line(f"{old} = {out.name}[t, 0]")
        with w.grid(k="K"), w.maybe_guarded(6):
            term, target = f"{w.floats('T', 'K')}[t, k]", f"{out.name}[t, {at}]"
            if old:
                w.line(
                    w.pick(f"{target} += {old} * {term}", f"{target} = {old} + {term}", f"{target} += {old} - {target}")
                )
            else:
                _update(w, target, "+=", term, odds=2)
            if w.one_in(4):  # beside it, a second sum, or a look at how far the first has come
                w.line(
                    w.some(lambda: f"{target} += {w.real(0)}", lambda: f"{w.target('T', 'K').name}[t, k] = {target}")
                )
    w.finish(out)


def _operand(w, *axes):
    """A matrix product's operand, plain or decoded from codes. The last variable is the summed one."""
    shape, at = [w.loops[name] for name in axes], ", ".join(axes)

    def codes():
        dtype = w.pick("i8", "u8", "u4", "i4", "e4m3", "i8")
        wrapper = f"ow.packed({{}}, axis={w.pick(len(axes) - 1, 0)})" if dtype in ("u4", "i4") else "{}"
        code = f"{w.argument('codes', dtype, *shape, wrapper=wrapper)}[{at}]"
        if dtype != "e4m3":
            code = w.some(
                lambda: code,
                lambda: f"({code} {w.pick('>> 4', '& 15', '- 8', '% 5', '// 16', '* 2 - 1', '^ 3')})",
                lambda: f"({code} - {per_group('u8')})",
            )
        return w.some(
            lambda: f"({code} * {per_group(w.dtype)})",
            lambda: f"ow.cast(ow.{w.dtype}, {code} * {per_group(w.dtype)})",
            lambda: f"({code} * {per_group(w.dtype)} + {per_group(w.dtype)})",
            lambda: code,
        )

    def per_group(dtype):
        group = w.pick(None, "G", "8", "8", "32")
        if group is None:
            return f"{w.argument('scale', dtype, *shape[:-1])}[{', '.join(axes[:-1])}]"
        return f"{w.argument('scale', dtype, *shape[:-1], f'ow.cdiv({shape[-1]}, {group})')}[{at} // {group}]"

    return w.some(
        *[lambda: f"{w.floats(*shape)}[{at}]"] * 3,
        lambda: f"{w.floats(*shape[::-1])}[{', '.join(axes[::-1])}]",
        codes,
        codes,
        lambda: w.element(w.dtype, *axes),
        lambda: f"ow.where({w.condition(0)}, {w.floats(*shape)}[{at}], 0.0)",
    )


def product(w):
    is_added, spelling = w.one_in(3), w.pick("grid", "grid", "rows in segments", "columns in segments", "some columns")
    with ExitStack() as stack:
        batch = {"b": "2"} if w.one_in(6) else {}
        stack.enter_context(w.grid(**batch)) if batch else None
        left_axes, right_axes = [*batch, "t"], [*batch][: w.pick(0, 1)]
        if spelling == "rows in segments":
            stack.enter_context(_in_segments(w))
            right_axes.append("g")
        else:
            stack.enter_context(w.grid(t="T"))
        if w.one_in(3):
            may_be_none = w.one_in(2)
            w.line(f"slot = {w.argument('slots', 'index(G, none=-1)' if may_be_none else 'index(G)', 'T')}[t]")
            stack.enter_context(w.block("with ow.when(slot >= 0)", slot="G") if may_be_none else w.inside(slot="G"))
            right_axes.append("slot")
        if spelling == "columns in segments":
            stack.enter_context(
                w.block(f"for c, n in ow.ragged({w.argument('edges', 'offsets(N)', '3')})", c="2", n="N")
            )
            left_axes.append("c")
        else:
            bounds = w.bounds("N") if spelling == "some columns" else "N"
            stack.enter_context(w.block(f"for n in ow.span({bounds})", n="N"))
        stack.enter_context(w.maybe_guarded(8))
        indices, shape = zip(
            *((name, w.loops[name]) if not w.one_in(8) else w.axis(name) for name in (*batch, "t", "n"))
        )
        out = (w.sum_target if is_added else w.target)(*shape)
        target, bounds = f"{out.name}[{', '.join(indices)}]", w.bounds("K")
        with w.inside(k="K"):
            term = f"{_operand(w, *left_axes, 'k')} * {_operand(w, *right_axes, 'n', 'k')}"
        term = w.some(*[lambda: term] * 4, lambda: f"{term} * {w.real(0)}", lambda: f"{term} / 2", lambda: f"-{term}")
        if is_added and w.one_in(2):
            with w.block(f"for k in ow.span({bounds})", k="K"), w.maybe_guarded():
                w.line(f"{target} += {term}")
        else:
            _update(w, target, "+=" if is_added else "=", _epilogue(w, f"ow.sum({term} for k in ow.span({bounds}))"))
    w.finish(out)


def _in_segments(w):
    segments = w.some(
        lambda: w.argument("lengths", "lengths(T)", "G"), lambda: w.argument("edges", "offsets(T)", "G + 1")
    )
    return w.block(f"for g, t in ow.ragged({segments})", g="G", t="T")


def _epilogue(w, total):
    def side():
        with w.inside(r="D"):
            second = f"ow.sum({_operand(w, 't', 'r')} * {_operand(w, *['slot'] * ('slot' in w.loops), 'n', 'r')}"
        return f"{total} {w.pick('+', '*')} {second} for r in ow.span(D))"

    return w.some(
        *[lambda: total] * 3,
        lambda: f"{total} {w.pick('+', '*')} {w.real(1)}",
        lambda: f"ow.where({w.condition()}, {total}, {w.real(0)})",
        *[side] * ("n" in w.loops),
    )


def _keys(w):
    """The bounds of a chain's keys, and whether they stay within U."""
    window = w.pick(4, 1, 20)

    def far():
        now = w.some(
            lambda: w.scalar(w.pick(2**30 + 16, 2**31 + 5, -(2**31) - 7, 2**40, 9)),
            lambda: f"{w.argument('far', w.pick('i64', 'i32'), 'T')}[t]",
            lambda: f"{w.scalar(w.pick(2**31 - 2, 2**33, 3))} + t",
            lambda: f"t * {w.pick(2**29, 2**33)}",
            lambda: f"t + {w.pick(2**31, -(2**35))}",
        )
        return w.pick(f"{now} - {window}, {now}", f"ow.maximum({now} - {window}, 0), {now}"), False

    return w.some(
        lambda: ("U", True),
        lambda: ("ow.minimum(t + 1, U)", True),
        lambda: (f"ow.maximum(t - {window}, 0), ow.minimum(t + 1, U)", True),
        lambda: (w.bounds("U"), True),
        lambda: (f"t - {window}, t + 2", False),
        far,
        far,
        lambda: ("{0}[t], {0}[t + 1]".format(w.argument("edges", "offsets(U)", "T + 1")), True),
        *[lambda: (f"{w.argument('counts', 'extent(U)', 'G')}[g]{w.pick('', ' - t % 3')}", True)]
        * 5
        * ("g" in w.loops),
    )


def attention(w):
    heads, sharing = w.pick(1, 2, 4), w.pick(1, 2)
    pairs, pair = str(-(-heads // sharing)), f"h // {sharing}" if sharing > 1 else "h"
    keys, values = (w.argument("kv", w.dtype, pairs, "U", size, role="InOut") for size in "KD")
    columns, values = w.pick(*[("D", values)] * 3, ("K", keys))
    out, queries = w.target("T", str(heads), columns), w.floats("T", str(heads), "K")
    if w.one_in(3):  # as queries are rotated
        given, queries = queries, w.target("T", str(heads), "K", dtype=w.dtype, ways=["temp"]).name
        with w.grid(t="T", h=str(heads), k="K"):
            factor = w.some(lambda: f"{w.floats('K')}[k]", lambda: w.real(1))
            w.line(f"{queries}[t, h, k] = {given}[t, h, k] * {factor}")
    code = w.pick(*[None] * 3, "i8", "e4m3")
    if code:
        keys, values = (w.argument("codes", code, pairs, "U", size) for size in ("K", columns))

    def cached(cache, at, along):
        if not code and not w.one_in(6):
            return f"{cache}[{pair}, {at}, {along}]"
        scale = w.some(lambda: f"{w.floats('U')}[{at}]", lambda: w.scalar(0.03125), lambda: "0.015625")
        return w.pick("({})", f"ow.cast(ow.{w.dtype}, {{}})").format(f"{cache}[{pair}, {at}, {along}] * {scale}")

    with w.grid(h=str(heads)), ExitStack() as stack:
        if sharing == 1 and not code and w.one_in(3):  # as a cache is appended to
            with w.grid(t="T", k="K"), w.maybe_guarded():
                at = w.some(lambda: f"{w.refined('index(U)')}", lambda: f"(t + {w.scalar(1)}) % U", lambda: "t")
                with w.block("with ow.when(t < U)"):
                    w.line(f"{keys}[h, {at}, k] = {w.floats('T', 'K')}[t, k]")
        stack.enter_context(_in_segments(w) if w.one_in(3) else w.grid(t="T"))
        bounds, is_inside = _keys(w)
        at = w.some(
            *[lambda: "j"] * 3 * is_inside,
            lambda: "j % U",
            lambda: f"{w.argument('table', 'index(U)', 'U')}[{'j' if is_inside else 'j % U'}]",
            *[lambda: f"{w.argument('pages', 'index(U)', 'G', 'U')}[g, j % U]"] * 3 * ("g" in w.loops),
        )
        score = f"ow.sum({queries}[t, h, k] * {cached(keys, at, 'k')} for k in ow.span(K))"
        score = w.some(
            lambda: f"{score} * 0.125",
            lambda: f"{score} * {w.scalar(-0.25)}",
            lambda: f"{score} / 8 + {w.floats('T', 'U')}[t, {at}]",
            lambda: f"ow.tanh({score} / 8) + (j - t) % 3",
            lambda: f"ow.where(j % 3 != t % 2, {score} / 8, -30.0)",
        )
        if w.one_in(4):
            w.line(f"weights = lambda: ((j, ow.maximum({score}, 0.0)) for j in ow.span({bounds}))")
        else:
            sink = f", sink={w.real(0)}" if w.one_in(4) else ""
            w.line(f"weights = lambda: ow.softmax(lambda j: {score}, {bounds}{sink})")
        with w.grid(d=columns), w.maybe_guarded(8):
            weight = w.pick(f"ow.cast(ow.{w.dtype}, p)", "p", f"ow.cast(ow.{w.dtype}, p)", "(p + 1)", "2 * p")
            total = f"ow.sum({weight} * {cached(values, at, 'd')} for j, p in weights())"
            w.line(f"{out.name}[t, h, d] = {_epilogue(w, total)}")
    w.finish(out)


def two_products(w):
    """As the gradients of attention are. The masks also give a derived backward bounds to turn round."""
    rounds, columns = w.pick(1, 2, 3), w.pick("D", "K")
    keys, values = (w.argument("kv", w.dtype, str(rounds), "U", size) for size in ("K", columns))
    out, own = w.target("T", columns), w.pick("0", "r", "r")
    with w.grid(t="T"):
        bounds, is_inside = _keys(w)
        at = "j" if is_inside else "j % U"
        first = f"ow.sum({w.floats('T', 'K')}[t, k] * {keys}[{own}, {at}, k] for k in ow.span(K))"
        other = w.pick(*[values] * 5, w.argument("kv", w.dtype, str(rounds), "U", columns))
        second = f"ow.sum({other}[{own}, {at}, k] * {w.floats('T', columns)}[t, k] for k in ow.span({columns}))"
        shift = w.some(lambda: f"{w.floats(str(rounds), 'U')}[{own}, {at}]", lambda: f"{w.floats('T')}[t]", lambda: "1")
        weight = w.pick(
            f"ow.exp({first} / 16 - {shift}) * ({second} - {shift})",
            f"ow.tanh({second} / 8) * {first}",
            f"ow.tanh({first} * 0.125 + {shift})",
        )
        term = f"{w.pick(f'ow.cast(ow.{w.dtype}, {weight})', f'({weight})')} * {values}[{own}, {at}, d]"
        mask = w.some(
            *[lambda: ""] * 3,
            lambda: w.pick("j <= t", "j // 4 == t // 3", "t - t % 4 <= j", "2 * j > t - 3", "j < ow.maximum(t, 3)"),
            lambda: f"t - j < {w.scalar(w.pick(3, 2**63 - 1, -(2**63)))}",
            lambda: f"{w.floats('U')}[{at}] > 0",
        )
        loops = [f"for j in ow.span({bounds})", *[f"for r in ow.span({rounds})"] * (own == "r")][:: w.pick(-1, 1)]
        with w.grid(d=columns), w.maybe_guarded(8):
            total = f"ow.sum({f'ow.where({mask}, {term}, 0.0)' if mask else term} {' '.join(loops)})"
            w.line(f"{out.name}[t, d] = {_epilogue(w, total)}")
    w.finish(out)


def gather(w):
    out, table = w.target("T", "D"), w.floats("U", "D")
    if w.one_in(4):
        order, starts = w.name("order"), w.name("starts")
        with w.inside(u="U"):
            w.line(f"{order}, {starts} = ow.bucket_sort(lambda u: {w.integer(1)} % {w.pick('T', 7)}, [U], T)")
    else:
        order = None
    with w.grid(t="T", d="D"), w.maybe_guarded(8):
        if order:
            row, bounds = f"{order}[j]", f"{starts}[t], {starts}[t + 1]"
        elif w.one_in(3):
            edges = w.argument("edges", "offsets(N)", "T + 1")
            row, bounds = f"{w.argument('ids', 'index(U)', 'N')}[j]", f"{edges}[t], {edges}[t + 1]"
        else:
            row, bounds = f"{w.argument('ids', w.pick('index(U)', 'index(U, none=-1)'), 'T', 'N')}[t, j]", w.bounds("N")
        with w.inside(j="U" if order else "N"):
            term = f"{table}[{row}, {w.index('D')}]"
            term = w.some(
                lambda: term, lambda: f"{w.real(1)} * {term}", lambda: f"ow.where({w.condition()}, {term}, 0.0)"
            )
        term = f"ow.where({row} >= 0, {term}, 0.0)" if "none" in w.parameters.get(row.partition("[")[0], "") else term
        total = f"ow.{w.pick('sum', 'sum', 'sum', 'amax')}({term} for j in ow.span({bounds}))"
        w.line(f"{out.name}[t, d] = {_epilogue(w, total)}")
    w.finish(out)


def scatter(w):
    columns = {"d": w.pick("D", "16")} if not w.one_in(3) else {}
    table = w.sum_target("N", *columns.values(), dtype=w.pick("f32", w.dtype, "f32", "i32"))
    if table.name.startswith("y") and w.one_in(2):
        with w.block(f"for n in ow.span({w.pick('N', 'N', 'N - 1')})"), w.grid(**columns) if columns else w.inside():
            w.line(f"{table.name}[{', '.join(['n', *columns])}] = {w.pick(0, 0, 1)}")
    with w.grid(t="T", **{"j": "G"} if w.one_in(3) else {}):
        row = w.some(*[lambda: w.by_loops("ids", "index(N)")] * 3, lambda: f"{w.by_loops('wild', 'i64')} % N")
        with w.grid(**columns) if columns else w.inside(), w.maybe_guarded():
            term = w.some(lambda: w.element(w.dtype, "t", *columns), lambda: w.real(1)) if table.is_float else "1"
            _update(w, f"{table.name}[{', '.join([row, *columns])}]", w.pick("+=", "+=", "+=", "-=", "="), term)
    w.finish(table)


def passed_along(w):
    """Temps that stay within a row, with or without a statistic of the row."""
    last, uses_statistics = w.floats("T", "K"), w.one_in(3)
    with w.grid(t="T"):
        for _ in range(w.pick(3, 1, 4)):
            temp = w.target("T", "K", ways=["temp"]).name
            with w.grid(k="K"):
                other = w.pick("k", "K - 1 - k", "(k ^ 1) % K", "(k + 1) % K", "0")
                statistic = f"ow.{w.pick('sum', 'amax')}({last}[t, r] for r in ow.span(K))"
                value = w.pick(*[statistic] * 2 * uses_statistics, f"{last}[t, {other}]", f"{w.floats('K')}[k]")
                w.line(f"{temp}[t, k] = {last}[t, k] {w.pick('+', '-')} {value}")
            if w.one_in(4):
                with w.grid(k="K"):
                    _update(w, f"{temp}[t, k // {w.pick(2, 'G')}]", "+=", f"{last}[t, k]")
            last = temp
        with w.grid(k="K"), w.maybe_guarded(6):
            at, size = w.some(lambda: ("k", "K"), lambda: ("k // 2", "ow.cdiv(K, 2)"), lambda: w.axis("k"))
            out = w.sum_target("T", size)
            _update(w, f"{out.name}[t, {at}]", "+=", f"{last}[t, k]")
    w.finish(out)


def layer(w):
    """Products over axes that are not flattened, beside statistics and other products."""
    rows = {"b": w.pick("U", "2", "1"), "t": "T"} if not w.one_in(3) else {"t": "T"}
    columns = {"h": w.pick("2", "G"), "n": "N"} if w.one_in(3) else {"n": w.pick("N", "16")}
    depth = w.pick({"k": "K"}, {"g": "G", "k": "K"}, {"k": "272"}, {"g": "2", "k": "64"})
    over_depth = f"for {', '.join(depth)}, in ow.grid({', '.join(depth.values())})"
    x, keyed = w.floats(*(rows | depth).values()), w.one_in(4)

    def of(tensor, *loops):
        return f"{tensor}[{', '.join(name for some in loops for name in some)}]"

    def statistic():
        return f"ow.{w.pick('sum', 'amax')}(abs({of(x, rows, depth)}) {over_depth})"

    def total():
        key = {of(w.argument("ids", "index(3)", *rows.values()), rows): "3"} if keyed else {}
        weight = of(w.argument("x", w.dtype, *(key | columns | depth).values()), key, columns, depth)
        left = of(x, rows, depth)
        if "g" in depth and w.one_in(2):  # as a convolution's taps are
            tap = of(w.floats(*rows.values(), depth["k"]), [*rows][:-1], ["t + g", "k"])
            left = f"ow.where(t + g < T, {tap}, 0.0)"
        return f"ow.sum({left} * {weight} {over_depth})"

    def stored(value, *loops):
        out = w.target(*(size for some in loops for size in some.values()), dtype="f32")
        w.line(f"{of(out.name, *loops)} = {value}")

    with w.grid(**rows), w.maybe_guarded(6):
        if w.one_in(5):
            each = f"for {', '.join(columns)}, in ow.grid({', '.join(columns.values())})"
            return stored(f"ow.amax({(z := total())} {each}) + ow.sum(abs({z}) {each})", rows)
        with w.grid(**columns), w.maybe_guarded(8):
            z = total()
            stored(
                w.some(lambda: z, lambda: f"{z} * {statistic()}", lambda: f"ow.tanh({z}) * {total()}"), rows, columns
            )
            if w.one_in(3):
                stored(f"abs({z})", rows, columns)


def statistics(w):
    """Reductions along different axes, one inside another."""
    x, group = w.floats("T", "K"), w.pick(4, 16)
    row = f"ow.{w.pick('sum', 'amax')}({x}[t, r] for r in ow.span(K))"
    with w.grid(t="T"), w.maybe_guarded(6):
        if w.one_in(2):
            with w.grid(k="K"), w.maybe_guarded(6):
                w.line(f"{w.sum_target('K').name}[k] += {x}[t, k] * {w.pick(row, 1, w.real(0))}")
        if w.one_in(3):
            with w.grid(k="K"):
                w.line(f"{x if x[0] in 'yo' else w.target('T', 'K').name}[t, k] = {w.floats('K')}[k]")
        with w.grid(g=f"K // {group}", i=str(group)):
            own = f"ow.amax({x}[t, g * {group} + m] + {row} for m in ow.span({group}))"
            w.line(f"{w.target('T', 'K').name}[t, g * {group} + i] = {x}[t, g * {group} + i] - {w.pick(own, row)}")


def maps(w):
    """Elementwise stores in one nest, which may read across the axes or a short window."""
    loops = {**({"b": "2"} if w.one_in(3) else {}), "t": "T", "k": w.pick("K", "40")}
    at, shape = ", ".join(loops), loops.values()

    def turned():
        return (
            f"{w.argument('x', w.pick(w.dtype, 'i8', 'e4m3', 'i64'), *reversed(shape))}[{', '.join(reversed(loops))}]"
        )

    def window():
        inside = f"{w.floats(*shape)}[{at.replace('t', 't - r')}]"
        return f"ow.{w.pick('sum', 'amax')}(ow.where(t >= r, {inside}, 0.0) * {w.floats('3')}[r] for r in ow.span(3))"

    with w.grid(**loops), w.maybe_guarded(6):
        last = "1.0"
        for _ in range(w.pick(2, 1, 3)):
            out = w.sum_target(*shape)
            value = w.some(turned, turned, window, lambda: w.real(1))
            w.line(f"{out.name}[{at}] {w.pick('=', '+=')} {value} * {last}")
            last = w.pick(f"{out.name}[{at}]", last)


STATEMENTS = {
    any_nest: [None],
    integers: [None],
    pooling: [None],
    product: [None, "stream", "tiled", "tiled"],
    attention: [None],
    two_products: [None],
    gather: [None],
    scatter: [None, "scatter"],
    passed_along: [None],
    layer: [None, "tiled"],
    statistics: [None],
    maps: [None],
    regions.rows: [None],
    regions.pairs: [None],
    regions.followed: [None],
    regions.spelled_out: [None],
    regions.routed: [None, "tiled"],
    regions.weight_gradients: [None, None, "tiled"],
    orders.running: [None],
    orders.with_states: [None],
    orders.in_sequences: [None],
    orders.coupled: [None],
    orders.ranked: [None],
}


@st.composite
def trials(draw, statements=tuple(STATEMENTS)):
    w = Writer(draw)
    first = w.pick(*statements, *(one for one in statements if one in (any_nest, product, pooling)))
    for statement in [first, *[w.pick(any_nest, *statements)] * w.one_in(3)]:
        statement(w)
    source = w.source()
    sizes = {name: w.pick(*_LENGTHS) if not w.one_in(60) else 0 for name in SIZES if name in source}
    tensors = [name for name, kind in w.parameters.items() if "[" in kind]
    layouts = {w.pick(*tensors): w.pick("transposed", "shifted")} if tensors and w.one_in(3) else {}
    config = w.pick(*range(40)) if "steps(" in source or "top_k(" in source else 0
    return Trial(source, sizes, w.pick(*range(4)), w.pick(*STATEMENTS[first]), layouts, config * (config > 10))
