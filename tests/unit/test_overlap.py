"""Where a kernel waits for the one ahead of it, and which of their blocks can share a processor."""

import pytest

import opweave as ow
from opweave.codegen.module import Launch
from opweave.codegen.target import TARGETS
from opweave.ir.nodes import ONE
from opweave.ops.built_in import BUILT_IN
from opweave.planner.carve_outs import carve_outs
from opweave.runtime.op import program_for
from opweave.testing import Case

T, K, N, R = ow.Size(runtime=True, example=20), ow.Size(example=4096), ow.Size(example=4096), ow.Size(example=8)
F, H100 = ow.DType(), TARGETS["sm_90a"]


def kernels(op, target=H100, **settings):
    return program_for(op, Case(op, **settings).arguments("meta"), target).sources


def last_wait(op, target=H100, **settings):
    return kernels(op, target, **settings)[-1].constants["WAIT"].removeprefix("Wait::")


@pytest.mark.parametrize(("feeds_both", "wait"), [(False, "AT_SIDE"), (True, "AT_START")])
def test_a_product_runs_beside_a_stage_that_feeds_only_its_side_sum(feeds_both, wait):
    @ow.op
    def both(x: ow.In = F[T, K], w: ow.In = F[N, K], up: ow.In = F[N, R]):
        doubled, y = ow.temp(F[T, K]), ow.empty(F[T, N])
        for t, k in ow.grid(T, K):
            doubled[t, k] = 2 * x[t, k]
        for t, n in ow.grid(T, N):
            side = ow.sum(doubled[t, r] * up[n, r] for r in ow.span(ow.minimum(R, K)))
            y[t, n] = ow.sum((doubled if feeds_both else x)[t, k] * w[n, k] for k in ow.span(K)) + side
        return y

    assert last_wait(both) == wait


@pytest.mark.parametrize(
    ("is_frozen", "has_gain", "wait"), [(True, False, "AT_ROWS"), (False, False, "AT_START"), (True, True, "AT_START")]
)
def test_only_frozen_tensors_are_read_before_the_kernel_ahead_of_a_call_ends(is_frozen, has_gain, wait):
    weight = ow.frozen(F[N, K]) if is_frozen else F[N, K]

    @ow.op
    def product(x: ow.In = F[T, K], w: ow.In = weight, bias: ow.In = F[N], gain: ow.In = F[1]):
        y = ow.empty(F[T, N])
        for t, n in ow.grid(T, N):
            y[t, n] = ow.sum(x[t, k] * w[n, k] for k in ow.span(K)) * (gain[0] if has_gain else 1) + bias[n]
        return y

    assert last_wait(product) == wait
    assert last_wait(product, TARGETS["sm_80"]) == "AT_START"


def test_a_quantizer_lets_only_a_product_of_frozen_weights_start_at_once():
    quantizer, product = kernels(BUILT_IN["linear_int8"], G=4096, activations="int8")
    assert quantizer.launch.releases_next
    assert not product.launch.releases_next
    assert not any(kernel.launch.releases_next for kernel in kernels(BUILT_IN["mxfp4_linear"]))


@pytest.mark.parametrize(("blocks", "share"), [(100, 1), (132, 1), (256, 2), (384, 3), (900, 7)])
def test_blocks_that_start_early_fill_each_processor_alike(blocks, share):
    ahead, own = Launch(ONE, 256, releases_next=True), Launch(ONE, 128, 5000, resident=8, spreads=True)
    before, chosen = carve_outs([ahead, own], [1, blocks], H100)
    size = next(kib for kib in (64, 100, 132, 164, 196, 228) if kib >= chosen.percent * 2.28) * 1024
    assert size // (chosen.block_bytes + 1024) == share
    assert before.percent == chosen.percent
