"""Quantized weights whose values are known, packed by plain integer arithmetic that shares nothing with opweave's."""

import torch

from opweave.quant import QuantWeight

E2M1_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]).double()
AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


def packed(codes, bits, axis, fields=None, dtype=torch.int32):
    count = 8 * dtype.itemsize // bits
    lines = codes.long().movedim(axis, -1)
    lines = torch.nn.functional.pad(lines, (0, -lines.shape[-1] % count)).unflatten(-1, (-1, count))
    return (lines << bits * torch.tensor(fields or range(count))).sum(-1).to(dtype).movedim(-1, axis).contiguous()


def powers(*shape, dtype=torch.float16):
    return (2.0 ** torch.randint(-1, 2, shape)).to(dtype)


def gptq(depth=256, columns=96, bits=4, group=64, version=2, act_order=False, dtype=torch.float16):
    """A checkpoint's tensors, and the weight [N, K] in float64."""
    groups = -(-depth // group)
    codes, zeros = torch.randint(2**bits, (depth, columns)), torch.randint(1, 2**bits - 1, (groups, columns))
    scales, g_idx = (
        powers(groups, columns, dtype=dtype),
        (torch.randperm if act_order else torch.arange)(depth) // group,
    )
    tensors = {
        "qweight": packed(codes, bits, 0),
        "qzeros": packed(zeros - int(version == 1), bits, 1),
        "scales": scales,
    }
    return tensors | {"g_idx": g_idx.int()}, ((codes - zeros[g_idx]) * scales[g_idx].double()).T


def awq(depth=256, columns=96, group=64):
    codes, zeros, scales = (
        torch.randint(16, (depth, columns)),
        torch.randint(16, (depth // group, columns)),
        powers(depth // group, columns),
    )
    tensors = {"qweight": packed(codes, 4, 1, AWQ_FIELDS), "qzeros": packed(zeros, 4, 1, AWQ_FIELDS), "scales": scales}
    return tensors, ((codes - zeros.repeat_interleave(group, 0)) * scales.double().repeat_interleave(group, 0)).T


def mxfp4(depth=256, columns=96):
    codes, exponents = torch.randint(16, (columns, depth // 32, 32)), torch.randint(126, 129, (columns, depth // 32))
    tensors = {"blocks": packed(codes, 4, 2, dtype=torch.uint8), "scales": exponents.to(torch.uint8)}
    return tensors, (E2M1_VALUES[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(1)


def nvfp4(depth=256, columns=96):
    codes, scale = torch.randint(16, (columns, depth)), torch.randint(1, 4, (columns, depth // 16))
    tensors = {"weight": packed(codes, 4, 1, dtype=torch.uint8), "scale": scale.to(torch.float8_e4m3fn)}
    whole = powers(1, dtype=torch.float32)[0]
    return tensors | {"global_scale": whole}, E2M1_VALUES[codes] * scale.repeat_interleave(16, 1) * whole


def nf4(depth=256, columns=96, block=64):
    """With whole numbers for levels."""
    codes, levels = torch.randint(16, (columns * depth,)), torch.randperm(16).float() - 8
    absmax = powers(-(-len(codes) // block), dtype=torch.float32)
    tensors = {"weight": packed(codes, 4, 0, (1, 0), torch.uint8), "absmax": absmax, "quant_map": levels}
    return tensors, (levels[codes] * absmax.repeat_interleave(block)[: len(codes)]).double().view(columns, depth)


def fp8(depth=256, columns=96, block=(64, 128)):
    weight = torch.randint(-8, 9, (columns, depth)).to(torch.float8_e4m3fn)
    scale = powers(-(-columns // block[0]), -(-depth // block[1]), dtype=torch.float32)
    every = scale.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:columns, :depth]
    return {"weight": weight, "scale": scale}, weight.double() * every


def known_weight(kind, device, depth=256, columns=96):
    """A QuantWeight and its values, all of which bf16 holds."""
    if kind == "mxfp4":
        tensors, dense = mxfp4(depth, columns)
        return QuantWeight.from_mxfp4(**tensors).to(device), dense
    if kind == "nvfp4":
        tensors, dense = nvfp4(depth, columns)
        return QuantWeight.from_nvfp4(**tensors).to(device), dense
    if kind == "nf4":
        tensors, dense = nf4(depth, columns)
        return QuantWeight.from_nf4(**tensors, shape=dense.shape).to(device), dense
    if kind.startswith("fp8"):
        block = (64, 128) if kind == "fp8 blocks" else (1, depth)
        tensors, dense = fp8(depth, columns, block)
        return QuantWeight.from_fp8(**tensors, block_size=block).to(device), dense
    bits, group = int(kind[3]), depth if kind.endswith("rows") else 64
    tensors, dense = gptq(depth, columns, bits, group, act_order=kind.endswith("act-order"))
    return QuantWeight.from_gptq(**tensors, bits=bits, version=2).to(device), dense


def assert_rounded(got, exact):
    """For sums that f32 holds, so that only the last store rounds."""
    torch.testing.assert_close(got.cpu(), exact.cpu().to(got.dtype), rtol=0, atol=0, equal_nan=True)


def stacked(matrices):
    """Of several results of one maker above, the tensors and the values with a leading axis."""
    tensors = {name: torch.stack([one[name] for one, _ in matrices]) for name in matrices[0][0]}
    return tensors, torch.stack([dense for _, dense in matrices])
