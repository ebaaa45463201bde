"""A recurrence whose states stay in registers: its config, and its one or two kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from ...analysis.access import run_along
from ...analysis.bounds import Facts
from ...analysis.machine import Machine
from ...analysis.polynomial import Polynomial
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource, Skeleton
from ...codegen.row_hooks import unflatten
from ...ir.nodes import Node, find, mul
from ...ir.program import Loop, Recurrence
from ...ir.text import text
from ..along import AlongPlan
from ..costs import power_of_two
from ..loops.plan import SKELETON, run_hooks, team_source
from .config import StepsConfig
from .machine_hooks import MachineWriter, streamed, turns_of
from .scan_hooks import ScanWriter

_SKELETON = SKELETON.including("common/steps.h")
_ACROSS_WARPS = Skeleton("TeamsAcrossWarps", _SKELETON.headers)
_THREADS_FOR_A_PROCESSOR = 192  # whose steps hide each other's latencies
_SCANNING_THREADS_FOR_A_PROCESSOR = 1024  # which only wait for memory
_FEWEST_STATES, _MOST_CPU_STATES = 4, 1024  # of a thread. With fewer, what all members repeat is most of a step
_STEPS_OF_A_THREAD, _FEW_STEPS, _CPU_WIDTH = 8, 4, 16
_USUAL_REPEAT, _USUAL_TEAM = 4, 16  # a larger team spends its time on shuffles
_BLOCK, _LARGE_BLOCK, _BLOCK_OF_A_PART = 128, 512, 256
_SHORTEST_PART, _FEWEST_PARTS, _MOST_PARTS_IN_ORDER = 32, 4, 64  # parts take every step twice


@dataclass(frozen=True)
class MachinePlan(AlongPlan[StepsConfig]):
    recurrence: Recurrence
    machine: Machine

    @cached_property
    def _streamed(self) -> list[Node]:
        return [load for load in streamed(self.machine, self.machine.main) if self.machine.steps.var in load.free]

    @cached_property
    def _has_inner_loop(self) -> bool:
        """Then each lane and each step would be a copy of that loop."""
        return bool(find("reduce", *self.machine.main.roots))

    @property
    def _is_brief(self) -> bool:
        """Then moving the states is most of the work, as in decode."""
        return self.length <= _FEW_STEPS

    @property
    def _can_scan(self) -> bool:
        return self.machine.main.updates is not None and not self.site.target.is_cpu

    @property
    def _states(self) -> int:
        """The words of a point's vectors."""
        words = sum(1 + (state.kind == "int") for state, one in self.machine.states.items() if one.is_vector)
        return max(1, words) * int(self.machine.position.extent.payload) if self.machine.position else 0

    @property
    def fits(self) -> bool:
        return self._takes(self.usual)

    @cached_property
    def usual(self) -> StepsConfig:
        return self._sharing_states() if self.machine.position else self._sharing_steps()

    def _block(self, team: int, teams: int) -> int:
        target = self.site.target
        is_full = teams * team >= 2 * _BLOCK * target.processors
        return 1 if target.is_cpu else team if team > 32 else _BLOCK if is_full and not target.emulates_warps else 32

    def _parts_in_order(self, team: int) -> int:
        wanted = self.site.target.processors * _THREADS_FOR_A_PROCESSOR / (self.point_count * team)
        parts = min(power_of_two(2 * wanted), power_of_two(self.length // _SHORTEST_PART), _MOST_PARTS_IN_ORDER)
        return parts if parts >= _FEWEST_PARTS and wanted > 2 and self._can_split else 1

    @property
    def _can_split(self) -> bool:
        return self._can_scan and bool(self.machine.main.states) and not self.machine.phases[0].outputs

    def _sharing_states(self) -> StepsConfig:
        target, position = self.site.target, self.machine.position
        assert position
        length = power_of_two(position.extent.payload)
        if target.is_cpu:
            return StepsConfig(1, 1, 1 if self._has_inner_loop else min(_CPU_WIDTH, length))
        if repeating := next(filter(self._takes, self._sharing_loads(position)), None):
            return repeating
        team = min(power_of_two(2 * self._states / target.most_held_words), _LARGE_BLOCK)
        while team < min(32, length // _FEWEST_STATES):
            if self.point_count * team >= target.processors * _THREADS_FOR_A_PROCESSOR:
                break
            team *= 2
        width, parts = self._width(position, team), self._parts_in_order(team)
        plain = StepsConfig(self._block(team, self.point_count * parts), team, width, 1, parts)
        if self._is_brief:
            across = replace(plain, threads=32 * team, stride=32)
            return across if self._lies_along_points(position) and self._takes(across) else plain
        configs = (replace(plain, ahead=ahead) for ahead in (8, 4, 2))
        fitting = (one for one in configs if self._words_ahead(one) <= target.most_held_words // 2)
        return next(filter(self._takes, fitting), plain)

    def _lies_along_points(self, position: Loop) -> bool:
        """Whether the states of neighbouring points are neighbours in the memory that they come from."""
        loads = [load for load in find("load", *self.machine.phases[0].roots) if position.var in load.free]
        runs = (run_along(load, last.var) for load in loads for last in self.machine.points[-1:])
        return any(run and run.contiguous for run in runs)

    def _width(self, position: Loop, team: int) -> int:
        sizes = [load.payload.element.size for load in self._streamed if position.var in load.free]
        widest = min(16 // max(sizes, default=4), power_of_two(position.extent.payload) // team)
        return 1 if self._has_inner_loop else max(1, widest)

    def _sharing_loads(self, position: Loop) -> Iterator[StepsConfig]:
        """Where neighbouring points read the same vectors, a team that takes several loads and decodes those once."""
        target, points = self.site.target, self.machine.points
        if self._is_brief or not any(
            position.var in one.free and last.var not in one.free for one in self._streamed for last in points[-1:]
        ):
            return
        share = self.point_count * self._states / target.processors / _THREADS_FOR_A_PROCESSOR
        least = max(share / 2, 2 * _FEWEST_STATES, self._states * _USUAL_REPEAT / _USUAL_TEAM)
        own = min(power_of_two(least), target.most_held_words)
        repeat = min(_USUAL_REPEAT, own // _FEWEST_STATES)
        team = power_of_two(self._states * repeat / own)
        for ahead in (8, 4, 2, 1) if self._parts_in_order(team) == 1 and team <= 32 else ():
            block = self._block(team, self.point_count // repeat)
            config = StepsConfig(block, team, self._width(position, team), ahead, 1, repeat)
            if self._held_words(config) <= 2.2 * target.most_held_words:
                yield config

    def _held_words(self, config: StepsConfig) -> int:
        return (2 - self._is_brief) * self._words_ahead(config) + self._states * config.repeat // config.team

    def _words_ahead(self, config: StepsConfig) -> int:
        """That a thread loads for a round."""
        position, turns = self.machine.position, turns_of(self.machine, config)

        def words(load: Node) -> int:
            is_vector = not position or position.var in load.free
            copies = config.repeat if config.repeat > 1 and self.machine.points[-1].var in load.free else 1
            return copies * (max(1, turns) * ceil(config.width * load.payload.element.size / 4) if is_vector else 1)

        return config.ahead * sum(map(words, self._streamed))

    def _sharing_steps(self) -> StepsConfig:
        target, width = self.site.target, 1 if self._has_inner_loop else _STEPS_OF_A_THREAD
        while width > 1 and self._words_ahead(StepsConfig(1, 1, width)) > target.most_held_words // 2:
            width //= 2
        if not (self._can_scan and self._runs_along_steps):
            parts = self._parts_in_order(1)
            return StepsConfig(self._block(1, self.point_count * parts), 1, width, 1, parts)
        width = min(width, 16 // max((load.payload.element.size for load in self._streamed), default=2))
        wanted = target.processors * _SCANNING_THREADS_FOR_A_PROCESSOR / self.point_count
        team = min(power_of_two(self.length / width), max(32, power_of_two(wanted)), _LARGE_BLOCK)
        if self._can_split and self.length > 2 * team * width and wanted > 2 * team:
            parts = power_of_two(min(self.length / width, wanted) / _BLOCK_OF_A_PART)
            return StepsConfig(_BLOCK_OF_A_PART, _BLOCK_OF_A_PART, width, 1, min(parts, StepsConfig.SPACE["parts"][-1]))
        return StepsConfig(self._block(team, self.point_count), team, width)

    @property
    def _runs_along_steps(self) -> bool:
        """Whether neighbouring steps are neighbours in memory, in the largest tensor that it touches."""
        step, accesses = self.machine.steps.var, [*self._streamed, *(one.target for one in self.machine.main.outputs)]
        largest = max(accesses, key=lambda load: (len(load.free), load.payload.element.size), default=None)
        unit = largest.payload.layout.unit_axis if largest else None
        if largest is None or unit is None or self.point_count == 1:
            return True
        return Polynomial.of(largest.args[unit]).slope(step) in (1, -1)

    def _takes(self, config: StepsConfig) -> bool:
        target = self.site.target
        if not config.is_shaped_for(target) or (config.parts > 1 and not self._can_split):
            return False
        if self._has_inner_loop and config.width * config.ahead * config.repeat > 1:
            return False
        if config.repeat > 1 and not self.machine.can_repeat(config.repeat):
            return False
        if not self.machine.position:
            return config.ahead == config.repeat == config.stride == 1 and (config.team == 1 or self._can_scan)
        length = int(self.machine.position.extent.payload)
        states = self._states // length * turns_of(self.machine, config) * config.width * config.repeat
        if target.is_cpu:
            return states * config.ahead <= _MOST_CPU_STATES
        is_needed = config.team * config.width <= power_of_two(length)
        return is_needed and states <= target.most_held_words and states * config.ahead <= 2 * target.most_held_words

    @property
    def is_scan(self) -> bool:
        return self.config.parts > 1 or (self.config.team > 1 and not self.machine.position)

    def details(self) -> list[str]:
        config, machine = self.config, self.machine
        lines = [f"registers hold {', '.join(dict.fromkeys(state.payload.name for state in machine.states))}"]
        if machine.position:
            lines.append(f"{config.team} threads share the states along {text(machine.position.var)}")
        lines += [f"they take {config.repeat} points together"] * (config.repeat > 1)
        how = "runs as a scan" if self.is_scan else "runs in order"
        why = "" if machine.main.updates is not None else ", since a scan could not compose its steps"
        return [*lines[not machine.states :], f"{text(machine.steps.var)} {how}{why}"]

    def render(self, machine: Machine, name: str, arguments: Arguments) -> KernelSource:
        config, target = self.config, self.site.target
        machine = machine.repeated(config.repeat) if config.repeat > 1 else machine
        function, points = (
            Function(arguments, Facts().within(*machine.points)),
            mul(*(one.extent for one in machine.points)),
        )
        unflatten(function, machine.points, "point")
        # A shift follows a row's address, and changes the order of a scan's sums.
        may_shift = not (target.is_cpu or self.site.overrides.batch_invariant)
        if machine.position:
            MachineWriter(function, machine, config, prefetches=not self._is_brief).write()
        else:
            ScanWriter(function, machine, config, may_shift).write()
        held = self._held_words(config)
        registers = 64 if held <= 24 and config.parts == 1 else 128 if held <= 72 else 168 if held <= 100 else 255
        hooks = run_hooks(arguments, points, function)
        skeleton, size = (_ACROSS_WARPS, 16 * config.threads) if config.stride > 1 else (_SKELETON, 0)
        return team_source(
            name, config.of_loops, target, self.recurrence.stores, hooks, points, skeleton, registers, size
        )
