"""When each load of an expression happens: under which tests of `where` and `&`, and inside which reductions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from ..ir.nodes import Node, all_of, make, walk
from ..ir.program import Loop

Tests = tuple[Node, ...]
Steps = tuple[Node | Loop, ...]  # the outermost first
_MOST_WAYS = 4  # to one node. Nested choices double them, so more are joined into one test


def loads_reached(root: Node, seen: frozenset[Node] = frozenset()) -> Iterator[tuple[Node, Steps]]:
    """Each load, once for each way to it, and before the loads that it indexes. It leaves out what is in `seen`."""
    ways = _ways(root, seen)
    for node in (node for node in ways if node.op in ("load", "reduce")):
        for tests in ways[node]:
            if node.op == "load":
                yield node, tests
                continue
            covered = seen.union(other for other in ways if any(set(way) <= set(tests) for way in ways[other]))
            for load, steps in loads_reached(node.args[2], covered):
                yield load, (*tests, Loop(*node.args[:2]), *steps)


def tests_before(root: Node, target: Node) -> list[Node]:
    """The conditions of `where` that hold wherever `root` uses `target`."""
    tests: dict[Node, list[Node]] = {target: []}
    for node in walk(root):
        branch_tests = (
            [[], [node.args[0]], [make("not", node.args[0])]] if node.op == "where" else [[]] * len(node.args)
        )
        paths = [tests[arg] + extra for arg, extra in zip(node.args, branch_tests) if arg in tests]
        if paths and node is not target:
            tests[node] = [test for test in paths[0] if all(test in path for path in paths)]
    return [test for test in tests[root] if target not in walk(test)]


def _operands(node: Node) -> list[tuple[Node, Tests]]:
    """With the test under which each is computed. A reduction's term is inside its loop, and is not one of them."""
    if node.op == "where":
        test, chosen, otherwise = node.args
        return [(test, ()), (chosen, (test,)), (otherwise, (make("not", test),))]
    if node.op == "and" and node.kind == "bool":
        return [(node.args[0], ()), (node.args[1], node.args[:1])]
    return [(arg, ()) for arg in (node.args[1:2] if node.op == "reduce" else node.args)]


def _ways(root: Node, seen: frozenset[Node]) -> dict[Node, list[Tests]]:
    ways: dict[Node, list[Tests]] = {}

    def visit(node: Node) -> None:
        if node not in ways and node not in seen and not node.is_data_free:
            for operand, _ in _operands(node):
                visit(operand)
            ways[node] = []

    visit(root)
    arriving: dict[Node, list[Tests]] = defaultdict(list, {root: [()]})
    for node in reversed(ways):
        ways[node] = _fewest(arriving[node])
        for operand, test in _operands(node):
            arriving[operand] += [tuple(dict.fromkeys(way + test)) for way in ways[node]]
    return ways


def _fewest(ways: list[Tests]) -> list[Tests]:
    """Ways that reach a node exactly when one of these does."""
    ways = list(dict.fromkeys(ways))
    if len(ways) == 1:
        return ways
    ways += [way[:-1] for way in ways if way and (*way[:-1], make("not", way[-1])) in ways and way[:-1] not in ways]
    ways = [way for way in dict.fromkeys(ways) if not any(set(other) < set(way) for other in ways)]
    if len(ways) <= _MOST_WAYS:
        return ways
    common = tuple(test for test in ways[0] if all(test in way for way in ways))
    own = [all_of(test for test in way if test not in common) for way in ways]
    return [(*common, reduce(lambda a, b: make("or", a, b), own))]
