"""Several stores that a schedule may run as one region, and near misses that it must not."""

from contextlib import ExitStack


def rows(w):
    """Passes along one row, in one loop or in several, in place or not."""
    width = w.pick("K", "96", "131", "320", "64")
    last, is_apart = w.argument("y", w.dtype, "T", width, role="InOut"), w.one_in(2)
    first = last

    def statistic():
        x, over = f"{last}[t, r]", f"for r in ow.span({width})"
        top, group = f"ow.amax({x} {over})", w.pick(16, 32)
        return w.some(
            lambda: f"ow.sum({x} {over}) / 64",
            lambda: top,
            lambda: f"(lambda top: ow.log(ow.sum(ow.exp({x} - top) {over})))({top})",
            lambda: f"ow.amin(ow.where({x} > 0, r, 99) {over})",
            lambda: f"{last}[t, {w.pick(0, f'{width} - 1 - k', 'k')}]",
            *[lambda: f"ow.amax({last}[t, k // {group} * {group} + m] for m in ow.span({group}))"]
            * 2
            * (width in ("96", "320", "64")),
        )

    with ExitStack() as stack:
        stack.enter_context(w.inside() if is_apart else w.grid(t="T"))
        for _ in range(w.pick(2, 1, 3)):
            with w.grid(t="T") if is_apart else w.inside(), w.maybe_guarded(10):
                value = statistic()
                if "k" not in value.replace("ow.", "") and w.one_in(2):
                    held = w.some(lambda: w.name("held"), lambda: f"{w.target('T', ways=['temp', 'zeros']).name}[t]")
                    w.line(f"{held} = {value}")
                    value = held
                out = w.some(lambda: first, lambda: w.target("T", width, ways=["temp", "zeros", "InOut"]).name)
                with w.grid(k=width), w.maybe_guarded(10):
                    w.line(f"{out}[t, k] = {last}[t, k] {w.pick('-', '+')} {value}")
                last = out
        with w.grid(t="T") if is_apart else w.inside(), w.grid(k=width):
            w.line(f"{w.target('T', width).name}[t, k] = {last}[t, k] * {w.floats(width)}[k]")


def pairs(w):
    """Values that are read, overwritten and then used, as rotary's are."""
    half = w.pick("K", "16", "20")
    x = w.argument("y", w.dtype, "T", f"2 * {half}", role="InOut")
    w.parameters.setdefault("device", "ow.In = ow.f32[K]")
    out = w.some(lambda: x, lambda: x, lambda: w.target("T", f"2 * {half}").name)
    one, other = w.pick(("k", f"{half} + k"), ("2 * k", "2 * k + 1"), ("2 * k + 1", "2 * k"), ("k", "k"))
    with w.grid(t="T", k=half), w.maybe_guarded(6):
        w.line(f"a, b = {x}[t, {one}], {x}[t, {other}]")
        if w.one_in(3):
            w.line(f"a = a * {w.real(0)}")
        with w.maybe_guarded(6):
            w.line(f"{out}[t, {one}] = a - b * {w.real(0)}")
        w.line(f"{out}[t, {other}] {w.pick('=', '=', '+=')} a + {w.pick('b', 'b', f'{x}[t, {one}]')}")


def followed(w):
    """Products that are wide enough for twins and for groups of columns."""
    depth, columns = w.pick("64", "72"), w.pick("64", "136", "128")
    dtype, is_stored = w.pick("f16", "bf16"), w.one_in(2)
    x, bias = w.argument("x", dtype, "T", depth), w.floats(columns)
    weight = w.argument("x", dtype, f"2 * {columns}", depth)

    def inline(at):
        return f"ow.sum({x}[t, k] * {weight}[{at}, k] for k in ow.span({depth}))"

    def product(at):
        return f"{z}[t, {at}]" if is_stored else inline(at)

    way = w.pick("twins", "maps", "columns", "columns")
    length = f"2 * {columns}" if way == "twins" else columns
    if is_stored:
        z = w.target("T", length, dtype="f32", ways=["temp", "temp", "empty"]).name
        with w.grid(t="T", n=length):
            w.line(f"{z}[t, n] = {inline('n')}")
    for _ in range(w.pick(1, 2)):
        with w.grid(t="T"), w.maybe_guarded(8):
            if way == "columns":
                score, over = f"({product('n')} + {bias}[n]) / 16", f"for n in ow.span({columns})"
                w.line(f"top = ow.amax({score} {over})")
                value = w.pick("top", f"ow.sum(ow.exp({score} - top) {over})", f"ow.sum({score} - top {over})")
                label = w.some(lambda: 0, lambda: product(w.refined(f"index({columns})")))
                w.line(f"{w.target('T', dtype='f32').name}[t] = {value} - {label}")
                continue
            with w.grid(n=columns), w.maybe_guarded(8):
                second = product(f"{columns} + n") if way == "twins" else w.real(0)
                w.line(f"{w.sum_target('T', columns).name}[t, n] {w.pick('=', '+=')} abs({product('n')}) - {second}")


