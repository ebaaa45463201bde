"""What the planner asks of a schedule: to match a stage, and to make a region of it and its neighbours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..analysis.pattern import NoMatch
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..ir.nodes import ZERO, Node
from ..ir.program import Numbered, Stage, Store, Tensor, touched
from .choices import Config, Overrides
from .forms import Form, P
from .kernel import Kernel
from .selection import Selection, select

Pattern = TypeVar("Pattern")


class Refused(Exception):
    """A stage has the pattern, and no form takes it here."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        self.reasons = reasons


@dataclass
class Draft:
    """A program's kernels so far."""

    kernels: list[Kernel] = field(default_factory=list)
    sorted_by: dict[tuple[Node, ...], RowGroups] = field(default_factory=dict)


@dataclass(frozen=True)
class Region:
    """Consecutive stages that one schedule runs together."""

    stages: Sequence[Stage]
    add_to: Callable[[Draft], None]  # once the kernels ahead of it are there

    @staticmethod
    def of(stages: Sequence[Stage], *kernels: Kernel) -> Region:
        return Region(stages, lambda draft: draft.kernels.extend(kernels))


@dataclass(frozen=True)
class Site:
    """A stage among its neighbours."""

    stages: Sequence[Stage]
    patterns: Sequence[object]  # of each stage, or None where only `loops` takes it
    at: int
    free: range  # the stages around it that no region has
    rows: int  # to expect
    points: int  # likewise, but with buckets above the last; for `loops`, of all its run-time sizes together
    length: int  # of the rows that it reduces, if only the call knows that
    slots: int  # of the pool that a key chooses from
    target: Target
    overrides: Overrides
    configs: Mapping[int, Config]
    refusals: Mapping[str, str]  # why other schedules do not take it

    @property
    def store(self) -> Store:
        return store_at(self.stages, self.at)

    @property
    def config(self) -> Config | None:
        stage = self.stages[self.at]
        return self.configs.get(stage.number) if isinstance(stage, Numbered) else None

    @property
    def ahead(self) -> list[Store]:
        """The free stores just ahead, in their order."""
        return self._joinable(range(self.at - 1, self.free.start - 1, -1))[::-1]

    @property
    def behind(self) -> list[Store]:
        return self._joinable(range(self.at + 1, self.free.stop))

    def _joinable(self, places: range) -> list[Store]:
        """A store that a tuning table has a config for keeps its own kernel."""
        found = []
        for at in places:
            if not isinstance(store := self.stages[at], Store) or store.number in self.configs or store.by_library:
                break
            found.append(store)
        return found

    def is_private(self, tensor: Tensor, stores: Sequence[Stage]) -> bool:
        """Whether it is a temp that no other stage touches."""
        others = (stage for stage in self.stages if not any(stage is store for store in stores))
        return tensor.role == "temp" and not any(tensor in touched(one) for one in others)


class Schedule(ABC, Generic[Pattern]):
    names: tuple[str, ...]  # by which a caller may ask for it
    forms: tuple[Form[Any, Any], ...] = ()

    @abstractmethod
    def match(self, stages: Sequence[Stage], at: int) -> Pattern:
        """Raises NoMatch with the reason."""

    def comes_first(self, stage: Stage) -> bool:
        """Whether it goes before the schedules that are listed ahead of it."""
        return False

    @abstractmethod
    def row_count(self, pattern: Pattern) -> Node:
        """The size whose bucket a plan depends on."""

    def slot_count(self, pattern: Pattern) -> Node:
        """Likewise, of the pool that a key chooses from, or 0."""
        return ZERO

    def length(self, pattern: Pattern) -> Node:
        """Likewise, of the loop that it runs along, or 0."""
        return ZERO

    @property
    def config_types(self) -> tuple[type[Config], ...]:
        return tuple(form.config_type for form in self.forms)

    @abstractmethod
    def region(self, pattern: Pattern, site: Site) -> Region:
        """Raises Refused, or Misfit for a config that the stage cannot take."""

    def _select(self, problem: P, site: Site, others: Mapping[str, str]) -> tuple[Selection[P], dict[str, str]]:
        """With the reasons against each other schedule, `others` among them."""
        selection, refused = select(self.forms, problem, site.overrides, site.config)
        refusals = {**refused, **others}
        if selection is None:
            raise Refused(refusals)
        return selection, refusals


def store_at(stages: Sequence[Stage], at: int) -> Store:
    if not isinstance(stage := stages[at], Store):
        raise NoMatch("it is no store")
    return stage
