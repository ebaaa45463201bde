"""Standings with a bound: how far the score may move one, or infinity where another position may have its place."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ir.nodes import LOWEST
from .arithmetic import Bounded

_NAN = _SIZE = 0x7FFFFFFF


def _level(scores: Tensor) -> Tensor:
    if not scores.is_floating_point():
        return scores
    bits = scores.float().view(torch.int32).long()
    return torch.where(scores.isnan(), _NAN, torch.where(bits < 0, -(bits & _SIZE), bits))


def standing(score: Bounded, position: Tensor) -> Bounded:
    level = _level(score.value)
    value = level << 32 | ~position & 0xFFFFFFFF
    if score.error is None:
        return Bounded(value)
    moves = torch.maximum(*((_level(score.value + side) - level).abs() for side in (score.error, -score.error)))
    return Bounded(value, torch.where(score.error > 0, (moves + 1.0) * 2.0**32, 0.0).double().expand_as(value))


def place(standing: Bounded) -> Bounded:
    is_open = standing.slack.isinf()
    return Bounded((~standing.value.int()).long(), torch.where(is_open, standing.slack, 0.0) if is_open.any() else None)


def ranked(standings: Bounded, live: Tensor, axis: int) -> Bounded:
    """Sorted along an axis, the best first."""
    values, order = torch.where(live, standings.value, LOWEST).sort(axis, descending=True)
    if standings.error is None:
        return Bounded(values)
    errors = torch.where(live, standings.error, 0.0).expand_as(values).gather(axis, order)
    highs, lows = values.double() + errors, values.double() - errors
    beside = errors.new_full((*values.shape[:axis], 1, *values.shape[axis + 1 :]), torch.inf)
    least_ahead = torch.cat([beside, lows.cummin(axis).values], axis).narrow(axis, 0, values.shape[axis])
    most_behind = torch.cat([highs.flip(axis).cummax(axis).values.flip(axis), -beside], axis)
    is_open = (least_ahead < highs) | (most_behind.narrow(axis, 1, values.shape[axis]) > lows)
    return Bounded(values, torch.where(is_open & (values > LOWEST), torch.inf, errors))


def best(standings: Bounded, live: Tensor, axis: int) -> Bounded:
    every = ranked(standings, live, axis)
    return Bounded(every.value.narrow(axis, 0, 1), None if every.error is None else every.error.narrow(axis, 0, 1))
