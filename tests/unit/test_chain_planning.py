"""Which form of `chain` a spec gets, what runs inside it, and why it is refused."""

import pytest

import opweave as ow
from chains import GIVEN, F, J, K, M, N, banded, listed_keys, scaled_by_token
from opweave.cli import warm
from opweave.codegen.target import TARGETS
from opweave.ir.nodes import evaluate
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES
from opweave.testing import Case
from paged_attention import paged_attention

ATTENTION, H100 = BUILT_IN["cached_attention"], TARGETS["sm_90a"]


def launched(case, arch="sm_90a"):
    arguments = case.arguments("meta")
    kernels, sizes = program_for(case.op, arguments, TARGETS[arch]).sources, bind(case.op._spec, arguments).sizes
    return [kernel.skeleton.name for kernel in kernels if evaluate(kernel.launch.blocks, sizes)]


@pytest.mark.parametrize(
    ("arch", "sizes", "kernels"),
    [
        ("sm_90a", {"B": 1}, ["ChainWarps", "ChainMerge"]),
        ("sm_90a", {"B": 128}, ["ChainWarps"]),
        ("sm_90a", {"B": 128, "C": 32768, "POSITIONS": 32768}, ["ChainWarps", "ChainJoin"]),
        ("sm_90a", {"B": 1, "C": 32768, "POSITIONS": 32768}, ["ChainWarps", "ChainMerge"]),
        ("sm_90a", {"S": 1024}, ["Loops", "ChainWarpgroups"]),
        ("sm_80", {"S": 1024}, ["Loops", "ChainWarps"]),
        ("cpu", {}, ["ChainCpu"]),
    ],
)
def test_decode_rotates_and_appends_inside_and_splits_few_tiles(arch, sizes, kernels):
    assert launched(Case(ATTENTION, **GIVEN, **sizes), arch) == kernels


@pytest.mark.parametrize(
    "case",
    [
        Case(ATTENTION, **GIVEN, interleaved=True),
        Case(paged_attention, Q=3),
        Case(BUILT_IN["paged_attention"], cu_seqlens_q="given"),
        Case(BUILT_IN["append_kv"]),
    ],
    ids=repr,
)
def test_every_access_is_proved_so_a_cpu_call_needs_no_evaluator(case):
    assert not case.op._variants.get(bind(case.op._spec, case.arguments("meta")), H100, NO_OVERRIDES).needs_access_check


def test_query_heads_that_share_keys_are_rows_of_one_tile():
    details = program_for(paged_attention, Case(paged_attention).arguments("meta"), H100).kernels[0].details
    assert details[0].startswith("rows s and h_member,")


@pytest.mark.parametrize(
    ("settings", "skeleton"),
    [
        ({"T": 2048, "B": 4}, "ChainWarpgroups"),
        ({"T": 600, "B": 256}, "ChainWarpgroups"),
        ({"T": 256, "B": 256}, "ChainWarps"),
        ({"T": 2048, "B": 4, "PAGE": 4}, "ChainWarpgroups"),
        ({"T": 2048, "B": 4, "CACHE": "e4m3"}, "ChainWarpgroups"),
    ],
    ids=str,
)
def test_a_sequences_tokens_share_their_pages_and_its_logsumexp_needs_no_kernel(settings, skeleton):
    case = Case(BUILT_IN["paged_attention"], cu_seqlens_q="given", return_lse=True, **settings)
    assert launched(case) == ["ChainWeights", skeleton, "ChainJoin"]
    assert "rows grouped by cu_seqlens_q" in program_for(case.op, case.arguments("meta"), H100).kernels[1].details[0]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("stored", ["bf16", "e4m3"])
def test_a_latent_row_is_copied_once_as_it_is_stored(stored, arch):
    case = Case(BUILT_IN["latent_attention"], CACHE=stored, return_lse=True)
    chain = program_for(case.op, case.arguments("meta"), TARGETS[arch]).sources[0]
    assert chain.constants["VALUES_ARE_KEYS"] and "Pack<Operand, WIDTH> right(" not in chain.hooks


def test_scratch_does_not_grow_with_the_keys():
    def floats(table):
        case = Case(BUILT_IN["paged_attention"], T=64, B=64, TABLE=table)
        sizes, program = bind(case.op._spec, given := case.arguments("meta")).sizes, program_for(case.op, given, H100)
        return sum(evaluate(tensor.shape[0], sizes) for tensor in program.kernels[0].scratch)

    assert floats(2**8) == floats(2**16) < 2**19


@pytest.mark.parametrize(("dtype", "scales_weights"), [("bf16", True), ("f16", False)])
def test_scales_leave_the_codes_unless_a_weight_could_underflow(dtype, scales_weights):
    case = Case(scaled_by_token, F=dtype, CODE="i8", K=64, N=64)
    hooks = program_for(case.op, case.arguments("meta"), H100).sources[0].hooks
    assert f"using Operand = {dtype};" in hooks and "const i8* right_line(" in hooks
    assert ("const i8* value_line(" in hooks) == scales_weights


