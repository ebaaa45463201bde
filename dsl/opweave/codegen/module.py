"""Assembles a self-contained source file from the templates and each kernel's hooks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from textwrap import indent

import jinja2

from ..ir import groups
from ..ir.nodes import ZERO, Node
from ..ir.program import Tensor
from ..ir.text import text
from ..shipped import shipped
from .arguments import Arguments
from .names import comment
from .target import Target

MATRIX_HEADERS = ("common/plain_matrix.h", "{}/matrix.h")
_CODES = ("common/codes.h", "{}/decode.h")

Constants = Mapping[str, "int | bool | str | Constants"]  # a string is an enumerator, and a mapping a struct


@dataclass(frozen=True)
class TensorMap:
    """What the copy engine needs to know of a tensor."""

    tensor: Tensor
    axes: tuple[int, ...]  # the contiguous one first
    box: tuple[int, int]  # along the first two of those
    swizzle: int = 128  # bytes, or 0

    def __str__(self) -> str:
        return (
            f"{self.tensor.name} with its axes in the order {self.axes}, in boxes of {self.box}, swizzle {self.swizzle}"
        )


@dataclass(frozen=True)
class Launch:
    blocks: Node  # of run-time sizes; a kernel is right with any positive multiple of `cluster`, and 0 skips it
    threads: int
    shared_bytes: int = 16
    cluster: int = 1
    resident: int = 1  # blocks that must fit a processor at once, which bounds their registers
    uses_warps: bool = True
    tiles: Node = ZERO  # the most that the kernel has to count, in 32 bits
    maps: Mapping[str, TensorMap] = field(default_factory=dict)  # by their names in the kernel's struct of maps
    most_registers: int = 0  # a thread's, where `resident` would allow too many
    overlaps: bool = False  # it should share processors with the kernel ahead
    spreads: bool = False  # its blocks start as those ahead end, and must not pile up on the first free processors
    releases_next: bool = False  # the next kernel may start as soon as this one has

    @property
    def code_maps(self) -> list[str]:
        return [name for name in self.maps if name.startswith("codes")]

    def __str__(self) -> str:
        clusters = f" in clusters of {self.cluster}" * (self.cluster > 1)
        return (
            f"{text(self.blocks)} blocks{clusters}, {self.threads} threads, {self.shared_bytes} bytes of shared memory"
        )


@dataclass(frozen=True)
class Skeleton:
    """A struct in `templates/` that owns a kernel's loops and calls its hooks."""

    name: str
    headers: tuple[str, ...]  # in order; {} stands for the dialect
    maps_type: str = ""  # the struct of tensor maps that it takes
    maps: tuple[str, ...] = ()  # that struct's members, ahead of its array of `codes`
    wide_steps: tuple[int, ...] = ()  # the widths that it needs of warpgroup.h
    # Likewise of narrow_steps.h, with the operands' type, whether the tall one is in registers, and whether the wide
    # one is transposed.
    narrow_steps: tuple[tuple[int, str, bool, bool], ...] = ()

    def including(self, *headers: str) -> Skeleton:
        return replace(self, headers=(*self.headers, *headers))


@dataclass(frozen=True)
class KernelSource:
    name: str
    skeleton: Skeleton
    constants: Constants
    hooks: str
    launch: Launch
    citations: Sequence[str]

    @property
    def config(self) -> str:
        return _declared(self.constants)

    @property
    def takes_maps(self) -> bool:
        return bool(self.skeleton.maps)

    @property
    def map_names(self) -> list[str]:
        return [*self.skeleton.maps, *self.launch.code_maps]


def _declared(constants: Constants) -> str:
    lines = []
    for name, value in constants.items():
        if isinstance(value, Mapping):
            lines += [f"struct {name} {{", indent(_declared(value), "  "), "};"]
        elif isinstance(value, str):
            lines.append(f"static constexpr auto {name} = {value};")
        else:
            lines.append(f"static constexpr {type(value).__name__} {name} = {str(value).lower()};")
    return "\n".join(lines)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(shipped("templates"))
    return jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )


def render(
    title: str, notes: Sequence[str], target: Target, arguments: Arguments, kernels: Sequence[KernelSource], header: str
) -> str:
    """With what the kernels are built on, or else with an include of the `header` that has it."""
    has_codes = any(tensor.element.is_narrow for tensor in arguments.tensors)
    own = {"title": title, "notes": notes, "fields": arguments.declarations(), "kernels": kernels, "included": header}
    return _rendered(target, own | _support(target, kernels, has_codes))


def render_header(target: Target, kernels: Sequence[KernelSource]) -> str:
    title = f"What opweave's samples for {target.dialect.upper()} are built on"
    own = {"title": title, "notes": (), "fields": (), "kernels": (), "included": ""}
    return _rendered(target, own | _support(target, kernels, has_codes=True))


def _rendered(target: Target, values: Mapping[str, object]) -> str:
    return _environment().get_template(f"{target.dialect}/module.j2").render(comment=comment, target=target, **values)


def _support(target: Target, kernels: Sequence[KernelSource], has_codes: bool) -> dict[str, object]:
    hooks, skeletons = "".join(kernel.hooks for kernel in kernels), [kernel.skeleton for kernel in kernels]
    uses_codes = has_codes or re.search(r"\b(e[245]m\d|e8m0|Packing|decoded|splat)\b", hooks)
    headers = [*_CODES] if uses_codes else []
    headers += ["{}/codebook.h"] * ("looked_up(" in hooks)
    headers += ["common/segments.h"] * bool(re.search(r"segment_(from<|of<|of_warp\(|where<)", hooks))
    headers += ["common/standings.h"] * bool(re.search(r"\b(standing|place_of|best_of)\(", hooks))
    headers += ["common/groups.h"] * ("Groups{" in hooks)
    # merge.h needs cluster.h first, whichever kernel asks for that.
    headers += sorted(
        (header for one in skeletons for header in one.headers), key=lambda name: name != "cuda/cluster.h"
    )
    return {
        "headers": list(dict.fromkeys(header.format(target.dialect) for header in headers)),
        "groups": groups,
        "warpgroup_rows": list(dict.fromkeys(step for one in skeletons for step in one.wide_steps)),
        "narrow_steps": list(dict.fromkeys(step for one in skeletons for step in one.narrow_steps)),
        "maps_types": {one.maps_type: one.maps for one in skeletons if one.maps},
        "code_maps": max((len(kernel.launch.code_maps) for kernel in kernels), default=0),
        "uses_math": "math::" in hooks,
    }
