"""How a team of one size takes its steps: which rows stay in registers, and which pass by in rounds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from ...analysis.softmax import exponent_of, total_after
from ...codegen.function import stand_in
from ...ir.nodes import Node, find
from ...ir.program import Tensor, tensors_read
from .steps import Defining, Looping, Reducing, Step, Storing

Version = tuple[Node, int]  # a load, and how many stores to what it reads come before it
MOST_TURNS = 8  # that stay in registers
_TURNS_OF_A_ROUND = 4
_WORDS_FOR_EARLY_LOADS = 24


@dataclass(frozen=True)
class Residence:
    steps: Sequence[Step]
    members: int
    width: int
    shifted: Node | None  # the stored row whose vectors are aligned, if its start is odd
    most_words: int  # of a thread's registers, for rows

    def turns(self, step: Step) -> int | None:
        """If one round covers the sweep."""
        if not (step.position and step.position.extent.op == "const" and self.most_words):
            return None
        length = step.position.extent.payload + (self.width - 1) * self.is_shifted(step)
        turns = max(1, ceil(length / self.members / self.width))
        return turns if turns <= MOST_TURNS and not (isinstance(step, Reducing) and step.has_inner_loop) else None

    def turns_of_a_round(self, step: Step) -> int:
        words = sum(self._words(load) for load in step.runs)
        return max(1, min(_TURNS_OF_A_ROUND, self.most_words // words)) if words else 1

    def is_shifted(self, step: Step) -> bool:
        return bool(self.shifted and step.position and step.position.var in self.shifted.free)

    def _words(self, load: Node) -> int:
        return ceil(int(self.width * load.payload.element.size) / 4)

    def with_online_sums(self) -> Residence:
        """Where a row does not stay in registers, its maximum and its sum of exponentials take one pass."""
        steps = list(self.steps)
        for at, step in enumerate(steps):
            if not (isinstance(step, Reducing) and (step.how, step.term.kind) == ("max", "float") and step.position):
                continue
            wanted = "sum", "exp", step.position
            for later in range(at + 1, len(steps)) if self.most_words and not self.turns(step) else ():
                other = steps[later]
                if isinstance(other, Storing | Looping) and other.store.tensor in tensors_read(*step.roots):
                    break
                if isinstance(other, Reducing) and (other.how, other.term.op, other.position) == wanted:
                    score, shift = exponent_of(other.term, step.position.var)
                    if score is step.term and step.result in shift.free and not step.has_inner_loop:
                        steps[at] = replace(step, total=(total := stand_in(other.result, "total")))
                        value = total_after(step.result, total, shift, step.position.extent)
                        steps[later] = Defining(other.result, value)
                        break
        return replace(self, steps=steps)

    def versions(self) -> Iterator[tuple[Step, Callable[[Node], Version]]]:
        stores: Counter[Tensor] = Counter()
        for step in self.steps:
            yield step, lambda load: (load, sum(stores[tensor] for tensor in tensors_read(load)))
            if isinstance(step, Storing | Looping):
                stores[step.store.tensor] += 1

    def passes_on(self, step: Step) -> bool:
        """Whether later steps may take what it stores from registers."""
        if not (isinstance(step, Storing) and self.turns(step) and step.each == 1):
            return False
        return not step.store.guards and step.store.tensor not in tensors_read(*step.store.indices)

    def held(self) -> Mapping[Version, int]:
        """The loads that stay in registers, with their words: those that are used again, and then those that fit."""
        uses: Counter[Version] = Counter()
        words: dict[Version, int] = {}
        for step, version in self.versions():
            turns = self.turns(step) or 0
            touched = [version(load) for load in step.runs] if turns else []
            if isinstance(step, Storing) and self.passes_on(step):
                touched.append((step.store.target, version(step.store.target)[1] + 1))
            uses.update(touched)
            words |= {one: turns * self._words(one[0]) for one in touched}
        held: dict[Version, int] = {}
        for one in sorted(uses, key=lambda one: (uses[one] == 1, -len(one[0].free))):
            room = self.most_words if uses[one] > 1 else _WORDS_FOR_EARLY_LOADS * (one[1] == 0)
            held |= {one: words[one]} if sum(held.values()) + words[one] <= min(room, self.most_words) else {}
        return held

    def unread(self) -> set[Tensor]:
        """The stored tensors that no step loads from memory."""
        held, passed, read = self.held(), set[Version](), set[Tensor]()
        for step, version in self.versions():
            in_registers = [load for load in step.runs if self.turns(step) and version(load) in passed & held.keys()]
            read.update(load.payload for load in find("load", *step.roots) if load not in in_registers)
            if isinstance(step, Storing) and self.passes_on(step):
                passed.add((step.store.target, version(step.store.target)[1] + 1))
        return (
            {step.store.tensor for step in self.steps if isinstance(step, Storing)}
            - read
            - {step.store.tensor for step in self.steps if isinstance(step, Looping)}
        )