def spelled_out(w):
    """Attention whose softmax is written with amax() and exp(), and whose statistics may be results."""
    queries, keys, values = w.floats("T", "K"), w.floats("U", "K"), w.floats("U", "D")
    bounds, score = (
        w.pick("U", "ow.minimum(t + 1, U)", "t % U, U"),
        f"ow.sum({queries}[t, k] * {keys}[j, k] for k in ow.span(K))",
    )
    score = w.pick(f"{score} / 8", f"{score} * 0.125", f"{score} * -0.1")
    over = f"for j in ow.span({bounds})"
    with w.grid(t="T"), w.maybe_guarded(8):
        w.line(f"top = ow.amax({score} {over})")
        w.line(f"total = ow.sum(ow.exp({score} - top) {over})")

        def statistics():
            for value in w.pick([], ["top + ow.log(total)"], ["top", "total"]):
                with w.maybe_guarded(8):
                    w.line(f"{w.target('T', dtype='f32').name}[t] = {value}")

        statistics()
        weight, after = w.pick(
            (f"ow.exp({score} - top) / total", ""),
            (f"ow.exp({score} - top)", " / total"),
            (f"ow.exp({score} - (top + ow.log(total)))", ""),
            (f"ow.exp({score} - top) * (2 / total)", " + top"),
            (f"ow.where(j {w.pick('<=', '>', '!=')} t, {score}, 0.0)", ""),
        )
        weight = w.pick(f"ow.cast(ow.{w.dtype}, {weight})", weight)
        with w.grid(d="D"), w.maybe_guarded(8):
            w.line(f"{w.target('T', 'D').name}[t, d] = ow.sum({weight} * {values}[j, d] {over}){after}")
        statistics()


def routed(w):
    """Products whose weight several indices choose, and stores at indices that may be unique."""
    with w.grid(t="T"):
        slot = w.argument("slot", w.pick("index(G)", "index(G, none=-1)", "index(G, none=-1, unique=True)"), "T")
        is_guarded = "none" in w.parameters[slot]
        with w.block(f"with ow.when({slot}[t] >= 0)") if is_guarded else w.inside(), w.grid(n="N"):
            if w.one_in(3):
                w.line(f"{w.sum_target('G', 'N').name}[{slot}[t], n] {w.pick('=', '+=')} {w.floats('T', 'N')}[t, n]")
                return
            plain = f"{w.argument('n', w.pick('i32', 'i64'), 'T')}[t]"
            at, size = w.pick((f"{plain} % 3", "3"), (f"{plain} + 3", "10"), (f"({plain} + t) & 1", "2"))
            weight = w.argument("x", w.dtype, "G", size, "N", "K")
            term = f"{w.floats('T', 'K')}[t, k] * {weight}[{w.pick(f'{slot}[t]', 0)}, {at}, n, k]"
            w.line(f"{w.target('T', 'N').name}[t, n] = ow.sum({term} for k in ow.span(K))")


def weight_gradients(w):
    w.some(*[lambda: _across(w)] * 5, lambda: _column_sums(w))


def _across(w):
    """Operands that lie across their depth, which may have a key, and f32 sums that are copied."""
    rows, columns, dtype = w.pick("16", "24", "N"), w.pick("16", "40", "K"), w.pick("f16", "bf16")
    slot = w.argument("slot", w.pick("index(G)", "index(G, none=-1)"), "T")
    key, groups = w.pick(
        (f"{slot}[t]", "G"), (f"{slot}[t]", "G"), (f"{slot}[t] // 2", "G"), (f"({slot}[t] + t) % 3", "3")
    )
    tests = [f"{slot}[t] >= 0"] * ("none" in w.parameters[slot]) + w.pick([], [], ["t % 3 > 0"])
    left, right = (w.argument("x", dtype, "T", size) for size in (rows, columns))
    term, way = f"{left}[t, n] * {right}[{w.pick('t', 't', 't // 2')}, k]", w.pick("added", "added", "masked", "plain")
    out = w.target(groups, rows, columns, dtype="f32", ways=["zeros", "InOut"] if way == "added" else ["temp", "empty"])
    if way == "added":
        with w.grid(t="T"), ExitStack() as stack:
            for test in tests:
                stack.enter_context(w.block(f"with ow.when({test})"))
            count = w.some(lambda: rows, lambda: f"{w.argument('count', f'extent({rows})', groups)}[{key}]")
            with w.block(f"for n in ow.span({count})", n=rows), w.grid(k=columns), w.maybe_guarded(10):
                w.line(f"{out.name}[{key}, n, k] += {term}")
        if out.name in w.returned and w.one_in(2):
            w.returned.remove(out.name)
    else:
        mask = " & ".join(f"({test})" for test in (*tests, f"{key} == g"))
        with w.grid(g=groups, n=rows, k=columns):
            term = f"ow.where({mask}, {term}, 0)" if way == "masked" else term
            w.line(f"{out.name}[g, n, k] = ow.sum({term} for t in ow.span(T))")
    with w.grid(g=groups, n=rows, k=columns):
        w.line(f"{w.target(groups, rows, columns).name}[g, n, k] = {out.name}[g, n, k]")


def _column_sums(w):
    """Sums down the columns of rows that a stage ahead reduces, and may have overwritten."""
    width = w.pick("1024", "1030")
    x, y = w.argument("y", w.dtype, "T", width, role="InOut"), w.floats("T", width)
    with w.grid(t="T"), w.maybe_guarded(8):
        w.line(f"total = ow.sum({x}[t, k] * {y}[t, k] for k in ow.span({width}))")
        out = w.some(*[lambda: w.target("T", width).name] * 3, lambda: x)
        with w.grid(n=width):
            w.line(f"{out}[t, n] = {x}[t, n] - total")
    for _ in range(w.pick(1, 2)):
        term = w.pick(f"{x}[t, n] * {y}[t, n]", f"{y}[t, n] * t", f"{x}[T - 1 - t, n]")
        with w.grid(n=width):
            w.line(f"{w.sum_target(width).name}[n] += ow.sum({term} for t in ow.span(T))")
