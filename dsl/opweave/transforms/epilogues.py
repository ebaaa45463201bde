"""Spells what follows a product so that the product's own kernel can run it, and the product is never stored.

z[t, n] = sum(x * w);  y[t, n] = silu(z[t, n]) * z[t, N + n]    one store of two products
loss[t] = logsumexp(sum(x * w) for each word)                   a result for each 64 words, and then one of those
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..analysis.axes import can_merge
from ..analysis.bounds import Facts
from ..analysis.conflicts import colliding_loops, determined
from ..analysis.followers import GROUP_LENGTH
from ..analysis.nests import covers, in_storage_order
from ..analysis.safety import store_validity, validity
from ..analysis.softmax import Scores, exponent_of
from ..analysis.specialize import simplified
from ..codegen.target import Target
from ..ir import nodes
from ..ir.nodes import Node, add, anonymous, ceil_div, const, find, make, mul, neutral, rewriter, substitute
from ..ir.program import Body, Layout, Loop, Stage, Store, Tensor, tensors_read, touched, written_by
from ..ir.softmax import LEAST_TOP
from .editing import Editor, each_store, over, widest
from .merged_loops import as_one_product, has_twins, with_one_depth
from .reductions import has_schedule, is_large


def inline_products(body: Body, target: Target) -> Body:
    """Leaves out a product's temp where its one user then has twin products, or reductions that can go in groups."""
    for producer in body.stages:
        if not (isinstance(producer, Store) and producer in body.stages and producer.tensor.role == "temp"):
            continue
        users = [stage for stage in body.stages if producer.tensor in touched(stage)]
        if len(users) != 2 or users[0] is not producer or not isinstance(user := users[1], Store) or user.by_library:
            continue
        between = body.stages[body.stages.index(producer) : body.stages.index(user) + 1]
        if _is_plain_product(producer, between) and (inlined := _inlined(producer, user, target)):
            stages = [inlined if stage is user else stage for stage in body.stages if stage is not producer]
            tensors = tuple(tensor for tensor in body.tensors if tensor is not producer.tensor)
            body = replace(body, tensors=tensors, stages=tuple(stages))
    return body


def _is_plain_product(store: Store, until_its_use: Sequence[Stage]) -> bool:
    if not covers(replace(store, guards=())) or len(store.loops) != len(store.indices):
        return False
    if written_by(until_its_use).intersection(tensors_read(store.value)):
        return False
    if not (found := as_one_product(store)):
        return False
    # Its user has no use for the rows that a key leaves out.
    is_whole = found[1].key or not (store.guards or store_validity(store, Facts()))
    return bool(is_whole) and is_large(replace(found[1], side=None) if found[1].key else found[1])


def _inlined(producer: Store, user: Store, target: Target) -> Store | None:
    loads = [load for load in user.loads if load.payload is producer.tensor]
    if (
        user.tensor is producer.tensor
        or set(loads).intersection(find("load", *user.inputs[:-1]))
        or colliding_loops(user)
    ):
        return None

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in loads:
            return None
        names = {total.args[0]: nodes.var(total.args[0].payload.name) for total in find("reduce", producer.value)}
        names |= zip(producer.indices, args)
        return make("cast", substitute(producer.value, names), payload=producer.tensor.element)

    guards = {substitute(guard, dict(zip(producer.indices, load.args))) for load in loads for guard in producer.guards}
    if not guards <= set(user.guards):
        return None
    inlined = simplified(replace(user, value=rewriter(rule)(user.value)))
    if found := as_one_product(inlined):
        facts = Facts().within(*user.loops)
        is_once = all({loop.var for loop in user.loops} <= determined(load.args, facts) for load in loads)
        return inlined if is_once and has_twins(found[0], target) else None
    return inlined if target.has_tensor_cores and _reductions_of_a_product(with_one_depth(inlined)) else None


@dataclass
class _Stored:
    """A product's temp, and the results for its groups of columns so far."""

    tensor: Tensor
    last: Stage  # of those that fill them
    partials: dict[Node, Tensor] = field(default_factory=dict)


def reduce_in_epilogues(body: Body, target: Target) -> Body:
    """The planner gives the product and the results for its groups one kernel, which leaves the temp out."""
    products: dict[tuple[Node, ...], _Stored] = {}

    def rewrite(store: Store, editor: Editor) -> Store:
        later = body.stages[next(at for at, stage in enumerate(body.stages) if stage is store) :]
        found = _reductions_of_a_product(merged := with_one_depth(store))
        if not found or written_by(later).intersection(tensors_read(*found.totals)):
            return store
        splitter = _Splitter(merged, editor, found, products)
        return replace(merged, value=rewriter(splitter.rule)(merged.value))

    return each_store(body, rewrite) if target.has_tensor_cores else body


