"""`@my_op.backward`."""

import pytest
import torch

import opweave as ow
from differentiated import F, K, N, T, assert_same_gradients, leaves
from helpers import assert_exact
from opweave import In, InOut, SpecError, grid, span


def norm(x: In = F[T, N], gain: In = ow.optional(F[N]), eps: ow.Float = 1e-6):
    y, scale = ow.empty(F[T, N]), ow.temp(ow.f32[T])
    for t in span(T):
        scale[t] = ow.rsqrt(ow.sum(x[t, n] ** 2 for n in span(N)) / N + eps)
        for n in span(N):
            y[t, n] = x[t, n] * scale[t] * (1 if gain is None else gain[n])
    return y


def doubled_gradients(x, gain, scale, y_gradient):
    """Twice the true ones, so that the derived backward cannot pass for it."""
    d_x, d_gain = ow.empty(F[T, N]), ow.empty(ow.f32[N])

    def inner(t, n):
        return 2 * y_gradient[t, n] * (1 if gain is None else gain[n])

    for t, n in grid(T, N):
        mean = ow.sum(inner(t, k) * x[t, k] for k in span(N)) / N
        d_x[t, n] = scale[t] * (inner(t, n) - x[t, n] * mean * scale[t] ** 2)
    for n in span(N):
        d_gain[n] = 2 * ow.sum(y_gradient[t, n] * x[t, n] * scale[t] for t in span(T))
    return {"x": d_x, "gain": d_gain}


def doubled_in_torch(x, gain=None):
    return 2 * torch.nn.functional.rms_norm(x, x.shape[1:], gain, 1e-6)


def test_it_takes_the_place_of_a_derived_one_that_has_run_and_been_compiled(device):
    op, given = ow.op(norm), leaves(device, (7, 20), 20)
    compiled = torch.compile(lambda *given: op(*given), fullgraph=True, backend="aot_eager")
    op(*given), compiled(*given)
    assert op.backward(doubled_gradients) is doubled_gradients
    for call in op, compiled:
        assert_same_gradients(call, doubled_in_torch, given)


def test_it_runs_only_what_the_wanted_gradients_need(evaluated):
    (op := ow.op(norm)).backward(doubled_gradients)
    x, gain = leaves(evaluated, (7, 20), 20)
    assert_same_gradients(op, doubled_in_torch, [x])
    assert_same_gradients(op, doubled_in_torch, [x.detach(), gain])
    spec, _ = op._training.trained(op._spec.sample_statics, ["gain"]).backward()
    assert [tensor.name for tensor in spec.sample_body.tensors] == ["x", "scale", "y_gradient", "d_gain"]


def test_a_written_argument_a_result_without_a_gradient_and_one_that_is_handed_on(evaluated):
    @ow.op
    def stepped(y: InOut = F[T, N], x: In = F[T, N]):
        steps = ow.empty(F[T, N])
        for t, n in grid(T, N):
            steps[t, n] = ow.floor(x[t, n])
            y[t, n] += steps[t, n]
        return steps

    @stepped.backward
    def through_the_floor(y_gradient, steps_gradient):
        d_x = ow.empty(F[T, N])
        for t, n in grid(T, N):
            d_x[t, n] = y_gradient[t, n] + steps_gradient[t, n]
        return {"y": y_gradient, "x": d_x}

    for weight in 0, 4:
        y, x = leaves(evaluated, (3, 4), (3, 4))
        steps = stepped(written := y * 3, x)
        (2 * written + weight * steps if weight else 2 * written).sum().backward()
        assert_exact(torch.stack([y.grad, x.grad]), torch.tensor([6, 2 + weight]).view(2, 1, 1).expand(2, 3, 4))


def of_another_shape(y_gradient):
    return {"x": ow.zeros(F[N, T])}


def writing(x, y_gradient):
    for t, n in grid(T, N):
        x[t, n] = y_gradient[t, n]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda dy: {}, "cannot take dy; it can take x, gain, eps, y, scale, y_gradient"),
        (lambda y_gradient: y_gradient, "returns a dict from the names of arguments"),
        (lambda y_gradient: {"eps": y_gradient}, "norm has no float tensor 'eps' here; it has x, gain"),
        (lambda x: {"x": x}, r"the gradient of x is the tensor x\[T, N\], expected a float tensor that the backward"),
        (lambda: {"x": ow.empty(F[T, N])}, "expected a float tensor that the backward has stored to"),
        (lambda: {"x": ow.zeros(F[T, K])}, r"expected \[T, N\]"),
        (lambda *rest: {}, "takes plain parameters"),
        (of_another_shape, r"expected \[T, N\]\n.*\n +def of_another_shape"),
        (writing, "x is In, so it cannot be written"),
    ],
)
def test_one_that_does_not_fit_is_refused_where_it_is_declared(function, message):
    with pytest.raises(SpecError, match=message):
        (op := ow.op(norm)).backward(function)
    op.backward(doubled_gradients)
    with pytest.raises(SpecError, match="norm already has the backward at line"):
        op.backward(doubled_gradients)


def test_a_gradient_that_it_does_not_give_is_refused_at_the_call():
    (op := ow.op(norm)).backward(lambda y_gradient: {"x": y_gradient})
    with pytest.raises(SpecError, match="gain needs a gradient, and the backward of norm returns none for it"):
        op(*leaves("cpu", (7, 20), 20))


def test_an_op_that_calls_it_does_not_lose_it_silently():
    (inner := ow.op(norm)).backward(doubled_gradients)

    @ow.op
    def outer(x: In = F[T, N]):
        return inner(x)

    with pytest.raises(SpecError, match=r"norm has a backward of its own, so outer needs one too\n.*\n +return inner"):
        outer(*leaves("cpu", (7, 20)))


def test_an_op_through_a_view_keeps_it(evaluated):
    @ow.view(F[N])
    def from_codes(codes: In = ow.i8[N]):
        return lambda n: codes[n] / 4

    op = ow.op(norm)

    @ow.op
    def scaled(x: In = F[T, N], gain: In = F[N]):
        return op(x, gain)

    @scaled.backward
    def without_the_norm(gain, y_gradient):
        d_x = ow.empty(F[T, N])
        for t, n in grid(T, N):
            d_x[t, n] = y_gradient[t, n] * gain[n]
        return {"x": d_x, "gain": ow.zeros(F[N])}

    (x,), codes = leaves(evaluated, (1, 3)), torch.tensor([4, -8, 2], dtype=torch.int8, device=evaluated)
    scaled.with_views("coded", gain=from_codes)(x, codes).sum().backward()
    assert_exact(x.grad, torch.tensor([[1, -2, 0.5]]))
