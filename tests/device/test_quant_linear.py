"""`quant.linear` and `lora_linear` on every scheme, beside float64 products of the weights' known values."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, every_option, integers, linear_inputs, lora_linear_oracle
from nf4_linear import nf4_linear
from opweave import lora, quant
from opweave.quant import QuantWeight
from quantized import assert_rounded, fp8, known_weight, nf4, packed, powers

KINDS = ["int2", "int4", "int4 act-order", "int8", "int8 rows", "fp8 rows", "fp8 blocks", "mxfp4", "nvfp4", "nf4"]


@pytest.mark.parametrize("kind", KINDS)
def test_linear(any_form, kind):
    (w, dense), x, bias = known_weight(kind, any_form), integers(2, 3, 256), integers(96)
    y = quant.linear(x.to(any_form), w, bias.to(any_form))
    assert_rounded(y, x.double() @ dense.T + bias)


@pytest.mark.parametrize("rows", [1, 8, 16, 64, 200, 1500])
@pytest.mark.parametrize("kind", KINDS)
def test_linear_on_every_bucket(cuda, kind, rows):
    (w, dense), x = (
        known_weight(kind, cuda, 1024, 1184),
        integers(rows, 1024, dtype=[torch.bfloat16, torch.half][rows % 16 > 0]),
    )
    assert_rounded(quant.linear(x.to(cuda), w), x.double() @ dense.T)


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize(("scheme", "activations"), [("int4", None), ("int8", "int8")])
def test_a_graph_of_chained_products_reads_only_its_weights_early(cuda, scheme, activations, rows):
    weights = [QuantWeight.quantize(torch.randn(2048, 2048, device=cuda) / 45, scheme) for _ in range(12)]
    x = torch.randn(rows, 2048, device=cuda).bfloat16()

    def forward(after_each=lambda: None):
        y = x
        for w in weights:
            y = quant.linear(y, w, y[0], activations=activations)
            after_each()
        return y

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert replayed.isfinite().all()
        assert torch.equal(replayed, forward(torch.cuda.synchronize))


@pytest.mark.parametrize(
    ("kind", "activations"),
    [("int8 rows", "int8"), ("fp8 rows", "fp8"), ("fp8 blocks", "fp8"), ("int4 act-order", "int8")],
)
def test_activations_are_quantized_first(device, kind, activations):
    (w, dense), x = known_weight(kind, device), torch.randn(40, 256).half()
    largest, parts = (127, 448)[activations == "fp8"], []
    for part in x.float().split(128 if kind == "fp8 blocks" else 256, 1):
        steps = part / (scale := part.abs().amax(1, keepdim=True) / torch.tensor([largest]))
        parts.append((steps.round() if activations == "int8" else steps.to(torch.float8_e4m3fn)).double() * scale)
    y, expected = quant.linear(x.to(device), w, activations=activations).cpu(), torch.cat(parts, 1) @ dense.T
    assert (y - expected).norm() < 1e-3 * expected.norm() < 0.3 * (x.double() @ dense.T - expected).norm()


def test_a_checkpoints_input_scale_is_used(device):
    (tensors, dense), x = fp8(block=(1, 256)), integers(3, 256) * 1000
    w = QuantWeight.from_fp8(**tensors, input_scale=torch.tensor(0.5)).to(device)
    assert_rounded(quant.linear(x.to(device), w, activations="fp8"), x.double().clamp(-224, 224) @ dense.T)
    assert_rounded(quant.linear(x.to(device), w), x.double() @ dense.T)


def with_adapters(device, kind, tokens, width=256, slices=(64, 32)):
    (w, dense), options = known_weight(kind, device, width, sum(slices)), every_option(device, slices)
    x, _, a, b, slots = linear_inputs(device, tokens, width, slices)
    y = lora.lora_linear(x, w, a, b, lora.route(slots, 4), slices=slices, **options)
    assert_rounded(y, lora_linear_oracle(x, dense, a, b, slots, slices, **options))


@pytest.mark.parametrize("kind", [pytest.param("int4 act-order", marks=pytest.mark.slow), "fp8 rows"])
def test_lora_linear(any_form, kind):
    with_adapters(any_form, kind, 7)


@pytest.mark.parametrize("tokens", [1, 32, 128, 1500])
@pytest.mark.parametrize("kind", KINDS)
def test_lora_linear_on_every_bucket(cuda, kind, tokens):
    with_adapters(cuda, kind, tokens, 512, (768, 256))


def test_a_users_own_format(scheduled):
    codes, absmax, table = (
        torch.randint(16, (40, 192)),
        powers(40, 3, dtype=torch.float32),
        torch.randn(16).bfloat16().float(),
    )
    x, dense = torch.eye(192)[::5].bfloat16(), table[codes] * absmax.repeat_interleave(64, 1)
    arguments = [part.to(scheduled) for part in (x, packed(codes, 4, 1, (1, 0), torch.uint8), absmax, table)]
    assert_exact(nf4_linear(*arguments), dense.T[::5])


def test_nf4_blocks_that_run_on_into_the_next_row(cpu):
    tensors, dense = nf4(80, 7)
    assert_exact(QuantWeight.from_nf4(**tensors, shape=(7, 80)).dequantize(), dense)
    with pytest.raises(ow.ArgumentError, match=r"absmax has shape \[9\], expected \[5\]"):
        QuantWeight.from_nf4(**tensors, shape=(7, 80), block_size=128)


def test_the_ends_of_e8m0(device):
    blocks = torch.full((2, 1, 16), 0x22, dtype=torch.uint8)
    w = QuantWeight.from_mxfp4(blocks, torch.tensor([[0], [255]], dtype=torch.uint8)).to(device)
    assert_exact(w.dequantize(), torch.tensor([[2.0**-127], [torch.nan]]).expand(2, 32))
    y = quant.linear(torch.full((1, 32), 2.0**100, dtype=torch.bfloat16, device=device), w)
    assert_exact(y, torch.tensor([[32 * 2.0**-27, torch.nan]]))


@pytest.mark.parametrize(
    ("scheme", "options", "most_error", "most_bits"),
    [
        ("int2", {"group_size": 32, "symmetric": False}, 0.45, 2.6),
        ("int4", {}, 0.13, 4.2),
        ("int4", {"group_size": 64, "symmetric": False}, 0.1, 4.4),
        ("int8", {}, 0.01, 8.2),
        ("fp8", {"block_size": (32, 128)}, 0.03, 8.1),
        ("mxfp4", {}, 0.13, 4.3),
        ("nvfp4", {}, 0.1, 4.6),
        ("nf4", {}, 0.1, 4.3),
    ],
    ids=str,
)
def test_quantize(device, scheme, options, most_error, most_bits):
    dense = torch.randn(80, 352, device=device).bfloat16()
    dense[3] = 0
    w = QuantWeight.quantize(dense, scheme, **options)
    assert (w.scheme, w.shape, w.device) == (scheme, dense.shape, dense.device)
    assert (w.dequantize() - dense).norm() < most_error * dense.float().norm()
    assert 8 * w.nbytes < most_bits * dense.numel()


def test_compiled_and_invariant(device):
    (w, dense), x = known_weight("int4", device), integers(300, 256, device=device)
    y = torch.compile(lambda x: quant.linear(x, w) * 2, fullgraph=True, backend="aot_eager")(x[:6])
    assert_rounded(y, 2 * x[:6].cpu().double() @ dense.T)
    x = torch.randn_like(x)
    with ow.batch_invariant():
        assert torch.equal(quant.linear(x, w)[:1], quant.linear(x[:1], w))


@pytest.mark.parametrize("kind", ["int4", "fp8 blocks", "mxfp4"])
def test_a_call_makes_no_dense_copy_and_can_be_captured(cuda, kind):
    (w, dense), x = known_weight(kind, cuda, 2048, 2048), integers(16, 2048, device=cuda)
    y = quant.linear(x, w)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quant.linear(x, w, activations="fp8")
    assert torch.cuda.max_memory_allocated() - before < 4 * y.nbytes < w.nbytes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = quant.linear(x, w)
    x.neg_()
    graph.replay()
    assert_rounded(y, x.cpu().double() @ dense.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: quant.linear(x[:, :-1], w), r"x has shape \[2, 255\], expected a last axis of 256"),
        (lambda x, w: quant.linear(x, x), "w is a Tensor, expected a QuantWeight"),
        (lambda x, w: quant.linear(x, w, x[0]), r"bias has shape \[256\]"),
        (lambda x, w: quant.linear(x, w, activations="int4"), "activations is 'int4'"),
        (lambda x, w: quant.linear(x.double(), w), "x has dtype torch.float64"),
        (lambda x, w: w.to(torch.half), "takes a device"),
        (lambda x, w: QuantWeight.quantize(x, "int3"), "scheme is 'int3'"),
        (lambda x, w: QuantWeight.quantize(x, "fp8", group_size=64), "fp8 takes no group_size"),
        (lambda x, w: QuantWeight.quantize(x / 0), "NaN or an infinity"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ow.ArgumentError, match=message):
        call(integers(2, 256), known_weight("int4", "cpu")[0])
