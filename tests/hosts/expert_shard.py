"""One of two processes that share an expert layer. Usage: expert_shard.py MEETING_FILE SHARD LAYOUT"""

import sys
from importlib import import_module
from pathlib import Path

import bare

import torch

from block import Block
from checks import check_experts, compiling_lazily
from mixture import Mixture

meeting, shard, splits_experts = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "whole experts"
host = import_module(f"{bare.HOST}_server")
host.start(meeting, shard, shards=2, splits_experts=splits_experts)
torch.set_grad_enabled(False)
torch.manual_seed(0)
mixture = Mixture(has_bias=True, routed_scale=2.5, splits_experts=splits_experts)
with compiling_lazily():
    server = host.Server(Block(), slots=3, rank=16, mixture=mixture)
    check_experts(server, [(mixture.adapter(16, 2), 3), (None, 2), (mixture.adapter(4), 3)])
print(f"shard {shard} is right")
