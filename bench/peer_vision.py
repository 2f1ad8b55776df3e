"""PyTorch's convolutions, pooling, upsampling and BatchNorm. cuDNN's autotuning is on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peer_ops import EPS, Call, Problem, aten

torch.backends.cudnn.benchmark = True

MOMENTUM = 0.1
RESAMPLINGS: dict[str, Callable[[Any], Any]] = {
    "max_pool": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
    "avg_pool": partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1),
    "global_pool": partial(F.adaptive_avg_pool2d, output_size=1),
    "upsample_nearest": partial(F.interpolate, scale_factor=2, mode="nearest"),
    "upsample_bilinear": partial(F.interpolate, scale_factor=2, mode="bilinear"),
}


def serves(op: str) -> bool:
    return op.startswith(("conv", "depthwise_conv", "batch_norm", *RESAMPLINGS))


def images(p: Problem, *shape: int) -> Any:
    is_last = "conv" in p.op or "_nhwc" in p.op
    return p.normal(*shape).contiguous(
        memory_format=torch.channels_last if is_last else torch.contiguous_format
    )


def conv(p: Problem) -> Call:
    channels, (window, stride) = p.shape[1], p.shape[-2:]
    outputs, groups = (channels, channels) if p.op.startswith("depthwise") else (p.shape[4], 1)
    x, weight = images(p, *p.shape[:4]), images(p, outputs, channels // groups, window, window)
    forward = partial(F.conv2d, stride=stride, padding=window // 2, groups=groups)
    if p.op.endswith("conv"):
        return forward, [x, weight]

    def backward(dy: Any, x: Any, weight: Any) -> Any:
        wanted = [p.op.endswith("_dx"), p.op.endswith("_dweight"), False]
        geometry = [stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0]
        return aten.convolution_backward(dy, x, weight, None, *geometry, groups, wanted)

    return backward, [images(p, *forward(x, weight).shape), x, weight]


def batch_norm(p: Problem) -> Call:
    x, (weight, bias, mean, variance) = images(p), (p.parameter().float() for _ in range(4))

    def forward(x: Any, weight: Any, bias: Any, mean: Any, variance: Any) -> Any:
        return F.batch_norm(x, mean, variance, weight, bias, True, MOMENTUM, EPS)

    def backward(dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Any:
        return aten.native_batch_norm_backward(dy, x, weight, None, None, mean, rstd, True, EPS, [True] * 3)

    if p.op.endswith("_backward"):
        return backward, [images(p), x, weight, mean, variance]
    return forward, [x, weight, bias, mean, variance]


def build(p: Problem) -> Call:
    if "conv" in p.op:
        return conv(p)
    if p.op.startswith("batch_norm"):
        return batch_norm(p)
    forward, x = RESAMPLINGS[p.op.removesuffix("_backward").removesuffix("_nhwc")], images(p)
    if not p.op.endswith("_backward"):
        return forward, [x]
    y = forward(x.requires_grad_())
    return partial(torch.autograd.grad, retain_graph=True), [y, x, images(p, *y.shape)]
