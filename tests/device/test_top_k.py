"""`top_k`, `argmax`, `argmin` and `logsumexp`, against a stable sort and torch."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, indices
from opweave import In, Int, span
from opweave.bench.gallery_workload import specs
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.schedules.top_k.config import TopKConfig
from opweave.testing import Case, check

T, E, K = ow.Size(runtime=True), ow.Size(), ow.Size()
ANY_E, ANY_K = ow.Size(runtime=True), ow.Size(runtime=True)
NUMBER = ow.DType(ow.f32, ow.bf16, ow.f16, ow.i32, ow.i64)
router, best_words = specs()["router"], specs()["best_words"]


@ow.op
def of_any_size(x: In = ow.f32[T, ANY_E], k: Int = ANY_K):
    best = ow.empty(ow.i64[T, ANY_K])
    for t in span(T):
        for j, e in ow.top_k(lambda e: x[t, e], ANY_E, k):
            best[t, j] = e
    return best


@ow.op
def extremes(x: In = NUMBER[T, E]):
    highest, lowest = ow.empty(ow.i64[T]), ow.empty(ow.i64[T])
    for t in span(T):
        highest[t], lowest[t] = ow.argmax(lambda e: x[t, e], E), ow.argmin(lambda e: x[t, e], E)
    return highest, lowest


def by_a_stable_sort(x, k):
    return x.cpu().sort(descending=True, stable=True).indices[:, :k]


def awkward_rows(length, device, dtype=torch.float32):
    """With ties, in order, against it, all equal, with NaN and infinities, and with zeros of both signs."""
    x = torch.randn(8, length)
    x[1], x[2], x[3], x[4] = x[1].round(), torch.arange(length), -torch.arange(length), -torch.inf
    x[5, ::3], x[5, 1::7], x[5, -1] = torch.inf, -torch.nan, torch.nan
    x[6] = torch.where(x[6] > 0, 0.0, -0.0)
    return x.to(device, dtype)


@pytest.mark.parametrize(("length", "k"), [(8, 3), (8, 8), (128, 8), (1001, 50), (20_000, 1), (20_000, 300)])
def test_the_best_come_first_and_ties_go_to_the_lower(any_form, length, k):
    x = awkward_rows(length, any_form, torch.bfloat16)
    values, words = best_words(x, k)
    assert_exact(words, by_a_stable_sort(x, k))
    assert_exact(values, x.gather(1, words))


@pytest.mark.parametrize("config", [(32, 32, 1, 1), (32, 32, 4, 4), (128, 128, 2, 2), (64, 64, 4, 64)], ids=str)
def test_blocks_and_parts(gpu_form, config):
    x = awkward_rows(3000, gpu_form)
    with overriding(choice=Choice(0, ((0, TopKConfig(*config)),))):
        assert_exact(best_words(x, 70)[1], by_a_stable_sort(x, 70))


@pytest.mark.parametrize(("length", "k"), [(5, 0), (0, 0), (9, 9), (700, 3), (700, 700)])
def test_sizes_that_only_the_call_knows(any_form, length, k):
    x = torch.randn(3, length, device=any_form).round(decimals=1)
    assert_exact(of_any_size(x, k), by_a_stable_sort(x, k))


@pytest.mark.parametrize(("rows", "k"), [(8, 8), (8, 50), (300, 50), (2, 2048), (1, 5000)])
def test_rows_of_words(cuda, rows, k):
    x = torch.randn(rows, 128256, device=cuda, dtype=torch.bfloat16)
    assert_exact(best_words(x, k)[1], by_a_stable_sort(x, k))
    assert_exact(extremes(x)[0], by_a_stable_sort(x, 1)[:, 0])


@pytest.mark.parametrize(("team", "width", "length"), [(1, 4, 13), (2, 1, 8), (8, 2, 100), (16, 4, 256)])
def test_teams_that_hold_short_rows(gpu_form, team, width, length):
    x = awkward_rows(length, gpu_form)[1:]
    with overriding(choice=Choice(0, ((0, TopKConfig(32, team, width)),))):
        values, words = best_words(x, 7)
    assert_exact(words, by_a_stable_sort(x, 7))
    assert_exact(values, x.gather(1, words))


def test_a_router_with_bad_logits_gives_distinct_experts(any_form):
    logits = torch.tensor([[torch.nan] * 8, [0.5] * 8, [0, 3, 1, 3, -1, 2, 0, 0]], device=any_form)
    weights, experts = router(logits, 3)
    assert experts.tolist() == [[0, 1, 2], [0, 1, 2], [1, 3, 5]]
    torch.testing.assert_close(weights[1:], logits.gather(1, experts)[1:].softmax(1))


def test_no_experts_and_too_many(device):
    logits = torch.randn(4, 8, device=device)
    assert [one.shape for one in router(logits, 0)] == [(4, 0), (4, 0)]
    assert [one.shape for one in router(logits[:0], 2)] == [(0, 2), (0, 2)]
    with pytest.raises(ow.ArgumentError, match=r"top_k\(\) takes a k from 0 to the number of positions, and here .*K"):
        router(logits, 9)


def test_a_length_from_the_data_ends_the_loop(any_form):
    @ow.op
    def within(x: In = ow.f32[T, E], length: In = ow.extent(E)[T]):
        total = ow.empty(ow.f32[T])
        for t in span(T):
            total[t] = ow.sum((j + 1) * x[t, e] for j, e in ow.top_k(lambda e: x[t, e], length[t], 2))
        return total

    x = torch.tensor([[1.0, 5, 3, 9]] * 4, device=any_form)
    assert within(x, indices([0, 1, 3, 4], any_form)).tolist() == [0, 1, 11, 19]


def test_the_scores_may_be_a_product_and_its_softmax(any_form):
    @ow.op
    def gate(x: In = ow.f32[T, K], w: In = ow.f32[E, K]):
        chosen = ow.zeros(ow.f32[T, E])
        for t in span(T):

            def share(e):
                def logit(at):
                    return ow.sum(x[t, k] * w[at, k] for k in span(K))

                return ow.exp(logit(e) - ow.logsumexp(logit(at) for at in span(E)))

            for _, e in ow.top_k(share, E, 2):
                chosen[t, e] = share(e)
        return chosen

    x, w = torch.randn(5, 32, device=any_form), torch.randn(20, 32, device=any_form) / 4
    shares = (x.double() @ w.double().T).softmax(1)
    wanted = torch.zeros_like(shares).scatter(1, shares.topk(2).indices, shares.topk(2).values)
    torch.testing.assert_close(gate(x, w), wanted.float())
    check(gate, x, w)


@pytest.mark.parametrize("length", [1, 8, 136, 4001])
def test_argmax_and_argmin_are_torchs(any_form, length):
    x = awkward_rows(length, any_form, torch.float16)
    highest, lowest = extremes(x)
    assert_exact(highest, x.cpu().float().argmax(1))
    assert_exact(lowest, x.cpu().float().argmin(1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_at_the_ends_of_their_types(any_form, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([[high - 1, high, low, high, low], [low] * 5], dtype=dtype, device=any_form)
    assert [one.tolist() for one in extremes(x)] == [[1, 0], [2, 0]]


def test_the_best_of_nothing_is_at_minus_one(device):
    assert [one.tolist() for one in extremes(torch.zeros(2, 0, device=device))] == [[-1, -1], [-1, -1]]


def test_logsumexp(any_form):
    @ow.op
    def logsumexp(x: In = ow.f32[T, E]):
        y = ow.empty(ow.f32[T])
        for t in span(T):
            y[t] = ow.logsumexp(x[t, e] for e in span(E))
        return y

    x = awkward_rows(5000, any_form)
    x[7, 9] = torch.inf
    torch.testing.assert_close(logsumexp(x), x.logsumexp(1), equal_nan=True)
    assert logsumexp(x[:1, :0]).tolist() == [-torch.inf]


def test_the_evaluator_leaves_open_only_what_a_rounding_could_change(cpu):
    @ow.op
    def best(x: In = ow.f32[T, E]):
        places = ow.empty(ow.i64[T, 3])
        for t in span(T):
            places[t, 2] = ow.argmax(lambda e: ow.exp(x[t, e]), E)
            for j, e in ow.top_k(lambda e: ow.exp(x[t, e]), E, 2):
                places[t, j] = e
        return places

    (expected,) = ow.testing.evaluate(best, torch.tensor([[1, 3, 2], [1, 3, 1 + 1e-7], [1, 0, 1 + 1e-7]])).values()
    assert expected.value[0].tolist() == [1, 2, 1]
    assert expected.bound.isinf().tolist() == [[False] * 3, [False, True, False], [True] * 3]


def test_sampling_follows_the_cut_distribution(any_form):
    logits = torch.tensor([0.1, 0.4, 0.02, 0.3, 0.18]).log().expand(200, 5).contiguous().to(any_form)
    uniform = (torch.arange(200, device=any_form) + 0.5) / 200
    assert specs()["sample"](logits, uniform, 4, 0.7).bincount(minlength=5).tolist() == [0, 114, 0, 86, 0]
    check(specs()["sample"], *Case(specs()["sample"], T=3, V=300, K=20).arguments(any_form))
