"""A plain product as a user would write it, beside torch's."""

import torch

from .. import DType, In, Out, Size, empty, grid, op, span, sum
from .report import Report
from .timing import median_us, require_close

M, K, N, F = Size(runtime=True), Size(), Size(), DType()


@op
def matmul(a: In = F[M, K], b: In = F[K, N]) -> Out:
    c = empty(F[M, N])
    for m, n in grid(M, N):
        c[m, n] = sum(a[m, k] * b[k, n] for k in span(K))
    return c


def against_torch(device: torch.device) -> Report:
    report, base = (
        Report("A plain bf16 matmul spec, with no tuning table"),
        "cuBLAS" if device.type == "cuda" else "torch",
    )
    for size in (256,) if device.type == "cpu" else (2048, 4096, 8192):
        for layout in ("[K, N]", "[N, K]"):
            lefts, rights = torch.randn(2, 4, size, size, dtype=torch.bfloat16, device=device)
            pairs = list(zip(lefts, rights if layout == "[K, N]" else rights.mT))
            require_close("opweave", matmul(*pairs[0]), pairs[0][0].float() @ pairs[0][1].float())
            work = {
                name: lambda run=run, pairs=pairs: [run(*pair) for pair in pairs]
                for name, run in ((base, torch.mm), ("opweave", matmul))
            }
            times = {name: time / len(pairs) for name, time in median_us(work, device, rounds=15).items()}
            report.rows.append(
                {"Size": size, "b in memory": layout, **times, "Speed-up": times[base] / times["opweave"]}
            )
    return report
