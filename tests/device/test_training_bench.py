"""The benchmark of training steps, at toy sizes."""

import pytest
import torch

from opweave.bench.training_steps import Step, whole_steps


@pytest.mark.slow
def test_a_step_is_checked_against_peft_and_timed(cpu):
    with torch.no_grad():
        (row,) = whole_steps(torch.device(cpu), 1, [Step(2, 2, 256, has_checkpoints=True)]).rows
    assert row["Speed-up"] == min(row["PEFT"], row["PEFT, autocast"]) / row["opweave"]
    assert row["int4 over bf16"] == row["opweave, int4"] / row["opweave"]
