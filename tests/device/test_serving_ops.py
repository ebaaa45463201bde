"""The opaque ops that a server's compiled graphs hold. They need no host."""

from types import SimpleNamespace

import torch

from opweave import lora
from opweave.integrations.serving.batch import Batch
from opweave.integrations.serving.projection import Pool, Projection
from opweave.integrations.vllm.halves import Halves


def test_each_op_takes_its_data_first_and_its_handle_last(device):
    """Inductor takes an op's device from its first tensor, and a handle is on the CPU."""
    shapes = (4, 64), (32, 64), (2, 1, 16, 64), (2, 1, 32, 16)
    x, weight, a, b = (torch.randint(-2, 3, shape, device=device).float() for shape in shapes)
    slots, batch = torch.tensor([1, 0, 0, 1], device=device), Batch(is_invariant=False)
    batch.follow(lora.route(slots, 2))
    pool = Pool((a,), (b,), (32,), torch.full((2, 1), 16, dtype=torch.int32, device=device))
    projection, halves = Projection(SimpleNamespace(weight=weight), pool, batch, is_fused=True), Halves(None, batch)
    tensors_by_op = {}

    def recording(graph, _):
        for node in graph.graph.nodes:
            if "opweave_serving" in str(node.target):
                tensors_by_op[node.target] = [one.meta["example_value"] for one in node.all_input_nodes]
        return graph

    @torch.compile(backend=recording, fullgraph=True)
    def layer(x):
        y = projection.linear(x, None)
        projection.add(y, x)
        halves.add_lora_linear(y, x, pool.a, pool.b, 1.0, pool.slices)
        return y

    term = torch.einsum("tk,trk,tnr->tn", x, a[slots, 0], b[slots, 0])
    assert torch.equal(layer(x), x @ weight.T + 3 * term)
    ends = [(tensors[0].dtype, tensors[0].device.type, tensors[-1].dtype) for tensors in tensors_by_op.values()]
    assert ends == [(torch.float32, device, torch.int64)] * 4
