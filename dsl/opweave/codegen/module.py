"""Assembles a self-contained source file from the templates and each kernel's hooks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from ..ir import groups
from ..ir.nodes import ZERO, Node
from ..ir.text import text
from .arguments import Arguments
from .names import comment
from .target import Target

_MATRIX = ("common/plain_matrix.h", "{}/matrix.h")
_TILES = ("common/groups.h", "common/tiles.h")
_HEADERS = {
    "Loops": ("common/loops.h",),
    "GroupRows": ("common/groups.h", "common/group_rows.h"),
    "GroupRowsCpu": ("common/groups.h", "sycl/group_rows_cpu.h"),
    "Stream": (*_MATRIX, *_TILES, "common/merge.h", "common/stream.h"),
    "Tiled": (*_MATRIX, *_TILES, "common/merge.h", "common/tiled.h"),
    "StreamCpu": (*_TILES, "sycl/stream_cpu.h"),
}


@dataclass(frozen=True)
class Launch:
    blocks: Node  # of run-time sizes; a kernel is right with any positive multiple of `cluster`
    threads: int
    shared_bytes: int = 16
    cluster: int = 1
    resident: int = 1  # blocks that must fit a processor at once, which bounds their registers
    uses_warps: bool = True
    tiles: Node = ZERO  # the most that the kernel has to count, in 32 bits

    def __str__(self) -> str:
        clusters = f" in clusters of {self.cluster}" * (self.cluster > 1)
        return (
            f"{text(self.blocks)} blocks{clusters}, {self.threads} threads, {self.shared_bytes} bytes of shared memory"
        )


@dataclass(frozen=True)
class KernelSource:
    name: str
    skeleton: str
    constants: Mapping[str, int | bool | str]  # a string names a RowOrder
    hooks: str
    launch: Launch
    citations: Sequence[str]

    @property
    def config(self) -> list[str]:
        return [
            f"RowOrder {name} = RowOrder::{value}"
            if isinstance(value, str)
            else f"{type(value).__name__} {name} = {str(value).lower()}"
            for name, value in self.constants.items()
        ]


def templates_folder() -> Path:
    """Inside the package once it is installed, and at the root of a checkout."""
    package = Path(__file__).parents[1]
    return package / "templates" if (package / "templates").is_dir() else package.parents[1] / "templates"


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(templates_folder())
    return jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )


def render(
    title: str, notes: Sequence[str], target: Target, arguments: Arguments, kernels: Sequence[KernelSource]
) -> str:
    hooks = "".join(kernel.hooks for kernel in kernels)
    headers = ["common/segments.h"] * bool(re.search(r"segment_(from<|of<|of_warp\()", hooks)) + ["common/groups.h"] * (
        "Groups{" in hooks
    )
    uses_clusters = any(kernel.launch.cluster > 1 for kernel in kernels)
    headers += ["cuda/cluster.h"] * uses_clusters
    headers += [header.format(target.dialect) for kernel in kernels for header in _HEADERS[kernel.skeleton]]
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
            uses_math="math::" in hooks,
        )
    )
