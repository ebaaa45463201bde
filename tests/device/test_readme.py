import re

import torch

from helpers import ROOT, assert_exact, integers


def test_the_readmes_code_runs(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    names = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()):
        exec(block, names)
    assert names["y"].device.type == device
    assert names["y"].std() > 10  # it started at 1

    x, w = integers(3, 16, device=device), integers(2, 8, 16, device=device)
    assert_exact(names["experts"](x, w, torch.ones(3, dtype=torch.int64, device=device)), x @ w[1].T)
