"""Ordered loops and rankings: the shapes that have kernels of their own, and near misses that must run in order."""

from contextlib import ExitStack


def _steps(w, size):
    """The header of a loop over s, and the step before s, which is in range unless s is the first."""
    return w.some(
        *[lambda: (size, "s - 1", "s > 0")] * 3,
        lambda: (f"1, {size}", "s - 1", None),
        lambda: (f"{size} - 1, -1, -1", "s + 1", f"s < {size} - 1"),
        lambda: (f"{size} - 2, -1, -1", "s + 1", None),
        lambda: (f"2, {size}, 2", "s - 2", None),
        lambda: (w.refined(f"extent({size})"), "s - 1", "s > 0"),
        lambda: (w.bounds(size), "s - 1", "s > 0"),
    )


def _update(w, state, is_float):
    def term():
        return (w.real if is_float else w.integer)(w.pick(0, 0, 1))

    def factor():
        return w.some(lambda: w.pick(0.5, -1.0), lambda: f"ow.tanh({term()})") if is_float else term()

    return w.some(
        *[lambda: f"{state} + {term()}"] * 2,
        *[lambda: f"{factor()} * {state} + {term()}"] * 2,
        lambda: f"ow.{w.pick('maximum', 'minimum')}({state}, {term()})",
        lambda: f"ow.where({w.condition(0)}, {term()}, {w.pick(f'{state} + 1', f'ow.maximum({state}, {term()})')})",
        lambda: f"{term()} - {state}",
        lambda: f"({state} + {term()}) * {factor()}",
        lambda: f"{state} + {factor()} * ({term()} - {state})",
        lambda: f"ow.maximum({state} + {term()}, 0)",
        lambda: f"ow.tanh({state}) + {term()}" if is_float else f"({state} * 3 + {term()}) % 7",
        term,
    )


def _around(w, stack, loops, size):
    """Opens the points and the steps, in either order."""
    is_outside = w.one_in(3)
    if loops and not is_outside:
        stack.enter_context(w.grid(**loops))
        stack.enter_context(w.maybe_guarded(8))
    bounds, before, is_inside = _steps(w, size)
    stack.enter_context(w.block(f"for s in ow.steps({bounds})", s=size))
    if loops and is_outside:
        stack.enter_context(w.grid(**loops))
    return before, is_inside


def running(w):
    """A recurrence whose state is its own output."""
    size, dtype = w.pick("U", "K", "U", "150"), w.pick("f32", w.dtype, "f32", "i32", "i64", "i8")
    loops = w.pick({"t": "T"}, {}, {"t": "T", "d": "D"})
    axes = w.pick([*loops, "s"], ["s", *loops])
    out = w.sum_target(*({**loops, "s": size}[axis] for axis in axes), dtype=dtype)

    def at(step):
        return f"{out.name}[{', '.join(step if axis == 's' else axis for axis in axes)}]"

    if w.one_in(3):
        with w.grid(**loops) if loops else w.inside():
            w.line(f"{at('0')} = {(w.real if out.is_float else w.integer)(0)}")
    with ExitStack() as stack:
        before, is_inside = _around(w, stack, loops, size)
        state = f"ow.where({is_inside}, {at(before)}, {w.pick(0, 1)})" if is_inside else at(before)
        with w.maybe_guarded(6):
            w.line(f"{at('s')} {w.pick('=', '=', '=', '+=')} {_update(w, state, out.is_float)}")
        if w.one_in(4):
            other = w.target(*out.shape, dtype="f32", ways=["zeros"])
            w.line(f"{other.name}[{', '.join(axes)}] = {at('s')} - {w.pick(state, 1)}")
    w.finish(out)


