"""Which adapter a request of continuous batching has, and how the prefix cache keeps adapters apart."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .batching_hooks import wrap

_MOST_STAND_INS = 2**16


@dataclass(frozen=True)
class Ticket:
    name: str
    weights: int  # requests with the same may share keys and values


class _Options(dict[str, Any]):
    """A request's `logit_processor_kwargs`, which are all that transformers keeps as it forks or restarts one."""

    ticket: Ticket


def give(state: Any, ticket: Ticket) -> None:
    state.logit_processor_kwargs = _Options(state.logit_processor_kwargs)
    state.logit_processor_kwargs.ticket = ticket


def ticket_of(state: Any) -> Ticket | None:
    return getattr(state.logit_processor_kwargs, "ticket", None)


def sequence_ids(state: Any) -> Collection[str]:
    """The request's, and those of the sequences that it will fork into."""
    return state.request_id, *(f"{state.request_id}__child#{number}" for number in range(state.num_children))


class Prefixes:
    """The cache knows a block by a hash of all tokens up to it, so an adapter's first token gets a stand-in there."""

    def __init__(self, cache: Any, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._stand_ins: dict[tuple[int, int], int] = {}
        self._unused = itertools.count(-2, -1)  # -1 is transformers' own
        wrap(cache, "search_prefix_match", self._search_prefix_match)
        wrap(cache, "mark_complete_blocks", self._mark_complete_blocks)

    def _as_hashed(self, ticket: Ticket | None, tokens: Sequence[int]) -> Sequence[int]:
        if ticket is None or not tokens:
            return tokens
        if (key := (ticket.weights, tokens[0])) not in self._stand_ins:
            if len(self._stand_ins) >= _MOST_STAND_INS:  # the blocks under these are never found again
                self._stand_ins.clear()
            self._stand_ins[key] = next(self._unused)
        return [self._stand_ins[key], *tokens[1:]]

    def _search_prefix_match(self, search: Any, request_id: str, prompt_ids: Sequence[int]) -> Any:
        state = self._scheduler.waiting_requests.get(request_id) or self._scheduler.active_requests[request_id]
        return search(request_id, self._as_hashed(ticket_of(state), prompt_ids))

    def _mark_complete_blocks(self, mark: Any, state: Any, complete_blocks: Any) -> None:
        if complete_blocks and (ticket := ticket_of(state)):
            state = copy.copy(state)
            state.initial_tokens = self._as_hashed(ticket, state.initial_tokens)
        mark(state, complete_blocks)
