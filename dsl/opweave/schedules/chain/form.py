"""What the forms of `chain` have in common: the main kernel's frame, and the small kernels around it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from ...analysis.access import describe_access, loads_along
from ...analysis.boxes import Box
from ...analysis.chain import MOST_LENGTH
from ...analysis.pattern import NoMatch
from ...codegen.arguments import Arguments
from ...codegen.module import MATRIX_HEADERS, KernelSource, Launch, Skeleton
from ...ir.dtypes import F32
from ...ir.nodes import ONE, ZERO, Node, ceil_div, const, make, mul
from ...ir.program import Tensor
from ..forms import C, Form
from ..loops.nests import Nest
from .hooks import ChainShape, chain_hooks, operands_of
from .problem import ChainProblem
from .sharing import Sharing, Tiling, only_if_above

_TILE_HEADERS = ("{}/softmax.h", "common/chain_share.h", "common/chain_tiles.h")
_LOT_HEADERS = (*_TILE_HEADERS, "common/chain_lots.h")
CHAIN_HEADERS = (*_TILE_HEADERS, "common/chain_turns.h")
GPU_HEADERS = (*MATRIX_HEADERS, *CHAIN_HEADERS, "common/chain_rows.h", "common/chain_lines.h")
_LONGEST_ON_A_CPU = 4096  # of the depth and of the columns
_JOINED_VECTORS = 512  # that a block of `ChainJoin` reads


@dataclass(frozen=True)
class ChainPlacement:
    name: str
    arguments: Arguments
    scratch: Mapping[str, Tensor]  # by the names of their hooks
    prologue: Sequence[Nest]


class ChainForm(Form[ChainProblem, C]):
    name = "chain"
    runs_prologue = True
    width = 8

    @abstractmethod
    def tiling(self, problem: ChainProblem, config: C) -> Tiling: ...

    @abstractmethod
    def render(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource: ...

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        lengths = problem.depth, problem.columns
        most = _LONGEST_ON_A_CPU if problem.target.is_cpu else MOST_LENGTH
        if min(lengths) < 1 or max(lengths) > most:
            raise NoMatch(f"the depth and the columns must each be 1 to {most} long, and are {lengths}")

    def describe_accesses(self, problem: ChainProblem) -> list[str]:
        accesses = [*operands_of(problem.pattern).values(), (problem.pattern.store.target, problem.pattern.column)]
        return [
            describe_access(load, loop.var, self.width)
            for root, loop in accesses
            for load in loads_along(root, loop.var)
        ]

    def sharing(self, problem: ChainProblem, config: C) -> Sharing:
        return Sharing(problem, self.tiling(problem, config))

    def partial_floats(self, problem: ChainProblem, config: C) -> Node:
        return mul(self.sharing(problem, config).records, const(self._vectors(problem) * self.width + 8))

    def staged_codes(self, problem: ChainProblem) -> Mapping[str, Node]:
        """The operands that wait in shared memory as their stored bytes, with their loads."""
        return {}

    def render_weights(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource:
        sharing, threads = self.sharing(problem, config), _small_block(problem)
        launch = Launch(ceil_div(sharing.stacks, threads // 32), threads, tiles=sharing.ledger_words)
        skeleton = Skeleton("ChainWeights", (*_LOT_HEADERS, "common/chain_weights.h"))
        return self._small_source(skeleton, problem, sharing, place, launch, **sharing.constants)

    def render_merge(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource:
        pattern, sharing, threads = problem.pattern, self.sharing(problem, config), _small_block(problem)
        points = mul(pattern.batch_count, pattern.row_count, const(self._vectors(problem)))
        most_blocks = const(problem.target.processors * (1 if problem.target.is_cpu else 8))
        blocks = make("min", ceil_div(mul(points, make("min", sharing.parts, const(32))), threads), most_blocks)
        blocks, points = (only_if_above(ONE, sharing.parts, count) for count in (blocks, points))
        skeleton = Skeleton("ChainMerge", (*_TILE_HEADERS[:2], "common/chain_merge.h"))
        return self._small_source(skeleton, problem, sharing, place, Launch(blocks, threads, tiles=points))

    def render_join(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource:
        sharing = self.sharing(problem, config)
        spread = ceil(min(sharing.tiling.rows, problem.rows) * self._vectors(problem) / _JOINED_VECTORS)
        launch = Launch(mul(sharing.pourers, const(2 * spread)), _small_block(problem))
        skeleton = Skeleton("ChainJoin", (*_LOT_HEADERS, "common/chain_merge.h", "common/chain_join.h"))
        return self._small_source(skeleton, problem, sharing, place, launch, **sharing.constants, SPREAD=spread)

    def _vectors(self, problem: ChainProblem) -> int:
        return ceil(problem.columns / self.width)

    def _shape(self, problem: ChainProblem, sharing: Sharing, place: ChainPlacement) -> ChainShape:
        dtype = F32 if problem.target.is_cpu else problem.pattern.dtype
        return ChainShape(dtype, self.width, sharing.counts, place.scratch, self.staged_codes(problem))

    def _small_source(
        self,
        skeleton: Skeleton,
        problem: ChainProblem,
        sharing: Sharing,
        place: ChainPlacement,
        launch: Launch,
        **constants: int,
    ) -> KernelSource:
        hooks = chain_hooks(problem.pattern, place.arguments, self._shape(problem, sharing, place), has_operands=False)
        citations = [problem.pattern.store.line.text]
        return KernelSource(place.name, skeleton, {"THREADS": launch.threads, **constants}, hooks, launch, citations)

    def _source(
        self,
        skeleton: Skeleton,
        problem: ChainProblem,
        config: C,
        place: ChainPlacement,
        launch: Launch,
        boxes: Mapping[str, Box] | None = None,
        **constants: int | bool,
    ) -> KernelSource:
        """`launch.blocks` is the most blocks to start for waves."""
        pattern, sharing = problem.pattern, self.sharing(problem, config)
        shape = self._shape(problem, sharing, place)
        shape = replace(shape, boxes=boxes or {}, prologue=place.prologue, threads=launch.threads)
        shape = replace(shape, prefetches_left=bool(skeleton.maps))
        if sharing.pourers is not ZERO:
            skeleton = skeleton.including("common/chain_lots.h", "common/chain_pieces.h")
        stores = *(nest.store for nest in place.prologue), pattern.store, *pattern.statistics
        return KernelSource(
            place.name,
            skeleton,
            {"THREADS": launch.threads, **sharing.constants, **constants},
            chain_hooks(pattern, place.arguments, shape),
            replace(
                launch, blocks=sharing.blocks(launch.blocks), tiles=make("max", sharing.wave_items, pattern.row_count)
            ),
            [store.line.text for store in stores],
        )


def _small_block(problem: ChainProblem) -> int:
    return 1 if problem.target.is_cpu else 32 if problem.target.emulates_warps else 128