@dataclass(frozen=True)
class _Reductions:
    rows: tuple[Loop, ...]
    column: Loop
    product: Node  # in terms of those
    totals: tuple[Node, ...]  # over the columns

    def term_of(self, total: Node, result: Node) -> Node:
        """In terms of the column, with `result` for the product. The reductions inside it stay."""
        term = substitute(total.args[2], {total.args[0]: self.column.var})
        own = [one for one in find("reduce", term) if anonymous(one) is anonymous(self.product)]
        return substitute(term, dict.fromkeys(own, result))


def _reductions_of_a_product(store: Store) -> _Reductions | None:
    """If every reduction over its columns can go in groups: its terms need no other, or are shifted by a maximum."""
    own, every = {loop.var for loop in store.loops}, find("reduce", store.value)
    pairs = [
        (total, inner) for total in every for inner in find("reduce", total.args[2]) if total.args[0] in inner.free
    ]
    if not pairs or any(not total.free <= own for total, _ in pairs) or has_schedule(store):
        return None
    column, product = Loop(*pairs[0][0].args[:2]), pairs[0][1]
    rows = tuple(loop for loop in in_storage_order(store) if loop.var in product.free)
    found = _Reductions(rows, column, product, tuple(dict.fromkeys(total for total, _ in pairs)))
    is_long = column.extent.op != "const" or column.extent.payload >= 2 * GROUP_LENGTH
    if not (is_long and all(map(can_merge, (*rows, column)))):
        return None
    facts, result = Facts().within(*rows), nodes.var(kind=product.kind)
    for total in found.totals:
        term = _unshifted(found.term_of(total, result), total, found)
        if total.args[1] is not column.extent or find("reduce", term) or not total.free <= product.free:
            return None
        if validity(total, facts):
            return None
    shape = tuple(loop.extent for loop in (*rows, column))
    alone = over(store, (*rows, column), product, Tensor("", widest(product), shape, "temp", layout=Layout(len(rows))))
    return found if is_large((one := as_one_product(alone)) and one[1]) else None


def _unshifted(term: Node, total: Node, found: _Reductions) -> Node:
    """The score, if the reduction is a softmax's total."""
    is_shifted = total.payload == "sum" and Scores.of(total) and find("reduce", exponent_of(term, found.column.var)[1])
    return exponent_of(term, found.column.var)[0] if is_shifted else term


@dataclass
class _Splitter:
    store: Store
    editor: Editor
    found: _Reductions
    products: dict[tuple[Node, ...], _Stored]

    def rule(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in self.found.totals:
            return None
        found, group = self.found, Loop(nodes.var("group"), ceil_div(self.found.column.extent, GROUP_LENGTH))
        load = make("load", *(loop.var for loop in (*found.rows, found.column)), payload=self._product.tensor)
        term = found.term_of(node, load)
        if (score := _unshifted(term, node, found)) is term:
            combined = self._partial(node.payload, term, group)
        else:
            top = make("max", self._partial("max", score, group), LEAST_TOP)
            shift = exponent_of(args[2], args[0])[1]
            shares = self._partial("sum", make("exp", make("sub", score, top)), group)
            combined = mul(shares, make("exp", make("sub", top, shift)))
        return make("reduce", group.var, group.extent, combined, payload=node.payload)

    def _numbered(self, *loops: Loop) -> dict[Node, Node]:
        every = *self.found.rows, self.found.column, *loops
        return {loop.var: nodes.numbered_var(at) for at, loop in enumerate(every)}

    @property
    def _product(self) -> _Stored:
        loops, product = (*self.found.rows, self.found.column), self.found.product
        identity = anonymous(substitute(product, self._numbered())), *(loop.extent for loop in loops)
        if identity not in self.products:
            load = self.editor.stored(self.store, "product", loops, product)
            self.products[identity] = _Stored(load.payload, self.editor.stages[-1])
        return self.products[identity]

    def _partial(self, how: str, term: Node, group: Loop) -> Node:
        """The load of the term's reduction over a group."""
        column, loops, product, editor = self.found.column, (*self.found.rows, group), self._product, self.editor
        member = nodes.numbered_var(len(loops) + 1)
        position = add(mul(group.var, const(GROUP_LENGTH)), member)
        inside = make("where", make("lt", column.var, column.extent), term, neutral(how, term.kind))
        total = make("reduce", member, const(GROUP_LENGTH), substitute(inside, {column.var: position}), payload=how)
        if (identity := substitute(total, self._numbered(group))) not in product.partials:
            own = substitute(total, {member: nodes.var("member")})
            product.partials[identity] = editor.stored(self.store, f"partial_{how}", loops, own).payload
            # It joins the product's kernel only from next to it.
            stage = editor.stages.pop()
            own_temps = product.tensor, *product.partials.values()
            is_ready = all(one.role == "in" or one in own_temps for one in tensors_read(term))
            editor.stages.insert(editor.stages.index(product.last) + 1 if is_ready else len(editor.stages), stage)
            product.last = stage
        return make("load", *(loop.var for loop in loops), payload=product.partials[identity])
