"""`AdapterTrainer`, and DistributedDataParallel. Run as a script, this is one of two processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from adapting import prompts, tiny
from helpers import ROOT
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, AdapterTrainer
from training import SQUARE, row_losses, taken_gradients, trainable_in_peft

NAMES = ["a", "b", None, "a", "a", None]  # the second process has no row for b, and neither has one for c


def with_adapters(device="cpu", names=SQUARE, **fields):
    adapters = Adapters(model := tiny(device=device))
    for name in names:
        adapters.create(name, init_lora_weights=False, **SQUARE[name] | fields)
    return model, adapters


def examples(names=NAMES):
    return [{"input_ids": ids, "labels": ids, "adapter": name} for name, ids in zip(names, prompts(len(names)))]


def arguments(folder, device, **changes):
    plain = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": device == "cpu"}
    steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3, "learning_rate": 0.01}
    return transformers.TrainingArguments(str(folder), **plain | steps | changes)


def test_each_adapter_is_clipped_and_stepped_as_peft_alone(device, tmp_path):
    """With SGD and a low limit, the length of a step is the limit's, whatever the loss is divided by."""
    model, adapters = with_adapters(device)
    options = {"optim": "sgd", "max_grad_norm": 0.01, "learning_rate": 10.0, "per_device_train_batch_size": 6}
    for name in SQUARE:
        adapters.save(name, tmp_path / name)
    AdapterTrainer(model, arguments(tmp_path, device, **options), train_dataset=examples(), adapters=adapters).train()
    for name in "ab":
        theirs = trainable_in_peft(model, tmp_path / name)
        own = [{"input_ids": one["labels"], "labels": one["labels"]} for one in examples() if one["adapter"] == name]
        transformers.Trainer(theirs, arguments(tmp_path / "peft", device, **options), train_dataset=own).train()
        ours = trainable_in_peft(model, tmp_path / "checkpoint-4" / name)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def test_a_resumed_run_ends_as_the_whole_one(device, tmp_path):
    def trained(**resume):
        model, adapters = with_adapters(device, lora_dropout=0.2)
        evaluation = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        args = arguments(tmp_path, device, gradient_checkpointing=True, weight_decay=0.1, **evaluation)
        trainer = AdapterTrainer(model, args, train_dataset=examples(), eval_dataset=examples(), adapters=adapters)
        first = trainer.evaluate()["eval_loss"]
        trainer.train(**resume)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric) != first
        return adapters.parameters()

    whole = trained()
    assert not list(tmp_path.rglob("model.safetensors"))
    torch.testing.assert_close(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole, rtol=0, atol=0)

    model, adapters = with_adapters(device, lora_alpha=1)
    trainer = AdapterTrainer(model, arguments(tmp_path, device), train_dataset=examples(), adapters=adapters)
    with pytest.raises(ArgumentError, match="other layers, ranks or scales than 'a'"):
        trainer.train(resume_from_checkpoint=True)


def test_examples_need_no_name_for_a_single_adapter(device, tmp_path):
    model, adapters = with_adapters(device)
    rows, args = [{"input_ids": ids, "labels": ids} for ids in prompts(3)], arguments(tmp_path, device)
    trainer = AdapterTrainer(model, args, eval_dataset=rows, adapters=adapters)
    with pytest.raises(ArgumentError, match=r"no 'adapter' to choose among \['a', 'b', 'c'\]"):
        trainer.evaluate()
    with adapters.use("b"), torch.no_grad():
        expected = pytest.approx(row_losses(model, prompts(3, device)).mean().item(), rel=1e-5)
        assert trainer.evaluate()["eval_loss"] == expected
    for name in "ac":
        adapters.unload(name)
    assert trainer.evaluate()["eval_loss"] == expected
    model.lm_head.requires_grad_()
    with pytest.raises(ArgumentError, match=r"lm_head\.weight requires a gradient"):
        AdapterTrainer(model, args, adapters=adapters)


def gradients_of_a_share(rank, processes):
    model, adapters = with_adapters()
    wrapped = DistributedDataParallel(model, find_unused_parameters=True) if processes > 1 else model
    rows, found = slice(rank * 6 // processes, (rank + 1) * 6 // processes), []
    only_the_first = ["a", "b", "a", None, None, None]
    for names, is_reentrant in (
        (only_the_first, None),
        (NAMES, None),
        (NAMES, False),
        (only_the_first, True),
        (NAMES, True),
    ):
        if is_reentrant is not None:
            model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        with adapters.use(names[rows]):
            loss = row_losses(wrapped, prompts(6)[rows]).mean()
        loss.backward()
        found.append(taken_gradients(adapters))
    return found


def trained_on_a_share(folder, processes):
    model, adapters = with_adapters()
    options = {"per_device_train_batch_size": 6 // processes, "gradient_checkpointing": True, "optim": "sgd"}
    args = arguments(folder, "cpu", **options, **{"ddp_backend": "gloo"} if processes > 1 else {})
    rows = examples(["a", "a", "b", "a", "a", "a"])
    AdapterTrainer(model, args, train_dataset=rows, adapters=adapters).train()
    return adapters.parameters()


@pytest.mark.slow
def test_two_processes_give_the_gradients_of_one(cpu, tmp_path):
    expected = gradients_of_a_share(0, 1), trained_on_a_share(tmp_path / "one", 1)
    assert expected[0][0][0].any() and expected[0][0][-1] is None
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    shared = os.environ | {"PYTHONPATH": paths, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), rank) for rank in "01"]
    processes = [subprocess.Popen([sys.executable, __file__, tmp_path], env=own) for own in ranks]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), expected)
    assert (tmp_path / "two/checkpoint-4/b/adapter_model.safetensors").is_file()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    torch.save((gradients_of_a_share(rank, 2), trained_on_a_share(folder / "two", 2)), folder / str(rank))
    torch.distributed.destroy_process_group()
