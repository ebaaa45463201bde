"""Runs LoRA layers through vLLM's torch.compile and its cache. Usage: vllm_compiled.py MEETING_FILE"""

import inspect
import json
import operator
import sys
from unittest.mock import MagicMock

import bare

import torch
from torch import nn
from torch.fx.passes import split_module as splitting
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode, VllmConfig, set_current_vllm_config

import vllm_server
from block import Block, assert_right, rows_of
from opweave.runtime.op import Op


@support_torch_compile
class Model(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, layers: list):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x)[0] for layer in self.layers], 1)


def split_into_tuples(*arguments, tuple_return, split=splitting.split_module, **keywords):
    """Older torch lacks `tuple_return`. This graph is one piece with one result."""
    whole = split(*arguments, **keywords)
    (piece,), last = whole.children(), whole.graph.output_node()
    inner = piece.graph.output_node()
    inner.args = (inner.args,)
    with whole.graph.inserting_before(last):
        (call,) = last.all_input_nodes
        last.replace_input_with(call, whole.graph.call_function(operator.getitem, (call, 0)))
    for module in (piece, whole):
        module.recompile()
    return whole


if "tuple_return" not in inspect.signature(splitting.split_module).parameters:
    splitting.split_module = split_into_tuples
vllm_server.start(sys.argv[1])
torch.ops._C = MagicMock()  # its graph passes name its compiled ops, none of which is in this graph
torch.set_grad_enabled(False)
settings = CompilationConfig(
    mode=CompilationMode.VLLM_COMPILE, cudagraph_mode=CUDAGraphMode.NONE, custom_ops=["none"], compile_sizes=[]
)
config, block = VllmConfig(compilation_config=settings), Block()
plain = vllm_server.Server(block, slots=2, rank=16, config=config)
quantized = vllm_server.Server(block, slots=2, rank=16, config=config, quantized=True)
sharded = vllm_server.Server(block, slots=2, rank=16, config=config, fully_sharded=True)
chosen = [(plain, "qkv_proj"), (quantized, "gate_up_proj"), (sharded, "o_proj")]
with set_current_vllm_config(config):
    model = Model(vllm_config=config, layers=[server.layers[0][name] for server, name in chosen])

first, second = block.adapter(16, 2), block.adapter(8, 0.5)
ours, run = set(), Op._run
Op._run = lambda op, *arguments, **keywords: ours.add(op.__name__) or run(op, *arguments, **keywords)


def check(requests):
    for server, _ in chosen:
        server.select(requests)
    x = block.inputs("qkv_proj", len(adapters := rows_of(requests)))
    with plain.running(), set_current_vllm_config(config):
        assert_right(model(x), torch.cat([block.expected(name, x, adapters) for _, name in chosen], 1))


check([(None, 8)])  # traced without adapters, which must not be frozen
with torch.profiler.profile() as profile:
    check([(first, 5), (None, 2), (second, 20)])
    check([(second, 1)])
names = {event.name for event in profile.events()}
report = {
    "ours": sorted(ours - {"route_rows"}),
    "the host's": "_lora_shrink_kernel" in names if bare.ON_GPU else None,
    "from the cache": compilation_counter.num_aot_artifacts_loaded > 0,
}
print("report", json.dumps(report))
