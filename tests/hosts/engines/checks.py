"""What must hold for an engine's figures to count."""

import re
from itertools import accumulate, chain, pairwise

import torch

from . import reference
from .process import NO_TABLES, EngineError
from .settings import OURS

_START_LINE = re.compile(r"opweave \S+ runs the LoRA of (\d+) linear layers: (\d+) inside the base product.*")


def start_line(name, case, log):
    """The plug-in's line in an engine's log, once it says what this engine should have done."""
    found = _START_LINE.search(log)
    if name != OURS:
        if found:
            raise EngineError("the plug-in is on, and should be off")
        return None
    if not found:
        raise EngineError("the plug-in took no layer")
    line, linear, fused = found[0], int(found[1]), int(found[2])
    least = case.layers * (2 if case.experts else 4)  # a host may adapt the routers too
    if linear < least or not (fused == 0 if case.is_fp8 else fused >= least):
        raise EngineError(f"the plug-in did not take the linear layers as this case needs: {line}")
    if case.experts and f"It runs {case.layers} of {case.layers} expert layers" not in line:
        raise EngineError(f"the plug-in left expert layers to the host: {line}")
    if NO_TABLES not in log:
        raise EngineError("its worker may have read tuning tables")
    return line


def distances(case, checkpoint, answers):
    """Each engine's mean distances from the reference's logprobs, which one pass over the checkpoint gives for all.

    An engine's answers are batches, and a batch is a list of an adapter, tokens and logprobs. The reference also scores
    the last batch with the wrong adapters, which shows what a fault would look like.
    """
    rows = {name: [*chain(*batches), *_with_wrong_adapters(case, batches[-1])] for name, batches in answers.items()}
    if not rows:
        return {}
    adapters, sequences, logprobs = zip(*chain(*rows.values()))
    errors = (torch.tensor(logprobs) - reference.logprobs(checkpoint, sequences, adapters)).abs()
    shares = errors.split([len(own) for own in rows.values()])
    return {name: _means(share, answers[name], case.load.checked[0]) for name, share in zip(rows, shares)}


def _with_wrong_adapters(case, batch):
    return [(0 if adapter is None else (adapter + 1) % case.load.adapters, *rest) for adapter, *rest in batch]


def _means(errors, batches, prompt):
    ends = [0, *accumulate(map(len, batches))]
    # The prompt's pass also gives the first token of the answer.
    phases = {"prompt": errors[: ends[-1], :prompt], "decode": errors[: ends[-1], prompt:]}
    parts = [phase[start:end].mean() for phase in phases.values() for start, end in pairwise(ends)]
    return {name: phase.mean().item() for name, phase in phases.items()} | {
        "worst batch": torch.stack(parts).max().item(),
        "wrong adapter": errors[ends[-1] :].mean().item(),
    }


def require_near(found):
    if not found["worst batch"] < found["wrong adapter"] / 2:
        raise EngineError(
            f"a batch is {found['worst batch']:.3f} from the reference, "
            f"and the wrong adapter is {found['wrong adapter']:.3f} from it"
        )
