"""transformers' `Trainer` for `Adapters`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME

from ...errors import ArgumentError
from . import files
from .adapters import Adapters

_COLUMN, _NAMES = "adapter", "adapter_names"  # in an example, and in a batch


class AdapterTrainer(Trainer):
    """Trains all trainable `adapters` together. An example names its own in the column "adapter".

    Without that column, the only trainable adapter takes every row. A checkpoint has a PEFT folder for each adapter.
    """

    def __init__(
        self, model: Any, args: TrainingArguments, *arguments: Any, adapters: Adapters, **keywords: Any
    ) -> None:
        if not isinstance(adapters, Adapters) or adapters._model is not getattr(model, "_orig_mod", model):
            raise ArgumentError("AdapterTrainer: adapters is not the Adapters of this model")
        own = set(adapters.parameters())
        for name in (name for name, one in model.named_parameters() if one.requires_grad and one not in own):
            raise ArgumentError(f"AdapterTrainer: {name} requires a gradient, and a checkpoint holds only adapters")
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # a process may have no row for an adapter
        self.adapters = adapters
        super().__init__(model, args, *arguments, **keywords)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise ArgumentError("AdapterTrainer: DeepSpeed, FSDP and DataParallel are not implemented; use torchrun")
        self.data_collator = _KeepingNames(self.data_collator)

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        using, rest = self._split(inputs)
        with using:
            return super().compute_loss(model, rest, *arguments, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        using, rest = self._split(inputs)
        with using:
            return super().prediction_step(model, rest, *arguments, **keywords)

    def _split(self, inputs: Mapping[str, Any]) -> tuple[AbstractContextManager[None], dict[str, Any]]:
        rest, trainable = dict(inputs), list(self.adapters._masters.adapters)
        if (names := rest.pop(_NAMES, None)) is not None:
            return self.adapters.use(names), rest
        if self.adapters._context.eager.get():
            return nullcontext(), rest
        if len(trainable) != 1:
            raise ArgumentError(f"AdapterTrainer: the examples have no {_COLUMN!r} to choose among {trainable!r:.200}")
        return self.adapters.use(trainable[0]), rest

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: Any = list(dict.fromkeys([*self._signature_columns, _COLUMN]))

    def _clip_grad_norm(self, model: Any) -> Tensor:
        """Each adapter alone, so that one's large gradient does not shrink the others' steps."""
        self.accelerator.unscale_gradients()
        each = map(self.adapters.parameters, self.adapters._masters.adapters)
        norms = [torch.nn.utils.clip_grad_norm_(own, self.args.max_grad_norm).to(self.args.device) for own in each]
        norm: Tensor = torch.stack(norms).norm()
        return norm

    def _folders(self, parent: str) -> dict[str, Path]:
        escaped = {name: quote(name, safe="") for name in self.adapters._masters.adapters}
        return {name: Path(parent, own if own.strip(".") else own.replace(".", "%2E")) for name, own in escaped.items()}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        parent = str(output_dir or self.args.output_dir)
        for name, folder in self._folders(parent).items():
            self.adapters.save(name, folder)
        if self.processing_class is not None:
            self.processing_class.save_pretrained(parent)
        torch.save(self.args, Path(parent, TRAINING_ARGS_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folders = self._folders(resume_from_checkpoint)
        for name in (name for name, folder in folders.items() if not (folder / files.WEIGHTS[0]).is_file()):
            raise ArgumentError(f"AdapterTrainer: {resume_from_checkpoint} has no adapter {name!r}")
        self.adapters._restore(folders)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))


class _KeepingNames:
    """Collators drop strings, or try to pad them."""

    def __init__(self, collate: Callable[..., Any]) -> None:
        self._collate = collate

    def __call__(self, examples: Sequence[Any]) -> Any:
        named = [isinstance(one, Mapping) and _COLUMN in one for one in examples]
        if not any(named):
            return self._collate(examples)
        if not all(named):
            raise ArgumentError(f"AdapterTrainer: only some examples have the column {_COLUMN!r}")
        batch = self._collate([{key: value for key, value in one.items() if key != _COLUMN} for one in examples])
        return {**batch, _NAMES: [one[_COLUMN] for one in examples]}
