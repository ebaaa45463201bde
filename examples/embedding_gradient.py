"""An embedding table's gradient, with the same bits every run."""

import opweave as ow

B, T, V, D = ow.Size(runtime=True, example=4), ow.Size(runtime=True), ow.Size(example=32000), ow.Size(example=256)
F = ow.DType()


@ow.op
def embedding_gradient(
    gradient: ow.In = F[B, T, D], tokens: ow.In = ow.index(V, none=-1)[B, T], vocabulary: ow.Int = V
) -> ow.Out:
    """Token -1 is padding."""
    table = ow.zeros(ow.f32[V, D])
    for b, t, d in ow.grid(B, T, D):
        with ow.when(tokens[b, t] >= 0):
            table[tokens[b, t], d] += gradient[b, t, d]
    return table
