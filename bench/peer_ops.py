"""PyTorch's form of each op that the benchmark times, under the same names and on the same operands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten

EPS = 1e-5
DROPOUT = 0.1
GROUPS = 32
SEQUENCE = 512
ROPE_BASE = 10000.0
DECODING_GROUP = 4
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}

# A function, and the tensors to call it with.
Call = tuple[Callable[..., Any], list[Any]]


@dataclass
class Problem:
    op: str
    dtype: str
    shape: list[int]
    device: str

    def normal(self, *shape: int) -> Any:
        """Random numbers, of the problem's shape unless another is given."""
        return torch.randn(shape or self.shape, dtype=DTYPES[self.dtype], device=self.device)

    def parameter(self) -> Any:
        return self.normal(self.shape[1])

    def ids(self) -> Any:
        return torch.randint(self.shape[1], self.shape[:1], device=self.device)


# Ops that need nothing but random operands, by how many they take.
UNARY: dict[str, Callable[[Any], Any]] = {
    "copy": lambda x: x.clone(),
    "transpose": lambda x: x.t().contiguous(),
    "softmax": lambda x: torch.softmax(x, 1),
    "log_softmax": lambda x: torch.log_softmax(x, 1),
    "im2col": lambda x: F.unfold(x, 3, padding=1),
    "dropout": lambda x: F.dropout(x, DROPOUT),
    "dropout_mask": lambda x: aten.native_dropout(x, DROPOUT, True),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mul_scalar": lambda x: x * 1.5,
    "pow_scalar": lambda x: x**1.5,
    "cast_to_f32": lambda x: x.float(),
    "cast_to_bf16": lambda x: x.bfloat16(),
    "sum_axis0": lambda x: x.sum(0),
    "sum_axis1": lambda x: x.sum(1),
    "sum_all": lambda x: x.sum(),
    "max_axis1": lambda x: x.amax(1),
    "argmax_axis1": lambda x: x.argmax(1),
    "global_norm": torch.linalg.vector_norm,
}
BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "add_bias": torch.add,
    "tanh_bias": lambda x, bias: torch.tanh(x + bias),
    "gelu_backward": aten.gelu_backward,
    "gelu_tanh_backward": lambda dy, x: aten.gelu_backward(dy, x, approximate="tanh"),
    "silu_backward": aten.silu_backward,
    "gated_gelu": lambda value, gate: value * F.gelu(gate),
    "gated_gelu_tanh": lambda value, gate: value * F.gelu(gate, approximate="tanh"),
    "gated_silu": lambda value, gate: value * F.silu(gate),
}
# Their last operand is positive.
POSITIVE = {"sqrt", "log", "pow_scalar", "div"}


def rms_norm(p: Problem) -> Call:
    return lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS), [p.normal(), p.parameter()]


def layer_norm(p: Problem) -> Call:
    def call(x: Any, weight: Any, bias: Any) -> Any:
        return F.layer_norm(x, weight.shape, weight, bias, EPS)

    return call, [p.normal(), p.parameter(), p.parameter()]