def with_states(w):
    """States in temps or arguments: scalars, and vectors that a reduction reads."""
    size, loops, length = (
        w.pick("U", "K", "U", "100"),
        w.pick({"t": "T"}, {}, {"t": "T", "d": "D"}),
        w.pick("N", "16", "5"),
    )
    point, states = [*loops], []
    for is_vector in w.pick([False], [True], [False, False], [True, False], [True, True]):
        dtype, shape = w.pick("f32", "f32", w.dtype, "i32", "i64"), [*loops.values(), *[length] * is_vector] or ["1"]
        tensor = w.target(*shape, dtype=dtype, ways=["temp", "temp", "InOut", "zeros"])
        states.append((tensor, is_vector, f"{tensor.name}[{', '.join([*point, *['n'] * is_vector]) or '0'}]"))
        if tensor.name.startswith("h"):
            with w.grid(**own) if (own := loops | ({"n": length} if is_vector else {})) else w.inside():
                w.line(f"{states[-1][2]} = {w.some(lambda: 0, lambda: (w.real if tensor.is_float else w.integer)(0))}")

    def seen(tensor, is_vector, element):
        if not is_vector:
            return element
        with w.inside(r=length):
            term = f"{element.replace('n]', 'r]')} * {w.some(lambda: 1, lambda: w.element('i8', 'r', 's'))}"
        return w.some(
            *[lambda: f"ow.{w.pick('sum', 'amax')}({term} for r in ow.span({length}))"] * 5,
            lambda: element.replace("n]", "0]"),
        )

    with ExitStack() as stack:
        _around(w, stack, loops, size)
        if w.one_in(5):
            w.line(f"old = {seen(*w.pick(*states))}")
        for tensor, is_vector, element in states:
            floats = [one for one in states if tensor.is_float or not one[0].is_float]
            coupling = f" + ow.minimum(abs({seen(*w.pick(*floats))}), 1)" if w.one_in(4) else ""
            if coupling:
                w.line(f"coupling = 0{coupling}")
            with w.grid(n=length) if is_vector else w.inside(), w.maybe_guarded(6):
                w.line(f"{element} = {_update(w, element, tensor.is_float)}{' + coupling' * bool(coupling)}")
        tensor, is_vector, element = w.pick(*states)
        dtype, is_whole = "f32" if tensor.is_float else "i64", is_vector and w.one_in(3)
        step = w.some(*[lambda: "s"] * 5, lambda: w.index(size))
        out = w.sum_target(*loops.values(), size, *[length] * is_whole, dtype=dtype)
        with w.grid(n=length) if is_whole else w.inside(), w.maybe_guarded(6):
            value = element if is_whole else seen(tensor, is_vector, element)
            w.line(f"{out.name}[{', '.join([*point, step, *['n'] * is_whole])}] {w.pick('=', '=', '+=')} {value}")
        if "old = " in "".join(w.lines[-12:]):
            w.line(f"{w.sum_target(*loops.values(), size, dtype='f32').name}[{', '.join([*point, 's'])}] = old")
    for tensor, _, _ in states:
        w.finish(tensor) if w.one_in(2) else None


def in_sequences(w):
    """Each sequence's steps lie between two offsets, and its state in a pool."""
    edges, pool = w.argument("edges", "offsets(U)", "T + 1"), w.target("T + 2", "D", dtype="f32", ways=["InOut"])
    slots, out = w.argument("slot", "index(T + 2, none=-1, unique=True)", "T"), w.sum_target("U", "D", dtype="f32")
    state = f"{pool.name}[{slots}[t], d]"
    with w.grid(t="T", d="D"), w.block(f"with ow.when({slots}[t] >= 0)"):
        with w.block(f"for s in ow.steps({edges}[t], {edges}[t + 1])", s="U"):
            w.line(f"{state} = {_update(w, state, True)}")
            w.line(f"{out.name}[s, d] = {state}")


