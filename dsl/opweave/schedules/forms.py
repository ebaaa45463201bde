"""What the planner and the tuner ask of one form of a schedule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..codegen.target import Target
from .choices import Config


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A pattern as cost models see it."""

    target: Target
    rows: int  # to expect
    is_invariant: bool = False  # a row's bits must not depend on the other rows


P = TypeVar("P", bound=Problem)
C = TypeVar("C", bound=Config)


class Form(ABC, Generic[P, C]):
    name: str  # of its schedule
    config_type: type[C]

    @property
    def title(self) -> str:
        return self.name

    @abstractmethod
    def is_for(self, target: Target) -> bool: ...

    @abstractmethod
    def match(self, problem: P, *, forced: bool) -> None:
        """Raise NoMatch with the reason if the schedule does not fit, or, unless forced, does not pay."""

    @abstractmethod
    def fits(self, problem: P, config: C) -> bool:
        """Whether a config from the form's space makes a kernel that is right and that the target can start."""

    @abstractmethod
    def plausible(self, problem: P) -> Iterable[C]:
        """The configs that are worth an estimate. They may not fit."""

    @abstractmethod
    def microseconds(self, problem: P, config: C) -> float: ...

    @abstractmethod
    def summing_order(self, config: C) -> Hashable:
        """Configs that agree in this give the same bits."""

    def ranked(self, problem: P) -> list[tuple[float, C]]:
        """Configs that fit, with their estimates, the best first."""
        fitting = (config for config in self.plausible(problem) if self.fits(problem, config))
        return sorted(((self.microseconds(problem, config), config) for config in fitting), key=lambda pair: pair[0])
