"""What torch users write for each spec of `examples/gallery/`. These are its peers and its oracles."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

_LARGEST_FP8, _GROUP = 448, 128
_attention = functional.scaled_dot_product_attention

linear = functional.linear


def swiglu(x: Tensor, gate_up: Tensor) -> Tensor:
    return silu_and_multiply(linear(x, gate_up))


def int4_geglu(x: Tensor, dense: Tensor) -> Tensor:
    """torch has no such product, so it gets the decoded weight."""
    gate, up = linear(x, dense).chunk(2, -1)
    return functional.gelu(gate) * up


def head_loss(x: Tensor, head: Tensor, label: Tensor) -> Tensor:
    return cross_entropy(linear(x, head), label)


def conv2d(image: Tensor, taps: Tensor) -> Tensor:
    return functional.conv2d(image.movedim(3, 1), taps.movedim(3, 1), padding=1).movedim(1, 3)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, bias)


def rms_to_fp8(x: Tensor, gain: Tensor, group: int = 0) -> tuple[Tensor, Tensor]:
    normed = functional.rms_norm(x.float(), gain.shape, gain.float(), 1e-6).unflatten(1, (-1, group or len(gain)))
    scales = normed.abs().amax(2, keepdim=True) / _LARGEST_FP8
    return (normed / scales).flatten(1).to(torch.float8_e4m3fn), scales[..., 0] if group else scales[:, 0, 0]


def rms_to_fp8_groups(x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    return rms_to_fp8(x, gain, _GROUP)


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(logits, label, reduction="none")


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.float32)


def rms_backward(dy: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor) -> tuple[Tensor, ...]:
    """torch keeps each row's factor from the forward pass."""
    if x.is_cuda:
        return tuple(torch.ops.aten._fused_rms_norm_backward(dy, x, gain.shape, inverse_rms, gain, [True, True]))
    normed, scaled = x * inverse_rms, dy.float() * gain
    return (scaled - normed * (scaled * normed).mean(1, keepdim=True)) * inverse_rms, (dy * normed).sum(0)


def silu_and_multiply(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def transpose(x: Tensor) -> Tensor:
    return x.mT.contiguous()


def rotary(x: Tensor, position: Tensor, cos_sin: Tensor) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, -1), cos_sin[position].unsqueeze(1).chunk(2, -1)
    return torch.cat([(low * cos - high * sin).to(x.dtype), (low * sin + high * cos).to(x.dtype)], -1)


def append_to_cache(cache: Tensor, new: Tensor, slot: Tensor) -> None:
    cache.flatten(0, 1).index_copy_(0, slot, new)


def causal_conv1d(by_channel: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    """torch gets its own layout, with the channels first."""
    whole = functional.conv1d(by_channel, taps.unsqueeze(1), bias, padding=taps.shape[1] - 1, groups=len(taps))
    return functional.silu(whole[..., : by_channel.shape[2]]).mT


def gated_delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
    key, decayed = k.float().unsqueeze(2), state.mul_(log_decay.exp()[..., None, None])
    correction = (v.unsqueeze(3) - decayed @ key.mT) * rate[..., None, None]
    return (state.addcmul_(correction, key) @ q.float().unsqueeze(3)).squeeze(3).to(q.dtype)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


def causal_with_logsumexp(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if q.is_cuda:
        y, logsumexp, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)
    else:
        y, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return y, logsumexp.reshape(q.shape[:3])


def packed_sequences(q: Tensor, k: Tensor, v: Tensor, starts: list[int]) -> Tensor:
    """One call for each sequence."""
    spans = itertools.starmap(slice, itertools.pairwise(starts))
    results = [causal(*(one[own].transpose(0, 1).unsqueeze(0) for one in (q, k, v))) for own in spans]
    return torch.cat([result[0].transpose(0, 1) for result in results])


def block_sparse(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    heads, blocks, _ = chosen.shape
    head = torch.arange(heads, device=q.device).view(-1, 1, 1)
    keys, values = (one.unflatten(1, (blocks, -1))[head, chosen].flatten(2, 3) for one in (k, v))
    return _attention(q.unflatten(1, (blocks, -1)), keys, values).flatten(1, 2)


def router(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(k)
    return best.softmax(1, dtype=torch.float32), experts


def best_words(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, words = logits.topk(k)
    return values, words


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(1)


def sample(logits: Tensor, uniform: Tensor, k: int, p: float, temperature: float) -> Tensor:
    best, words = logits.topk(k)
    shares = (best.float() / temperature).softmax(1)
    totals = (shares * (shares.cumsum(1) - shares < p)).cumsum(1)
    ranks = (totals <= uniform[:, None] * totals[:, -1:]).sum(1, keepdim=True)
    return words.gather(1, ranks).squeeze(1)


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(1)


def selective_scan(x: Tensor, delta: Tensor, a: Tensor, into: Tensor, out_of: Tensor, skip: Tensor) -> Tensor:
    state, steps = a.new_zeros(len(x), *a.shape), []
    for own, step, left, right in zip(*(one.float().unbind(1) for one in (x, delta, into, out_of))):
        state = (step[..., None] * a).exp() * state + (step * own)[..., None] * left[:, None]
        steps.append((state @ right[..., None]).squeeze(2))
    return (torch.stack(steps, 1) + skip * x).to(x.dtype)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor) -> Tensor:
    steps = zip(*(one.unbind(1) for one in (q.float() * q.shape[3] ** -0.5, k, v, log_decay, rate)))
    return torch.stack([gated_delta_step(state.mT, *step) for step in steps], 1).to(q.dtype)
