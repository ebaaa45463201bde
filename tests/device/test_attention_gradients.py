"""The derived backward of attention in many spellings, beside torch's autograd in float64."""

import re
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from math import prod
from unittest import mock

import pytest
import torch

from attentive import SPELLINGS, Sizes
from opweave.analysis.bounds import Facts
from opweave.analysis.pattern import NoMatch
from opweave.attention import attention
from opweave.bench import training_attention
from opweave.codegen.target import TARGETS
from opweave.gradients.ranges import narrowed
from opweave.ir import nodes
from opweave.ir.nodes import Symbol
from opweave.ir.program import Loop
from opweave.lang.values import Value, apply
from opweave.ops.plain_attention import dense_attention
from opweave.runtime import nvrtc
from opweave.runtime.binding import bind
from opweave.runtime.op import Op, program_for
from opweave.runtime.training import Training
from opweave.schedules.chain.warpgroups import ChainWarpgroups, ChainWarpgroupsConfig
from products import named

pytestmark = pytest.mark.filterwarnings("ignore::opweave.SlowKernelWarning")
LONG = Sizes(3, 333, 421, 2, 3, 128, 64, device="cuda")  # several tiles and slabs, and a short one of each
LLAMA = Sizes(2, 2048, 3000, 8, 4, 128, 128, device="meta")
ON_A_CPU = (  # each takes seconds to compile
    "causal", "biased", "packed", "every option", "widest window", "spelled", "gated chunks", "forgetting",
    "by distance",
)  # fmt: skip


def learned(given):
    return [one for one in given if isinstance(one, torch.Tensor) and one.requires_grad]


def assert_right(name, sizes, most_error=1e-2):
    spelling = SPELLINGS[name]
    given = spelling.arguments(sizes)
    exact = [
        one.detach().double().requires_grad_(one.requires_grad)
        if torch.is_tensor(one) and one.is_floating_point()
        else one
        for one in given
    ]
    ours, theirs = (
        one if isinstance(one, tuple) else (one,) for one in (spelling.ours(*given), spelling.in_torch(*exact))
    )
    upstream = [torch.randn_like(one) for one in ours]
    got = torch.autograd.grad(ours, learned(given), upstream)
    expected = torch.autograd.grad(theirs, learned(exact), [one.double() for one in upstream])
    for one, other in zip((*ours, *got), (*theirs, *expected), strict=True):
        assert one.shape == other.shape and (one - other).norm() <= most_error * other.norm()


def sizes_on(device):
    return LONG if device == "cuda" else Sizes()


def slow_but_for(*quick, among=SPELLINGS):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in among]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gets_torchs_gradients_on_cuda(cuda, name):
    assert_right(name, LONG)


@pytest.mark.parametrize("name", slow_but_for("causal", "biased", "packed", among=ON_A_CPU))
def test_a_spelling_gets_torchs_gradients_on_a_cpu(cpu, name):
    assert_right(name, Sizes())


@pytest.mark.parametrize("depth", [64, 96, 256])
def test_other_head_sizes(cuda, depth):
    assert_right("causal", replace(LONG, depth=depth))


def test_more_queries_than_keys_leave_the_first_without_any(device):
    assert_right(
        "last tokens", replace(sizes_on(device), keys=sizes_on(device).queries // 2, columns=sizes_on(device).depth)
    )


def test_on_warps(gpu_form):
    def on_warps(*_, forced):
        raise NoMatch("the test is of the other form")

    with mock.patch.object(ChainWarpgroups, "match", on_warps), replanned():
        assert_right("causal", sizes_on(gpu_form))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "most_error"),
    [
        ("crossed", {"depth": 72, "columns": 40, "dtype": torch.float16}, 1e-3),
        ("memory", {"dtype": torch.float32}, 1e-5),
    ],
    ids=str,
)
def test_other_sizes_and_dtypes_in_the_gpu_forms(gpu_form, name, changes, most_error):
    assert_right(name, replace(sizes_on(gpu_form), **changes), most_error)


@contextmanager
def replanned():
    """Ops keep their plans, and those of other tests must not serve here, nor these there."""
    with mock.patch.multiple(dense_attention, _training=Training(dense_attention, Op), _layouts={}):
        yield


@pytest.mark.parametrize(
    "config",
    [
        ChainWarpgroupsConfig(128, 2, 1, False, 2, False),
        ChainWarpgroupsConfig(64, 2, 2, True, 2, True),
        ChainWarpgroupsConfig(64, 3, 1, True, 3, False),
    ],
    ids=named,
)
def test_warpgroup_configs(few_processors, config):
    usual = ChainWarpgroups.plausible

    def plausible(form, problem):
        assert problem.pattern.is_softmax or form.fits(problem, config)
        return usual(form, problem) if problem.pattern.is_softmax else [config]

    with mock.patch.object(ChainWarpgroups, "plausible", plausible), replanned():
        assert_right("causal", LONG)


