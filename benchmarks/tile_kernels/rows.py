"""Layers that reduce each row of a matrix: a norm and its gradient, a loss, and a router's choice of experts."""

import math
from types import ModuleType

import kernelpy as kp
from benchmarks.tile_kernels.case import Case, blocks, like, normal
from kernelpy import tile

EPSILON = 1e-6
_STRIPES = 512  # threads of the backward kernel, each with its own sum for the weight's gradient
_CLASSES = 8192  # in a tile
_TOKENS = 32  # in a tile of the router's


def row_of(matrix, row, width):
    return kp.f32(tile.load(matrix, (row, 0), (1, width)))


@kp.kernel
def normalise(x, weight, out, scales, width: kp.Const):
    token = kp.global_id()
    values = row_of(x, token, width)
    scale = kp.rsqrt(tile.sum(values**2, 1) / width + EPSILON)
    tile.store(out, (token, 0), values * scale * tile.load(weight, 0, width))
    tile.store(scales, token, scale)


def rms_norm(torch: ModuleType, tokens: int, width: int) -> Case:
    """It also keeps each row's scale, for the backward pass."""

    def ours(x, weight):
        out, scales = like(x), kp.empty(tokens, kp.f32, x.device)
        normalise[tokens](x, weight, out, scales, width)
        return out, scales

    def peer(x, weight):
        scales = (x.float().square().mean(1, keepdim=True) + EPSILON).rsqrt()
        return (x * scales * weight).bfloat16(), scales[:, 0]

    return Case([normal(torch, tokens, width), normal(torch, width)], ours, [peer])


@kp.kernel
def normalise_backward(d_out, x, weight, scales, d_x, d_weights, width: kp.Const):
    stripe, d_weight = kp.global_id(), tile.zeros(width)
    gains = kp.f32(tile.load(weight, 0, width))
    for token in range(stripe, len(x), len(d_weights)):
        incoming, normalised = row_of(d_out, token, width), row_of(x, token, width) * scales[token]
        d_normalised = incoming * gains
        along = tile.sum(d_normalised * normalised, 1) / width
        tile.store(d_x, (token, 0), (d_normalised - along * normalised) * scales[token])
        d_weight += incoming * normalised
    tile.store(d_weights, (stripe, 0), d_weight)


def rms_norm_backward(torch: ModuleType, tokens: int, width: int) -> Case:
    """The weight's gradient is in f32."""

    def ours(d_out, x, weight, scales):
        d_x, d_weights = like(x), kp.empty((_STRIPES, width), kp.f32, x.device)
        normalise_backward[_STRIPES](d_out, x, weight, scales, d_x, d_weights, width)
        return d_x, kp.lib.sum(d_weights, axis=0)

    def peer(d_out, x, weight, scales):
        normalised, d_normalised = x * scales[:, None], d_out.float() * weight
        along = (d_normalised * normalised).mean(1, keepdim=True)
        return ((d_normalised - along * normalised) * scales[:, None]).bfloat16(), (d_out * normalised).sum(0)

    (x, weight), _, [forward] = rms_norm(torch, tokens, width)
    return Case([normal(torch, tokens, width), x, weight, forward(x, weight)[1]], ours, [peer])


@kp.kernel(fast_math=True)
def loss_and_gradient(scores, targets, losses, gradient):
    token = kp.global_id()
    own, target = scores[token], targets[token]
    peak, mass = tile.full(1, -1e30), tile.zeros(1)
    for first in range(0, len(own), _CLASSES):
        part = kp.f32(tile.load(own, first, _CLASSES, fill=-math.inf))
        higher = max(peak, tile.max(part, 1))
        peak, mass = higher, mass * kp.exp(peak - higher) + tile.sum(kp.exp(part - higher), 1)
    log_mass = peak + kp.log(mass)
    tile.store(losses, token, log_mass - own[target])
    for first in range(0, len(own), _CLASSES):
        shares = kp.exp(tile.load(own, first, _CLASSES) - log_mass)
        tile.store(gradient[token], first, shares - (first + tile.columns(_CLASSES) == target))


def cross_entropy(torch: ModuleType, tokens: int, classes: int) -> Case:
    def ours(scores, targets):
        losses, gradient = kp.empty(tokens, kp.f32, scores.device), like(scores)
        loss_and_gradient[tokens](scores, targets, losses, gradient)
        return losses, gradient

    def peer(scores, targets):
        log_mass = scores.float().logsumexp(1, keepdim=True)
        is_target = torch.arange(classes, device=scores.device) == targets[:, None]
        losses = log_mass - scores.gather(1, targets[:, None].long())
        return losses[:, 0], ((scores - log_mass).exp() - is_target.float()).bfloat16()

    def by_log_softmax(scores, targets):
        logs = scores.log_softmax(1, dtype=torch.float32)
        is_target = torch.arange(classes, device=scores.device) == targets[:, None]
        return -logs.gather(1, targets[:, None].long())[:, 0], (logs.exp() - is_target.float()).bfloat16()

    inputs = normal(torch, tokens, classes, deviation=3), torch.randint(classes, (tokens,)).int()
    return Case(inputs, ours, [peer, by_log_softmax])


@kp.kernel
def choose_experts(scores, best, chosen, experts: kp.Const, count: kp.Const):
    at = kp.global_id() * _TOKENS, 0
    values, places = tile.topk(tile.load(scores, at, (_TOKENS, experts)), count)
    tile.store(best, at, values)
    tile.store(chosen, at, places)


def router_top_k(torch: ModuleType, tokens: int, experts: int, count: int) -> Case:
    def ours(scores):
        best, chosen = (kp.empty((tokens, count), dtype, scores.device) for dtype in (kp.f32, kp.i32))
        choose_experts[blocks(tokens, _TOKENS)](scores, best, chosen, experts, count)
        return best, chosen

    ranks = torch.rand(tokens, experts).argsort(1)  # PyTorch may break a tie either way
    return Case([ranks / experts], ours, [lambda scores: tuple(scores.topk(count))])
