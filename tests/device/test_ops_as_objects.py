"""An op behaves as a function does: it has any name, pickles, copies and exports. It keeps the globals that it saw."""

import copy
import keyword
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import opweave as ow
from opweave import lora
from opweave.ops.built_in import BUILT_IN
from opweave.testing import evaluate

T, N = ow.Size(runtime=True), ow.Size()
GAIN, SETTINGS = 2.0, SimpleNamespace(gain=2.0)


def gain():
    return GAIN


def amplifier(read):
    @ow.op
    def amplified(y: ow.InOut = ow.f32[T], times: ow.Static = 1):
        for t in ow.span(T):
            y[t] = y[t] * read(times)

    return lambda times: evaluate(amplified, torch.ones(1), times)["y"].value.item()


@pytest.mark.parametrize("read", [lambda times: GAIN * times, lambda times: gain() * times])
def test_a_global_is_read_when_the_op_is_declared(read, monkeypatch):
    amplify = amplifier(read)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    monkeypatch.setitem(globals(), "T", 128)
    assert [amplify(1), amplify(3)] == [2, 6]


def test_ops_made_in_a_loop_keep_their_own_values():
    ops = [amplifier(lambda times: factor * times) for factor in (2.0, 5.0)]
    assert [amplify(3) for amplify in ops] == [6, 15]


def test_a_helper_may_come_after_the_op():
    amplify = amplifier(lambda times: later(times) if times > 1 else 1)

    def later(times):
        return 10 * times

    assert amplify(2) == 20


def test_a_changed_object_is_refused(monkeypatch):
    amplify = amplifier(lambda times: SETTINGS.gain * times if times > 1 else 1)
    assert [amplify(2), amplify(3)] == [4, 6]
    monkeypatch.setattr(SETTINGS, "gain", 5.0)
    with pytest.raises(ow.SpecError, match="reads something that has changed"):
        amplify(4)


def test_every_built_in_op_pickles():
    assert all(pickle.loads(pickle.dumps(op)) is op for op in BUILT_IN.values())
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    run = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(BUILT_IN["linear_int4"]), capture_output=True
    )
    assert run.stdout.split() == [b"linear_int4"]


def test_a_local_op_copies_and_says_why_it_does_not_pickle():
    @ow.op
    def local(y: ow.InOut = ow.f32[T]):
        y[0] = 1

    assert copy.deepcopy([local])[0] is copy.copy(local) is local
    with pytest.raises(pickle.PicklingError, match="has no global name for it"):
        pickle.dumps(local)


def test_any_name_registers_with_torch():
    names = {
        *(f"{word}_" for word in keyword.kwlist),
        *vars(type(torch.ops.opweave)),
        "name",
        "Tensor",
        "<lambda>",
        "2d",
    }
    for name in sorted(names):

        def spec(x: ow.In = ow.f32[T]) -> ow.Out:
            return ow.zeros(ow.f32[T + 1])

        spec.__name__ = name
        assert ow.op(spec)(torch.zeros(3, device="meta")).shape == (4,)


@ow.op
def capped(x: ow.In = ow.f32[T, N]) -> ow.Out:
    ow.require(ow.minimum(T, 100) * N <= 4096)
    return ow.zeros(ow.f32[ow.minimum(T, 100) + ow.where(T > 50, 1, 0), N])


def routed(x, a=torch.zeros(4, 8, 16), b=torch.zeros(4, 8, 8)):
    lora.add_lora(y := x.new_zeros(x.shape[0], 8), x, a, b, lora.route(x[:, 0].long(), 4))
    return y


@pytest.mark.parametrize(("forward", "shapes"), [(routed, [(2, 8), (700, 8)]), (capped, [(2, 16), (101, 16)])])
def test_export_keeps_the_token_count_free(cpu, forward, shapes):
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, x: forward(x)})()
    tokens = torch.export.Dim("T", min=2, max=999)
    exported = torch.export.export(layer, (torch.zeros(5, 16),), dynamic_shapes=({0: tokens},)).module()
    assert [exported(torch.zeros(count, 16)).shape for count in (2, 700)] == shapes
