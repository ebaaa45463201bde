"""The `struct Op` of a run of stores that one thread takes a point of, with its temps in arrays."""

from __future__ import annotations

from contextlib import ExitStack

from ...analysis.bounds import Facts
from ...analysis.conflicts import colliding_loops
from ...analysis.private import PrivateRun
from ...analysis.safety import store_validity
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.names import c_type
from ...codegen.row_hooks import simple_hook, unflatten
from ...codegen.vectors import lanes_of, write_element
from ...ir.nodes import ZERO, Node, add, find, mul
from ...ir.program import Store, Tensor, tensors_read

_MOST_IN_REGISTERS = 128  # elements of a temp


class _PrivateFunction(Function):
    def __init__(self, arguments: Arguments, run: PrivateRun) -> None:
        super().__init__(arguments, Facts().within(*run.outer))
        self.run = run
        self.arrays: dict[Tensor, str] = {}

    def element(self, load: Node) -> tuple[str, str]:
        if load.payload not in self.arrays:
            return super().element(load)
        offset = ZERO
        for axis in self.run.inner_axes[load.payload]:
            offset = add(mul(offset, load.payload.shape[axis]), load.args[axis])
        return self.arrays[load.payload], bare(self.value(offset))


def private_hooks(arguments: Arguments, run: PrivateRun, width: int, *, may_unroll: bool) -> str:
    """`width` is that of the loads from other tensors."""
    function = _PrivateFunction(arguments, run)
    fits_registers = max(map(run.elements, run.inner_axes)) <= _MOST_IN_REGISTERS
    function.loop_pragma = "unroll" if may_unroll and fits_registers else ""
    unflatten(function, run.outer, "point")
    _declare_arrays(function)
    for store in run.stores:
        with function.block("", fence=True):
            _write_store(function, store, width)
    points = simple_hook(arguments, "i64 points", mul(*(loop.extent for loop in run.outer)))
    hook = function.render("void run(const Args& args, i64 point, Team&)")
    return "\n".join([points, "template <class Team>", hook])


def _declare_arrays(function: _PrivateFunction) -> None:
    """A temp takes the array of one that no later store touches."""
    run = function.run
    holders: dict[str, tuple[tuple[str, int], int]] = {}  # each array's type and size, and its last use so far
    last_use = {
        tensor: at for at, store in enumerate(run.stores) for tensor in (store.tensor, *tensors_read(*store.inputs))
    }
    for at, store in enumerate(run.stores):
        if (tensor := store.tensor) not in run.inner_axes or tensor in function.arrays:
            continue
        kind = c_type(tensor.element), max(1, run.elements(tensor))
        name = next((name for name, (held, until) in holders.items() if held == kind and until < at), None)
        if name is None:
            function.line(f"{kind[0]} {(name := function.names.fresh(tensor.name))}[{kind[1]}];")
        function.arrays[tensor], holders[name] = name, (kind, last_use[tensor])


def _write_store(function: _PrivateFunction, store: Store, width: int) -> None:
    inner = [loop for loop in store.loops if loop not in function.run.outer]
    guards, last = [*store.guards, *store_validity(store, Facts())], inner[-1] if inner else None
    loads = [load for load in find("load", store.value) if load.payload not in function.arrays]
    is_wide = last and width > 1 and last.extent.payload % width == 0 and any(last.var in one.free for one in loads)
    is_wide = is_wide and last not in colliding_loops(store)
    with ExitStack() as stack:
        for loop in inner[:-1] if is_wide else inner:
            stack.enter_context(function.loop(loop))
            if loop in colliding_loops(store):
                function.rewriting(store.target)
        if not (last and is_wide):
            write_element(function, store, guards)
            return
        function.facts, base = function.facts.within(last), function.names.fresh("first")
        header = f"for (int {base} = 0; {base} < {last.extent.payload}; {base} += {width})"
        with function.block(header, pragma=function.loop_pragma):
            code = lanes_of(function, last, width, base)
            with code.each(code.fetch_all(*loads)):
                write_element(function, store, guards)
