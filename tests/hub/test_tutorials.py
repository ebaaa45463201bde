"""The tutorials with their real model print what their pages show."""

import pytest
import torch

from tutorials import follow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_adapters_are_trained_and_then_served(cpu, capsys):
    follow("train-adapters", cpu, capsys)
    follow("serve-adapters", cpu, capsys)
