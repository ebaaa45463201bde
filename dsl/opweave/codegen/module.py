"""Assembles a self-contained source file from the templates and each kernel's hooks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

_MATRIX = ("common/plain_matrix.h", "{}/matrix.h")
_TILES = ("common/groups.h", "common/tiles.h")
_SHARE = ("{}/softmax.h", "common/chain_share.h")
_CHAIN = (*_SHARE, "common/chain_tiles.h")
_HEADERS = {
    "Loops": ("common/loops.h",),
    "GroupRows": ("common/groups.h", "common/group_rows.h"),
    "GroupRowsCpu": ("common/groups.h", "sycl/group_rows_cpu.h"),
    "Stream": (*_MATRIX, *_TILES, "common/merge.h", "common/fragments.h", "common/stream.h"),
    "Tiled": (*_MATRIX, *_TILES, "common/merge.h", "common/tiled.h"),
    "TiledWarpgroups": (
        *_TILES,
        "cuda/warpgroup.h",
        "cuda/ring.h",
        "cuda/epilogues.h",
        "cuda/tiled_warpgroups.h",
    ),
    "StreamCpu": (*_TILES, "sycl/stream_cpu.h"),
    "ChainWarps": (*_MATRIX, *_CHAIN, "common/chain_rows.h", "common/chain_warps.h"),
    "ChainWarpgroups": (
        *_MATRIX,
        *_CHAIN,
        "common/chain_rows.h",
        "cuda/warpgroup.h",
        "cuda/narrow_steps.h",
        "cuda/chain_warpgroups.h",
    ),
    "ChainCpu": (*_CHAIN, "sycl/chain_cpu.h"),
    "SortBuckets": ("common/sort_buckets.h",),
    "SortBucketsCpu": ("sycl/sort_buckets_cpu.h",),
    "Gather": ("common/alone.h", "common/gather.h"),
    "GatherCpu": ("common/alone.h", "sycl/gather_cpu.h"),
    "ChainMerge": (*_SHARE, "common/chain_merge.h"),
}
_CODES = ("common/codes.h", "{}/decode.h")
_SIDE = (*_MATRIX, "common/fragments.h", "common/side.h")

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
class KernelSource:
    name: str
    skeleton: str
    constants: Constants
    hooks: str
    launch: Launch
    citations: Sequence[str]
    operand: str = ""  # the C++ type of a product's operands

    @property
    def config(self) -> str:
        return _declared(self.constants)

    @property
    def takes_maps(self) -> bool:
        return bool(self.maps_type)

    @property
    def maps_type(self) -> str:
        return {"TiledWarpgroups": "TensorMaps", "ChainWarpgroups": "ChainMaps"}.get(self.skeleton, "")

    @property
    def map_names(self) -> list[str]:
        """The members of that struct."""
        return ["right", "value"] if self.maps_type == "ChainMaps" else ["left", "right", "out", *self.launch.code_maps]

    @property
    def steps(self) -> list[tuple[object, str, bool, bool]]:
        """What it needs of narrow_steps.h: the width, the operands' type, whether the tall one is in registers, and
        whether the wide one is transposed."""
        constants, operand = self.constants, self.operand
        if self.skeleton == "ChainWarpgroups":
            return [(constants["KEYS"], operand, False, False), (constants["COLUMNS"], operand, True, True)]
        return [(constants["ROWS"], operand, bool(constants["DECODES"]), False)] if constants.get("BATCH") else []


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
    title: str, notes: Sequence[str], target: Target, arguments: Arguments, kernels: Sequence[KernelSource]
) -> str:
    hooks = "".join(kernel.hooks for kernel in kernels)
    uses_clusters = any(kernel.launch.cluster > 1 and not kernel.takes_maps for kernel in kernels)
    has_codes = any(tensor.element.is_narrow for tensor in arguments.tensors)
    uses_codes = has_codes or re.search(r"\b(e[245]m\d|e8m0|Packing|decoded|splat)\b", hooks)
    headers = [header.format(target.dialect) for header in _CODES if uses_codes]
    headers += ["common/segments.h"] * bool(re.search(r"segment_(from<|of<|of_warp\()", hooks))
    headers += ["common/groups.h"] * ("Groups{" in hooks) + ["cuda/cluster.h"] * uses_clusters
    for kernel in kernels:
        needed = _HEADERS[kernel.skeleton] + _SIDE * ("Side" in kernel.constants)
        needed += ("cuda/added_side.h",) * bool(kernel.constants.get("ADDED_DEPTH"))
        needed += ("cuda/narrow_steps.h", "cuda/narrow_products.h") * bool(kernel.constants.get("BATCH"))
        headers += [header.format(target.dialect) for header in needed]
    heights = [kernel.constants["ROWS"] for kernel in kernels if kernel.maps_type == "TensorMaps"]
    heights += [32] * ("cuda/added_side.h" in headers)
    return (
        _environment()
        .get_template(f"{target.dialect}/module.j2")
        .render(
            title=title,
            notes=notes,
            comment=comment,
            target=target,
            fields=arguments.declarations(),
            headers=list(dict.fromkeys(headers)),
            kernels=kernels,
            groups=groups,
            uses_clusters=uses_clusters,
            warpgroup_rows=list(dict.fromkeys(heights)),
            narrow_steps=list(dict.fromkeys(step for kernel in kernels for step in kernel.steps)),
            maps_types={kernel.maps_type for kernel in kernels if kernel.takes_maps},
            code_maps=max((len(kernel.launch.code_maps) for kernel in kernels), default=0),
            uses_math="math::" in hooks,
        )
    )