def coupled(w):
    """Each step reads all of the state, or loops nest, so barriers must keep the order."""
    loops, length = w.pick({"t": "T"}, {}), w.pick("N", "40", "K")
    point = "".join(f"{name}, " for name in loops)
    state, new = (
        w.target(*loops.values(), length, dtype="i64", ways=ways) for ways in (["temp", "InOut", "zeros"], ["temp"])
    )
    if state.name.startswith("h"):
        with w.grid(**loops, n=length):
            w.line(f"{state.name}[{point}n] = {w.integer(0)}")
    out = w.sum_target(*loops.values(), "U", length, dtype="i64")
    with ExitStack() as stack:
        _around(w, stack, loops, "U")
        with w.grid(n=length):
            mixed = w.some(
                lambda: f"{state.name}[{point}{w.index(length)}] + {state.name}[{point}{length} - 1 - n]",
                lambda: f"ow.sum({state.name}[{point}r] * (r + n) for r in ow.span({length}))",
                lambda: f"ow.argmax(lambda r: ({state.name}[{point}r] + r * n) % 5, {length})",
            )
            w.line(f"{new.name}[{point}n] = ({mixed} + {w.integer(0)}) % 101")
        with w.block(f"for n in ow.{(loop := w.pick('span', 'steps'))}({length})", n=length):
            before = w.pick("0", f"ow.where(n > 0, {state.name}[{point}n - 1], 0)") if loop == "steps" else "0"
            w.line(f"{state.name}[{point}n] = {new.name}[{point}n] + {before}")
            w.line(
                f"{out.name}[{point}s, {w.some(*[lambda: 'n'] * 3, lambda: w.index(length))}] += {state.name}[{point}n]"
            )
        if w.one_in(4):
            score = f"lambda r: ow.cast(ow.i32, {state.name}[{point}r])"
            with w.block(f"for j, e in ow.top_k({score}, {length}, ow.minimum(2, {length}))"):
                w.line(f"{out.name}[{point}s, j] += e")


def ranked(w):
    """The best of rows with many ties, and stores that use them."""
    loops, length = w.pick({"t": "T"}, {}, {"t": "T", "d": "D"}), w.pick("K", "U", "200", "K", "700")
    point, most = "".join(f"{name}, " for name in loops), w.pick("1", "3", "G", "0", "40", "N")

    def score():
        with w.inside(e=length):
            row = f"{w.floats(*loops.values(), length)}[{point}e]"
            return "lambda e: " + w.some(
                *[lambda: row] * 3, lambda: w.real(1), lambda: f"ow.cast(ow.i32, {w.integer(1)})"
            )

    with w.grid(**loops) if loops else w.inside(), w.maybe_guarded(8):
        count = w.some(*[lambda: length] * 3, lambda: w.refined(f"extent({length})"))
        k = w.some(*[lambda: f"ow.minimum({most}, {length})"] * 3, lambda: w.refined(f"extent({most})"))
        if w.one_in(3):
            wide = f"lambda e: {w.argument('wild', 'i64', length)}[e]"
            best = f"ow.{w.pick('argmax', 'argmin')}({w.some(score, score, lambda: wide)}, {count})"
            w.line(f"{w.sum_target(*loops.values(), '1', dtype='i64').name}[{point}0] = {best}")
            return
        ids = w.target(*loops.values(), most, dtype=w.pick("i32", f"index({length})"), ways=["zeros"])
        with w.block(f"for j, e in ow.top_k({score()}, {count}, {k})", j=most, e=length):
            w.line(f"{ids.name}[{point}j] = e")
            if w.one_in(3):
                w.line(f"{w.sum_target(*loops.values(), length, dtype='f32').name}[{point}e] += {w.real(0)}")
        if w.one_in(2):
            chosen = f"{w.floats(length)}[{ids.name}[{point}j]]"
            total = w.pick(
                f"ow.logsumexp({chosen} for j in ow.span({most}))", f"ow.sum({chosen} for j in ow.span({most}))"
            )
            w.line(f"{w.sum_target(*loops.values(), '1', dtype='f32').name}[{point}0] = {total}")
