"""One of two tensor-parallel processes. Usage: shard.py MEETING_FILE SHARD LAYOUT"""

import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import bare

import torch

from block import Block
from checks import check, programs_compiled, programs_used
from opweave.cli import warm

meeting, shard, is_sharded = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fully-sharded"
host = import_module(f"{bare.HOST}_server")
host.start(meeting, shard, shards=2)
torch.set_grad_enabled(False)
torch.manual_seed(0)
block = Block()
full, half, small = (
    block.adapter(16, 2),
    block.adapter(8, 0.5),
    block.adapter(4, 4, parts=["q_proj", "v_proj", "o_proj"]),
)


def started():
    server = host.Server(block, slots=3, rank=16, **{"fully_sharded": True} if is_sharded else {})
    server.select([(full, 1)])
    return server


def serve(server):
    check(server, [(full, 5), (None, 3), (half, 20)])
    check(server, [(half, 1)])
    check(server, [(None, 1), (None, 1)])
    check(server, [(small, 1), (None, 1), (half, 1)])


ahead, server = programs_compiled(started)
used = programs_used(partial(serve, server))
(config := meeting.with_name(f"config-{shard}.json")).write_text(json.dumps(block.config))
warmed, _ = programs_compiled(
    partial(warm.warm, host=bare.HOST, config=config, rank=16, tensor_parallel=2, fully_sharded=is_sharded)
)
assert used <= ahead <= warmed
print(f"shard {shard} is right")