@pytest.mark.slow
def test_few_keys(device):
    q, k, v = (3 * torch.randn(1, count, 2, 64, dtype=torch.float16, device=device) for count in (5, 1, 1))
    out = attention(q.requires_grad_(), k, v, causal=True)
    (gradient,) = torch.autograd.grad(out, q, torch.randn_like(out))
    assert not gradient[:, :4].any() and gradient.abs().max() < 1e-4


def test_every_run_gives_the_same_bits(device):
    given = sizes_on(device).own()
    out = attention(*given, causal=True)
    upstream = torch.randn_like(out)
    first, second = (torch.autograd.grad(out, given, upstream, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def planned(name, sizes):
    """The forward's program and the backward's for sm_90a, each with the bytes of all that it writes."""
    spelling, calls = SPELLINGS[name], []
    given, dispatch = spelling.arguments(sizes), Op._dispatch
    with mock.patch.object(Op, "_dispatch", lambda *call: calls.append(call) or dispatch(*call)), torch.no_grad():
        spelling.ours(*given)
    op, arguments = calls[-1]
    binding, by_name = (
        bind(op._spec, arguments),
        {one.name: value for one, value in zip(op._spec.parameters, arguments)},
    )
    trained = op._training.trained(binding.statics, [name for name, value in by_name.items() if learned([value])])
    spec, backward = trained.backward()

    def empty(kind):
        return torch.empty(binding.shape(kind.shape), dtype=binding.dtype(kind.dtype).torch, device="meta")

    more = [by_name[one.name] if one.name in by_name else empty(one.type) for one in spec.parameters]
    for each, taken in ((trained.forward, arguments), (backward, more)):
        program, own = program_for(each, taken, TARGETS["sm_90a"]), bind(each._spec, taken)
        written = [one for one in program.arguments.tensors if one.role in ("temp", "out")]
        yield program, sum(prod(own.shape(one.shape)) * one.element.size for one in written)


@pytest.mark.parametrize("name", slow_but_for("packed", "spelled"))
def test_products_run_on_warpgroups_and_memory_is_linear_in_the_length(name):
    short, long = ([*planned(name, replace(LLAMA, queries=count, keys=count))] for count in (8192, 32768))
    for (program, short_bytes), (_, long_bytes) in zip(short, long):
        for kernel in program.kernels:
            is_on_warpgroups = kernel.schedule == "chain" and getattr(kernel.config, "FORM", "") != "chain_warps"
            is_a_tables = kernel.stages[0].written[0].name == "d_tables"  # which no chain takes
            assert is_on_warpgroups or is_a_tables or not any(has_products_of_pairs(stage) for stage in kernel.stages)
        assert long_bytes <= 4 * short_bytes


def has_products_of_pairs(stage):
    nested = (inner for outer in nodes.find("reduce", *stage.inputs) for inner in nodes.find("reduce", outer.args[2]))
    return any(inner.args[1] is nodes.const(LLAMA.depth) for inner in nested)


@pytest.mark.slow
def test_cuda_compiles_without_spills():
    _, (program, _) = planned("causal", LLAMA)
    report = nvrtc.build(program.source(), "sm_90a")[1]
    assert "serialized" not in report and max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 96


TESTS = {
    "causal": lambda s, j, n: j <= s,
    "a window": lambda s, j, n: apply("max", s - n + 1, j * 0) <= j,
    "a prefix": lambda s, j, n: j < apply("max", s + 1, n),
    "a limit": lambda s, j, n: apply("min", s, n) <= j,
    "twice as many": lambda s, j, n: 2 * s - 3 < j,
    "the same chunk": lambda s, j, n: s // 4 == j // 4,
    "from the chunk's start": lambda s, j, n: s - s % n <= j,
    "to the chunk's end": lambda s, j, n: j < (s // n + 1) * n,
}


@pytest.mark.parametrize("name", TESTS)
def test_a_test_of_rows_becomes_their_bounds(name):
    row, key, count = nodes.var("s"), nodes.var("j"), nodes.size(Symbol("n"))
    rows, keys = Loop(row, nodes.const(11)), Loop(key, nodes.const(13))
    test = TESTS[name](*map(Value, (row, key, count)))._node
    first, last, left = narrowed(rows, [test], Facts().within(keys, rows))
    for s, j, n in product(range(11), range(13), (0, 1, 3, 5)):
        holds, low, high, *others = (
            nodes.evaluate(one, {row.payload: s, key.payload: j, count.payload: n})
            for one in (test, first, last, *left)
        )
        assert holds == (low <= s < high and all(others))
    assert not any(row in one.free for one in left)


@pytest.mark.slow
def test_the_benchmarks_check_what_they_time(hopper):
    reports = (run(torch.device(hopper)) for run in (training_attention.against_cudnn, training_attention.variants))
    assert all(row["opweave"] > row["opweave forward"] for report in reports for row in report.rows)
