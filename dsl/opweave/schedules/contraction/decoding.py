"""An operand that is decoded from narrow types, as arithmetic on whole packs.

A GPU does two 16-bit operations at once. They serve wherever the result is exact, or is the one that the spec rounds.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...analysis.access import group_length
from ...analysis.exactness import as_integer, holds
from ...codegen.function import bare
from ...codegen.names import c_type, packing_type
from ...codegen.vectors import VectorCode
from ...ir.dtypes import BF16, F16, F32, DType
from ...ir.nodes import ZERO, Node, const, find, make, mul
from .codebooks import own_entry

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}


def decoded(code: VectorCode, value: Node, dtype: DType, packs: Mapping[Node, str]) -> str:
    """A pack of a float `dtype` that holds `value`. For f32, the last rounding to 16 bits is skipped."""
    code.know_uniform(packs)
    value = code.settled(value)
    if value.op == "cast" and not value.payload.is_narrow and dtype in (value.payload, F32):
        value = value.args[0]
    return bare(_Decoder(code, packs).rounded(value, dtype))


class _Decoder:
    def __init__(self, code: VectorCode, packs: Mapping[Node, str]) -> None:
        self._code, self._packs, self._function = code, packs, code.function
        self._lane, self._width = code.lanes.var, code.lanes.width

    def rounded(self, node: Node, dtype: DType) -> str:
        if text := self._directly(node, dtype):
            return text
        if dtype == F32:
            return self._code.computed(node, F32, self._packs)
        return f"narrow<{c_type(dtype)}>({bare(self.rounded(node, F32))})"

    def _directly(self, node: Node, dtype: DType) -> str | None:
        element, whole = c_type(dtype), as_integer(node)
        if node.op == "cast" and node.payload == dtype:
            return self.rounded(node.args[0], dtype)
        if self._lane not in node.free and node in self._packs and node.op == "load" and node.kind == "float":
            return f"splat_stored<{element}, {self._width}>({self._packs[node]}[0])"
        if self._lane not in node.free:
            scalar = node if node.kind == "float" else make("float", node)
            return f"splat<{element}, {self._width}>({bare(self._function.value(scalar))})"
        if whole and not self._holds(dtype, whole):
            return None
        if text := self._leaf(whole or node, dtype) or (whole and self._shifted(whole, dtype)):
            return text
        if text := self._looked_up(node):
            return text if dtype == F32 else f"narrow<{element}>({text})"
        node = whole or node
        if dtype == F32 and (text := self._scaled(node)):
            return text
        if node.op in _SIGNS and all(self._holds(dtype, arg) for arg in node.args):
            return f"({self.rounded(node.args[0], dtype)} {_SIGNS[node.op]} {self.rounded(node.args[1], dtype)})"
        return None

    def _holds(self, dtype: DType, node: Node) -> bool:
        return (dtype == F32 and node.kind == "float") or holds(dtype, node, self._function.facts)

    def _leaf(self, node: Node, dtype: DType) -> str | None:
        if not self._holds(dtype, node):
            return None
        if self._is_run(node) and not node.payload.element.is_narrow and node.kind == "float":
            return self._packs[node] if node.payload.element == dtype else f"widen({self._packs[node]})"
        source = self._packs[node] if self._is_run(node) and node.payload.element.is_narrow else self._fields(node)
        return source and f"decoded<{c_type(dtype)}>({source})"

    def _looked_up(self, node: Node) -> str | None:
        if not (entry := own_entry(node)) or entry not in self._packs:
            return None
        codes = self._fields(*find("field", node))
        return codes and f"looked_up({bare(self._function.value(entry))}, {codes})"

    def _shifted(self, node: Node, dtype: DType) -> str | None:
        """A code plus what all lanes share, which joins the subtraction that decoding ends in."""
        if node.op not in ("add", "sub") or self._lane in node.args[1].free:
            return None
        leaf, shift = node.args[0], node.args[1] if node.op == "add" else make("sub", ZERO, node.args[1])
        is_byte = self._is_run(leaf) and leaf.payload.element.is_narrow
        carrier = const(0 if dtype == F32 else 128 + 8 if dtype == BF16 else 1024 + 128)
        if (is_byte and dtype == BF16) or not self._holds(dtype, make("sub", carrier, shift)):
            return None
        codes = f"codes_of({self._packs[leaf]})" if is_byte else self._fields(leaf)
        return codes and f"decoded<{c_type(dtype)}>({codes}, {bare(self._function.value(shift))})"

    def _scaled(self, node: Node) -> str | None:
        """(code - zero) * scale in one instruction, where zero * scale is exact."""
        difference, scale = node.args if node.op == "mul" else (node, node)
        whole = as_integer(difference)
        if not whole or whole.op != "sub" or self._lane in scale.free | whole.args[1].free:
            return None
        is_exact = self._holds(F16, whole.args[1]) and any(self._holds(dtype, scale) for dtype in (F16, BF16))
        codes, term = self._leaf(whole.args[0], F32), mul(make("float", make("neg", whole.args[1])), scale)
        if not (is_exact and codes and scale.kind == "float"):
            return None
        return f"multiply_add({codes}, {bare(self._function.value(scale))}, {bare(self._function.value(term))})"

    def _is_run(self, node: Node) -> bool:
        return node in self._packs and self._lane in node.free and self._code.count(node) == self._width

    def _fields(self, node: Node) -> str | None:
        if node.op != "field" or node.args[0] not in self._packs:
            return None
        (word, index), packing = node.args, packing_type(node.payload)
        if self._lane not in index.free and self._is_run(word):
            return f"field_of_each<{packing}>({self._packs[word]}, {bare(self._function.value(index))})"
        count = group_length(index, self._lane)
        if index.op != "mod" or not count or self._code.count(word) != max(1, self._width // count):
            return None
        first = ZERO if self._width % count == 0 else self._code.at_base(index)
        return f"fields<{packing}, {self._width}>({self._packs[word]}, {bare(self._function.value(first))})"
