"""CPU kernels for ops that only CUDA has, with the same results, so that the oracle can check their rules."""

import contextlib

import torch
import torch.nn.functional as F


def _scores(q, k, bias, causal):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5
    scores = scores if bias is None else scores + bias
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=bool).triu(1), -torch.inf) if causal else scores


def _forward(q, k, v, bias, causal):
    scores = _scores(q, k, bias, causal)
    return scores.softmax(-1) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1), scores.logsumexp(-1)


def _backward(grad, q, k, v, bias, out, logsumexp, causal):
    repeats = q.shape[1] // k.shape[1]
    chances = (_scores(q, k, bias, causal) - logsumexp[..., None]).exp()
    scores = chances * (grad @ v.repeat_interleave(repeats, 1).mT - (grad * out).sum(-1, keepdim=True))
    scaled = scores * q.shape[-1] ** -0.5
    for_keys = [each.unflatten(1, (-1, repeats)).sum(2) for each in (scaled.mT @ q, chances.mT @ grad)]
    return scaled @ k.repeat_interleave(repeats, 1), *for_keys, scores


def _opaque(count):
    return [torch.zeros((), dtype=torch.int64) for _ in range(count)]


def _flash(q, k, v, dropout=0.0, causal=False):
    return *_forward(q, k, v, None, causal), *_opaque(2), q.shape[2], k.shape[2], *_opaque(3)


def _flash_backward(grad, q, k, v, out, logsumexp, _q, _k, _max_q, _max_k, dropout, causal, *_):
    return _backward(grad, q, k, v, None, out, logsumexp, causal)[:3]


def _efficient(q, k, v, bias, _, dropout=0.0, causal=False):
    out, logsumexp = _forward(q, k, v, bias, causal)
    return out, F.pad(logsumexp, (0, -q.shape[2] % 32)), *_opaque(2)


def _efficient_backward(grad, q, k, v, bias, out, logsumexp, _seed, _offset, dropout, mask, causal=False):
    assert logsumexp.shape[2] % 32 == 0
    *grads, bias_grad = _backward(grad, q, k, v, bias, out, logsumexp[..., : q.shape[2]], causal)
    return *grads, bias_grad if mask[3] else None


def _cudnn(q, k, v, bias, _, dropout=0.0, causal=False, *more):
    out, logsumexp = _forward(q, k, v, bias, causal)
    return out, logsumexp[..., None], *_opaque(2), q.shape[2], k.shape[2], *_opaque(3)


def _cudnn_backward(grad, q, k, v, out, logsumexp, _seed, _offset, bias, _q, _k, max_q, max_k, dropout, causal):
    assert (max_q, max_k) == (q.shape[2], k.shape[2])
    return _backward(grad, q, k, v, bias, out, logsumexp[..., 0], causal)[:3]


def _rms_norm_backward(grad, x, shape, inverse, weight, mask):
    normal, weighted = x * inverse, grad * weight
    return (weighted - normal * (weighted * normal).mean(-1, True)) * inverse, (grad * normal).flatten(0, -2).sum(0)


@contextlib.contextmanager
def cuda_stand_ins():
    kernels = {"_fused_rms_norm_backward": _rms_norm_backward}
    for name in ("flash", "efficient", "cudnn"):
        for suffix in ("", "_backward"):
            kernels[f"_scaled_dot_product_{name}_attention{suffix}"] = globals()[f"_{name}{suffix}"]
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
                library.impl(name, kernel, "CPU")
        yield


def _kept_chances(q, k, dropout, seed):
    chances = _scores(q, k, None, False).softmax(-1)
    return chances * (torch.rand(chances.shape, generator=torch.Generator().manual_seed(int(seed))) > dropout)


def _flash_with_dropout(q, k, v, dropout):
    seed = torch.randint(1 << 30, (2,))
    out, logsumexp = _kept_chances(q, k, dropout, seed[0]) @ v, q.new_zeros(q.shape[:3], dtype=torch.float32)
    return out, logsumexp, None, None, q.shape[2], k.shape[2], seed.view(torch.uint64), *_opaque(2)


def _flash_with_dropout_backward(grad, q, k, v, out, logsumexp, _q, _k, _max_q, _max_k, dropout, causal, seed, _):
    return torch.zeros_like(q), torch.zeros_like(k), _kept_chances(q, k, dropout, seed.view(torch.int64)[0]).mT @ grad


@contextlib.contextmanager
def attention_with_dropout():
    """CUDA's flash attention, which draws its mask again from a seed. Only the values get their true gradient."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", _flash_with_dropout, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", _flash_with_dropout_backward, "CPU")
        yield torch.ops.aten._scaled_dot_product_flash_attention.default