def group_norm(p: Problem) -> Call:
    groups = min(GROUPS, p.shape[1] // 2)

    def call(x: Any, weight: Any, bias: Any) -> Any:
        return F.group_norm(x, groups, weight, bias, EPS)

    return call, [p.normal(), p.parameter(), p.parameter()]


def rms_norm_backward(p: Problem) -> Call:
    # The fused op has no kernel for the CPU, where the benchmark rehearses.
    op = aten._fused_rms_norm_backward.default
    op = torch._decomp.decomposition_table[op] if p.device == "cpu" else op

    def call(dy: Any, x: Any, rstd: Any, weight: Any) -> Any:
        return op(dy, x, weight.shape, rstd, weight, [True, True])

    x = p.normal()
    return call, [p.normal(), x, (x.float().square().mean(1, keepdim=True) + EPS).rsqrt(), p.parameter()]


def layer_norm_backward(p: Problem) -> Call:
    def call(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Any:
        return aten.native_layer_norm_backward(dy, x, weight.shape, mean, rstd, weight, bias, [True] * 3)

    x, weight, bias = p.normal(), p.parameter(), p.parameter()
    _, mean, rstd = aten.native_layer_norm(x, weight.shape, weight, bias, EPS)
    return call, [p.normal(), x, mean, rstd, weight, bias]


def group_norm_backward(p: Problem) -> Call:
    samples, channels, height, width = p.shape
    sizes = (samples, channels, height * width, min(GROUPS, channels // 2))

    def call(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any) -> Any:
        return aten.native_group_norm_backward(dy, x, mean, rstd, weight, *sizes, [True] * 3)

    x, weight = p.normal(), p.parameter()
    _, mean, rstd = aten.native_group_norm(x, weight, p.parameter(), *sizes, EPS)
    return call, [p.normal(), x, mean, rstd, weight]


def softmax_backward(p: Problem) -> Call:
    return lambda dy, y: aten._softmax_backward_data(dy, y, 1, y.dtype), [p.normal(), p.normal().softmax(1)]


def log_softmax_backward(p: Problem) -> Call:
    y = p.normal().log_softmax(1)
    return lambda dy, y: aten._log_softmax_backward_data(dy, y, 1, y.dtype), [p.normal(), y]


def dropout_backward(p: Problem) -> Call:
    """PyTorch always saves the mask."""
    _, mask = aten.native_dropout(p.normal(), DROPOUT, True)
    return lambda dy, mask: aten.native_dropout_backward(dy, mask, 1 / (1 - DROPOUT)), [p.normal(), mask]


def residual(p: Problem) -> Call:
    """Either pass of a norm, with the addition and any dropout beside it."""
    drops, backward = "dropout" in p.op, p.op.endswith("_backward")
    name = ("rms_norm" if "rms" in p.op else "layer_norm") + ("_backward" if backward else "")
    norm, operands = OTHERS[name](p)
    undrop, (dsum, mask) = dropout_backward(p)

    def forward(residual: Any, x: Any, *parameters: Any) -> Any:
        total = (F.dropout(x, DROPOUT) if drops else x) + residual
        return norm(total, *parameters), total

    def gradients(dsum: Any, mask: Any, *operands: Any) -> Any:
        through_norm, *others = norm(*operands)
        total = through_norm + dsum
        return undrop(total, mask) if drops else None, total, others

    return (gradients, [dsum, mask, *operands]) if backward else (forward, [p.normal(), *operands])


def masked_softmax(p: Problem) -> Call:
    return lambda x, mask: torch.add(mask, x, alpha=0.125).softmax(1), [p.normal(), p.parameter()]


def embedding(p: Problem) -> Call:
    return F.embedding, [p.ids(), p.normal(*p.shape[1:])]


def embedding_backward(p: Problem) -> Call:
    tokens, rows, width = p.shape
    return lambda dy, ids: aten.embedding_dense_backward(dy, ids, rows, -1, False), [
        p.normal(tokens, width),
        p.ids(),
    ]


def embedding_norm(p: Problem) -> Call:
    tokens, rows, width = p.shape
    sequence = min(SEQUENCE, tokens)

    def call(ids: Any, words: Any, positions: Any, weight: Any, bias: Any) -> Any:
        return F.layer_norm(F.embedding(ids, words) + positions, [width], weight, bias, EPS)

    tables = [p.normal(rows, width), p.normal(sequence, width)]
    return call, [p.ids().view(-1, sequence), *tables, p.normal(width), p.normal(width)]


def write_rows(p: Problem) -> Call:
    tokens, rows, width = p.shape
    return lambda table, ids, new: table.index_copy_(0, ids, new), [
        p.normal(rows, width),
        p.ids(),
        p.normal(tokens, width),
    ]


def col2im(p: Problem) -> Call:
    return lambda x: F.fold(x, p.shape[2:], 3, padding=1), [UNARY["im2col"](p.normal())]


def gated_backward(p: Problem) -> Call:
    name = p.op.removeprefix("gated_")
    activation, backward = UNARY[name.removesuffix("_backward")], BINARY[name]

    def call(dy: Any, value: Any, gate: Any) -> Any:
        return dy * activation(gate), backward(dy * value, gate)

    return call, [p.normal(), p.normal(), p.normal()]


def cross_entropy(p: Problem) -> Call:
    """The name says which pass, and whether rows are padded. Backward calls the ops that autograd does."""
    rows, classes = p.shape
    logits = p.normal(rows, -(-classes // 64) * 64 if "padded" in p.op else classes)[:, :classes]
    mean, ignored = 1, -100

    def forward(logits: Any, targets: Any) -> Any:
        log_y = logits.log_softmax(1)
        return log_y, *aten.nll_loss_forward(log_y, targets, None, mean, ignored)

    def backward(targets: Any, dloss: Any, log_y: Any, count: Any) -> Any:
        dy = aten.nll_loss_backward(dloss, log_y, targets, None, mean, ignored, count)
        return aten._log_softmax_backward_data(dy, log_y, 1, log_y.dtype)

    def fused(logits: Any, targets: Any, dloss: Any) -> Any:
        log_y, loss, count = forward(logits, targets)
        dlogits = backward(targets, dloss, log_y, count)
        if "smoothed" in p.op:
            return 0.9 * loss - 0.1 * log_y.mean(), dlogits.lerp((log_y.exp() - 1 / classes) / count, 0.1)
        return loss, dlogits

    targets, dloss = p.ids(), logits.new_ones([])
    if "backward" in p.op:
        log_y, _, count = forward(logits, targets)
        return backward, [targets, dloss, log_y, count]
    return (fused, [logits, targets, dloss]) if "fused" in p.op else (F.cross_entropy, [logits, targets])


def linear_cross_entropy(p: Problem) -> Call:
    rows, width, classes = p.shape

    def loss(x: Any, weight: Any, targets: Any) -> Any:
        return F.cross_entropy(x @ weight.T, targets)

    operands = [p.normal(rows, width) * width**-0.5, p.normal(classes, width)]
    targets = torch.randint(classes, [rows], device=p.device)
    return torch.func.grad_and_value(loss, (0, 1)), [*operands, targets]


def rope(p: Problem) -> Call:
    """From tables of sines and cosines that are made beforehand."""
    _, tokens, _, width = p.shape
    frequencies = ROPE_BASE ** (-torch.arange(0, width, 2, device=p.device) / width)
    angles = torch.arange(tokens, device=p.device)[:, None, None] * frequencies
    interleaved, sign = "interleaved" in p.op, -1 if "backward" in p.op else 1

    def call(x: Any, cos: Any, sin: Any) -> Any:
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = a * cos - b * sin, b * cos + a * sin
        return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)

    x = p.normal()
    return call, [x, angles.cos().to(x.dtype), (sign * angles.sin()).to(x.dtype)]


def adamw(p: Problem) -> Call:
    """The fused kernel, which needs an f32 gradient beside f32 weights. The compiler is given the formula."""
    rate, beta1, beta2, decay, eps = 1e-3, 0.9, 0.95, 0.1, 1e-8
    rounds = p.op == "adamw_rounding"

    def call(gradient: Any, weights: Any, m: Any, v: Any, step: Any, rounded: Any) -> None:
        gradient = gradient.float()
        if torch.compiler.is_compiling():
            m.lerp_(gradient, 1 - beta1)
            v.lerp_(gradient.square(), 1 - beta2)
            direction = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
            weights.mul_(1 - rate * decay).sub_(rate * direction)
        else:
            settings = {"lr": rate, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
            lists = [list(it) if p.op == "adamw_many" else [it] for it in (weights, gradient, m, v)]
            aten._fused_adamw_(*lists, [], [step] * len(lists[0]), **settings, amsgrad=False, maximize=False)
        if rounds:
            rounded.copy_(weights)

    weights, m, v = (p.normal().float().abs() for _ in range(3))
    return call, [p.normal(), weights, m, v, weights.new_ones([]), weights.bfloat16()]


def matmul(p: Problem) -> Call:
    """The name says how A and B are laid out, and perhaps more: `matmul_nn`, `matmul_nt_bias_gelu`."""
    _, layout, *extras = p.op.split("_")
    *batch, m, n, k = p.shape
    torch.set_float32_matmul_precision("high" if "tf32" in extras else "highest")
    a = p.normal(*batch, k, m).mT if layout[0] == "t" else p.normal(*batch, m, k)
    b = p.normal(*batch, n, k).mT if layout[1] == "t" else p.normal(*batch, k, n)
    if "gated" in extras:
        return lambda a, b: BINARY["gated_silu"](*(a @ b).chunk(2, -1)), [a, b]
    if "backward" in extras:
        return lambda a, b, x: torch.ops.aten.gelu_backward(a @ b, x), [a, b, p.normal(m, n)]
    if "bias" not in extras:
        return torch.matmul, [a, b]
    if extras[1] == "relu":
        return torch._addmm_activation, [p.normal(n), a, b]
    activation = UNARY[extras[1]]
    return lambda bias, a, b: activation(torch.addmm(bias, a, b)), [p.normal(n), a, b]


def attention(p: Problem) -> Call:
    """The name says which kind: `attention_causal_packed_backward`, `attention_decode`."""
    batch, heads, positions, size = p.shape
    if "decode" in p.op:
        q = p.normal(batch, DECODING_GROUP * heads, 1, size)
        return partial(F.scaled_dot_product_attention, enable_gqa=True), [q, p.normal(), p.normal()]

    backend = SDPBackend.FLASH_ATTENTION if p.op.endswith("_sm80") else SDPBackend.CUDNN_ATTENTION
    dropout = DROPOUT if "dropout" in p.op else 0.0

    def parts(count: int) -> list[Any]:
        if "packed" in p.op:
            return list(p.normal(batch, positions, count, heads, size).permute(2, 0, 3, 1, 4))
        return [p.normal() for _ in range(count)]

    def forward(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH if p.device == "cpu" else backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal="causal" in p.op, dropout_p=dropout)

    def backward(dy: Any, y: Any, *inputs: Any) -> Any:
        return torch.autograd.grad(y, inputs, dy, retain_graph=True)

    if "backward" not in p.op:
        return forward, parts(3)
    inputs = [part.detach().requires_grad_() for part in parts(3)]
    return backward, [*parts(1), forward(*inputs), *inputs]


OTHERS: dict[str, Callable[[Problem], Call]] = {
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "rms_norm_backward": rms_norm_backward,
    "layer_norm_backward": layer_norm_backward,
    "group_norm_backward": group_norm_backward,
    "softmax_backward": softmax_backward,
    "log_softmax_backward": log_softmax_backward,
    "dropout_backward": dropout_backward,
    "dropout_mask_backward": dropout_backward,
    "masked_softmax": masked_softmax,
    "embedding": embedding,
    "embedding_backward": embedding_backward,
    "embedding_norm": embedding_norm,
    "write_rows": write_rows,
    "col2im": col2im,
    "linear_cross_entropy": linear_cross_entropy,
    "gated_gelu_backward": gated_backward,
    "gated_silu_backward": gated_backward,
}


def build(p: Problem) -> Call:
    if p.op in UNARY or p.op in BINARY:
        last = p.parameter() if p.op.endswith("_bias") else p.normal()
        last = last.uniform_(0.25, 4) if p.op in POSITIVE else last
        return (UNARY[p.op], [last]) if p.op in UNARY else (BINARY[p.op], [p.normal(), last])
    for family in (attention, residual, cross_entropy, rope, adamw, matmul):
        if p.op.startswith(family.__name__):
            return family(p)
    return OTHERS[p.op](p)