def test_sequences_with_keys_in_one_list_share_no_tile():
    details = program_for(listed_keys, Case(listed_keys).arguments("meta"), H100).kernels[0].details
    assert details[0].startswith("rows h,") and "batch b" in details[0]


@pytest.mark.parametrize(("use", "kernels"), [("left", 0), ("left and value", 1), ("shared by heads", 1), ("stale", 2)])
def test_a_temp_that_is_only_the_left_operand_is_computed_in_the_chain(use, kernels):
    @ow.op
    def attend(q: ow.InOut = F[M, K], gain: ow.In = F[K], keys: ow.In = F[2, M, K]):
        out, scaled = ow.empty(F[2, M, K]), ow.temp(F[M, K])
        for m, k in ow.grid(M, K):
            scaled[m, k] = q[m, k] * gain[k]
        if use == "stale":
            for k, m in ow.grid(K, M):
                q[M - 1 - m, k] = 0
        for h, m, n in ((h, m, n) for h in (ow.span(2) if use == "shared by heads" else [0]) for m, n in ow.grid(M, K)):
            weights = ow.softmax(lambda j: ow.sum(scaled[m, k] * keys[h, j, k] for k in ow.span(K)), M)
            values = ((p, scaled[j, n] if use == "left and value" else keys[h, j, n]) for j, p in weights)
            out[h, m, n] = ow.sum(ow.cast(F, p) * value for p, value in values)
        return out

    program = program_for(attend, Case(attend, M=4096).arguments("meta"), H100)
    assert [kernel.schedule for kernel in program.kernels].count("loops") == kernels


def test_a_mask_on_the_dots_keeps_the_tensor_cores():
    @ow.op
    def masked(x: ow.In = F[M, K], up: ow.In = F[J, K], down: ow.In = F[J, N]):
        out = ow.empty(F[M, N])
        for m, n in ow.grid(M, N):
            dots = ((j, ow.sum(x[m, k] * up[j, k] for k in ow.span(K))) for j in ow.span(J))
            out[m, n] = ow.sum(ow.where(z > 0, ow.cast(F, z) * down[j, n], 0) for j, z in dots)
        return out

    assert launched(Case(masked, M=10**5)) == ["ChainWarpgroups"]


@ow.op
def squared_weights(q: ow.In = F[M, K], keys: ow.In = F[J, K], values: ow.In = F[J, N]):
    out = ow.empty(F[M, N])
    for m, n in ow.grid(M, N):
        weights = ow.softmax(lambda j: ow.sum(q[m, k] * keys[j, k] for k in ow.span(K)), J)
        out[m, n] = ow.sum(p * p * values[j, n] for j, p in weights)
    return out


def test_a_changed_weight_has_its_maximum_and_its_total_stored_first():
    kernels = program_for(squared_weights, Case(squared_weights, J=2**19).arguments("meta"), H100).kernels
    assert [kernel.schedule for kernel in kernels[:3]] == ["chain"] * 3


def test_a_refusal_says_why():
    (kernel,) = program_for(banded, Case(banded, K=1032).arguments("meta"), H100).kernels
    assert kernel.schedule == "loops" and "1 to 1024 long, and are (1032, 24)" in kernel.refusals["chain"]


def test_warming_meets_every_count_of_tokens():
    absent = dict.fromkeys(("position_ids", "attention_bias", "head_sink"), "absent")
    settings = {**GIVEN, **absent, "Q": 3, "causal": True, "interleaved": False, "smooth_softmax": False}
    warmed = set(warm._sources(ATTENTION, settings, lambda case: [case], H100, NO_OVERRIDES))
    for tokens in (1, 2, 3, 5, 6, 11, 22, 43, 86, 342, 1000):
        assert warmed >= set(
            program_for(ATTENTION, Case(ATTENTION, **settings, S=tokens).arguments("meta"), H100).units
        )


@pytest.mark.parametrize("may_collide", [False, True])
def test_a_store_whose_iterations_may_meet_stays_out_of_the_chain(may_collide):
    """Each block repeats what runs in the chain, so one could read a value that another is about to replace."""

    @ow.op
    def attend(q: ow.In = F[M, K], cache: ow.InOut = F[J, K], at: ow.In = ow.index(J)[M]):
        out = ow.empty(F[M, K])
        for m, k in ow.grid(M, 8):
            cache[at[m] if may_collide else m, k] = q[m, k]
        for m, n in ow.grid(M, K):
            weights = ow.softmax(lambda j: ow.sum(q[m, k] * cache[j, k] for k in ow.span(K)), J)
            out[m, n] = ow.sum(ow.cast(F, p) * cache[j, n] for j, p in weights)
        return out

    first, *_ = program_for(attend, Case(attend, M=4).arguments("meta"), H100).kernels
    assert first.schedule == ("loops" if may_collide else "chain")
