"""Whole training steps of a Llama, with adapters of rank 16 on every projection and fused AdamW, beside PEFT."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ..integrations.transformers import Adapters, quantize
from . import timing
from .models import allocated, described, random_llama, sharing_weights
from .report import Report

_ON_A_CPU, _CPU_SHARE = (128, 128, 2, 2, 2, 256), 64  # sizes, and how many times fewer tokens
_ROUNDS, _GROUP, _RANK = 5, 128, 16
_OURS, _INT4, _PEFT, _PEFT_AUTOCAST = "opweave", "opweave, int4", "PEFT", "PEFT, autocast"


@dataclass(frozen=True)
class Step:
    adapters: int
    rows: int  # of each adapter
    length: int
    dropout: float = 0
    has_checkpoints: bool = False

    def __str__(self) -> str:
        extras = ", dropout" * bool(self.dropout) + ", checkpoints" * self.has_checkpoints
        return f"{self.adapters} of {self.rows} x {self.length} tokens{extras}"


STEPS = Step(1, 1, 2048), Step(1, 1, 2048, 0.05), Step(1, 4, 2048, has_checkpoints=True), Step(8, 1, 512)


@dataclass(frozen=True)
class _Contender:
    step: Callable[[], None]
    first_gradient: Tensor  # of the last adapter's B on the last q_proj, for one row without dropout or checkpoints
    weights: int  # the base's bytes


@torch.enable_grad()
def whole_steps(device: torch.device, layers: int | None = None, steps: Sequence[Step] = STEPS) -> Report:
    base = random_llama(device, _ON_A_CPU, use_cache=False, **{"num_hidden_layers": layers} if layers else {})
    before = allocated(device)
    quantize(packed := sharing_weights(base.requires_grad_(False)), "int4", group_size=_GROUP)
    bases = {
        _OURS: (base, sum(one.nbytes for one in base.parameters())),
        _INT4: (packed, sum(one.nbytes for one in packed.parameters()) + allocated(device) - before),
    }
    report = Report(f"A training step of {described(base)}, in milliseconds and peak GB")
    for step in steps:
        length = max(2, step.length // _CPU_SHARE) if device.type == "cpu" else step.length
        ids = torch.randint(base.config.vocab_size, (step.adapters, step.rows, length), device=device)
        report.rows.append(_measured(step, bases, ids))
        gc.collect()
    report.notes += [
        f"- Adapters of rank {_RANK} with f32 weights and a slot each, on a bf16 base with random weights.",
        "- PEFT trains them one after another, each with its own optimizer. The speed-up is over its faster way.",
        "- A peak counts the base, the adapters, the optimizer and the step.",
    ]
    report.notes += [f"- On a CPU the rows are {_CPU_SHARE} times shorter."] * (device.type == "cpu")
    report.notes += ["- PEFT was not found, so nothing checks the results."] * (not find_spec("peft"))
    return report


def _measured(step: Step, bases: dict[str, tuple[Any, int]], ids: Tensor) -> dict[str, object]:
    contenders, peaks, device = dict[str, _Contender](), dict[str, float](), ids.device
    with TemporaryDirectory() as temporary:
        makers = {name: partial(_in_opweave, *own) for name, own in bases.items()}
        if find_spec("peft"):
            makers |= {
                name: partial(_in_peft, *bases[_OURS], name == _PEFT_AUTOCAST) for name in (_PEFT, _PEFT_AUTOCAST)
            }
        for name, make in makers.items():
            before = allocated(device)
            contenders[name] = contender = make(step, ids, Path(temporary))
            contender.step()
            if device.type != "cpu":
                torch.accelerator.reset_peak_memory_stats(device)
                contender.step()
                peaks[f"{name}, GB"] = (
                    torch.accelerator.max_memory_allocated(device) - before + contender.weights
                ) / 1e9
    if _PEFT in contenders:
        timing.require_close(_OURS, contenders[_OURS].first_gradient, contenders[_PEFT].first_gradient, 0.2)
    timers = {name: partial(timing.clock_timer, one.step, device) for name, one in contenders.items()}
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    times = {name: time / 1000 for name, time in timing.in_turns(timers, _ROUNDS).items()}
    speed_up = {"Speed-up": min(times[_PEFT], times[_PEFT_AUTOCAST]) / times[_OURS]} if _PEFT in times else {}
    return {"Adapters": str(step), **times, **speed_up, "int4 over bf16": times[_INT4] / times[_OURS], **peaks}


def _in_opweave(base: Any, weights: int, step: Step, ids: Tensor, folder: Path) -> _Contender:
    shared = [*base.parameters(), *(one.packed for one in base.modules() if hasattr(one, "packed"))]
    adapters = Adapters(model := copy.deepcopy(base, {id(one): one for one in shared}), slots=step.adapters, rank=_RANK)
    for name in (names := [f"a{number}" for number in range(step.adapters)]):
        if (folder / name).exists():
            adapters.load(name, folder / name, trainable=True)
        else:
            adapters.create(name, r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear", lora_dropout=step.dropout)
            adapters.save(name, folder / name)
    optimizer = _optimizer(adapters.parameters())

    def backward(rows: Tensor) -> None:
        with adapters.use([name for name in names for _ in range(rows.shape[1])]):
            loss = model(input_ids=rows.flatten(0, 1), labels=rows.flatten(0, 1)).loss
        (loss * step.adapters).backward()

    def whole() -> None:
        backward(ids)
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    backward(ids[:, :1])
    stack = next(one for key, one in model.named_parameters() if names[-1] in key and key.endswith("q_proj/lora_B"))
    gradient = stack.grad[-1].T.cpu()
    optimizer.zero_grad()
    _start_training(model, step)
    return _Contender(whole, gradient, weights)


def _in_peft(base: Any, weights: int, has_autocast: bool, step: Step, ids: Tensor, folder: Path) -> _Contender:
    from peft import PeftModel

    # A model for each spares it the switch between adapters.
    models: list[Any] = [
        PeftModel.from_pretrained(sharing_weights(base), folder / f"a{number}", is_trainable=True)
        for number in range(step.adapters)
    ]
    optimizers = [_optimizer([one for one in model.parameters() if one.requires_grad]) for model in models]

    def backward(model: Any, rows: Tensor) -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=has_autocast):
            loss = model(input_ids=rows, labels=rows).loss
        loss.backward()

    def whole() -> None:
        for model, optimizer, rows in zip(models, optimizers, ids):
            backward(model, rows)
            optimizer.step()
            optimizer.zero_grad()

    backward(last := models[-1].eval(), ids[-1, :1])
    gradient = last.get_base_model().model.layers[-1].self_attn.q_proj.lora_B.default.weight.grad.cpu()
    optimizers[-1].zero_grad()
    for model in models:
        _start_training(model, step)
    return _Contender(whole, gradient, weights)


def _start_training(model: Any, step: Step) -> None:
    model.train()
    if step.has_checkpoints:  # transformers is renaming it
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})


def _optimizer(parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 1e-5, fused=True)
