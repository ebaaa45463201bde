"""Expressions as a user would write them, for messages."""

from .nodes import Node

INFIX = {
    "or": ("|", 2), "xor": ("^", 3), "and": ("&", 4), "shl": ("<<", 5), "shr": (">>", 5),
    "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "ne": ("!=", 1),
    "add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7), "floordiv": ("//", 7), "mod": ("%", 7),
    "pow": ("**", 8),
}  # fmt: skip
_MOST_PARTS = 200  # an expression that shares its parts may be endless when written out


def text(root: Node) -> str:
    budget = iter(range(_MOST_PARTS))

    def part(node: Node, binding: int = 0) -> str:
        if node.op == "const":
            return str(node.payload)
        if node.op in ("size", "var", "scalar"):
            return str(node.payload.name or "i")
        if next(budget, None) is None:
            return "..."
        if node.op in INFIX:
            sign, strength = INFIX[node.op]
            joined = f"{part(node.args[0], strength)} {sign} {part(node.args[1], strength + 1)}"
            return f"({joined})" if strength < binding else joined
        if node.op in ("int", "float"):
            return part(node.args[0], binding)
        return _call(node, [part(arg) for arg in node.args])

    return part(root)


def _call(node: Node, args: list[str]) -> str:
    if node.op == "load":
        return f"{node.payload.name}[{', '.join(args[: len(node.payload.shape)])}]"
    if node.op == "reduce":
        return f"{node.payload}({args[2]} for {args[0]} in span({args[1]}))"
    if node.op in ("cast", "bits"):
        return f"{node.op}({node.payload.name}, {args[0]})"
    if node.op in ("segment", "lookup"):
        return f"{node.op}({getattr(node.payload, 'name', node.payload)}, {args[0]})"
    return f"{node.op}({', '.join(args)})"


def shape_text(shape: tuple[Node, ...]) -> str:
    return f"[{', '.join(map(text, shape))}]"
