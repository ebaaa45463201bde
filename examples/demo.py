"""opweave's main job: a spec becomes a kernel, and runs a batch of mixed adapters at Llama-3-8B's shapes."""

import inspect
import time
from collections.abc import Callable

import torch
from torch import Tensor

from opweave import lora
from opweave.ops import lora as specs

TOKENS, ADAPTERS, RANK = 32, 8, 16
PROJECTIONS = {
    "qkv": (4096, (4096, 1024, 1024)),
    "o": (4096, (4096,)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
device = device if device.type in ("cuda", "xpu") else torch.device("cpu")


def torch_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, groups: list[Tensor], slices: tuple[int, ...]) -> None:
    for slot, rows in enumerate(groups):
        pairs = zip((x[rows] @ a[slot].T).split(RANK, 1), b[slot].split(list(slices)))
        y.index_add_(0, rows, torch.cat([h @ weights.T for h, weights in pairs], 1))


def seconds(work: Callable[[], None], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / calls


def run_projection(name: str, width: int, slices: tuple[int, ...], indices: Tensor, plan: lora.Plan) -> None:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).mul_(shape[-1] ** -0.5).bfloat16()

    x, a, b = random(TOKENS, width), random(ADAPTERS, len(slices) * RANK, width), random(ADAPTERS, sum(slices), RANK)
    groups = [(indices == slot).nonzero().flatten() for slot in range(ADAPTERS)]
    ours, theirs, exact = (x.new_zeros(TOKENS, sum(slices), dtype=dtype) for dtype in (x.dtype, x.dtype, torch.float32))
    contenders = (
        lambda: lora.add_lora(ours, x, a, b, plan, slices=slices),
        lambda: torch_lora(theirs, x, a, b, groups, slices),
    )
    first, _ = (seconds(work, 1) for work in contenders)
    torch_lora(exact, x.float(), a.float(), b.float(), groups, slices)
    errors = [float((y - exact).norm() / exact.norm()) for y in (ours, theirs)]
    times = [min(seconds(work, 10) for _ in range(3)) * 1e6 for work in contenders]
    print(
        f"{name:>10} {first:9.2f} s {errors[0]:14.1e} {errors[1]:12.1e} "
        f"{times[0]:8.0f} us {times[1]:8.0f} us {times[1] / times[0]:8.1f}x"
    )


def main() -> None:
    print(f"The spec:\n\n{inspect.getsource(specs.add_lora._spec.functions[0])}")
    print(f"{TOKENS} tokens, {ADAPTERS} adapters of rank {RANK} and some rows with none, in bf16.")
    print(f"The first call generates, compiles and loads {'CUDA' if device.type == 'cuda' else 'SYCL'} for {device}.")
    print("Errors are relative to f32. Times are of eager calls, beside a torch loop over the adapters.\n")
    print("projection  first call  opweave error  torch error     opweave       torch  speed-up")
    torch.manual_seed(0)
    indices = torch.randperm(TOKENS, device=device) % (ADAPTERS + 1) - 1
    plan = lora.route(indices, ADAPTERS)
    for name, (width, slices) in PROJECTIONS.items():
        run_projection(name, width, slices, indices, plan)
    print("\nRead the kernel with `.venv/bin/opweave gen add_lora`; `explain` shows its plan.")


if __name__ == "__main__":
    main()
