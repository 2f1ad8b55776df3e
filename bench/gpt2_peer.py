"""PyTorch's side of gpt2.py: `gpt2_peer.py PEER DEVICE JOB`. It prints a line of JSON a step.

Like `train`, each peer has a bf16 residual stream, and replays its whole step as one CUDA graph.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Those of `train`.
BETAS, EPS, WEIGHT_DECAY, MAX_GRADIENT_NORM = (0.9, 0.95), 1e-8, 0.1, 1.0
# A capture can neither compile nor make the optimiser's state, so the first steps run without it.
STEPS_BEFORE_CAPTURE = 3

# It clips the gradients, and updates the weights.
Update = Callable[[], None]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in qkv)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.projection(attended))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class Gpt2(nn.Module):
    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()
        width, layers = job["width"], job["layers"]
        self.tokens = nn.Embedding(job["vocabulary"], width)
        self.positions = nn.Embedding(job["context"], width)
        self.blocks = nn.Sequential(*(Block(width, job["heads"], job["dropout"]) for _ in range(layers)))
        self.final_norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.dim() == 2:
                branches = 2 * layers if name.endswith(("projection.weight", "down.weight")) else 1
                nn.init.normal_(parameter, std=0.02 / branches**0.5)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        # Autocast alone would leave the residual stream in the embeddings' f32.
        x = (self.tokens(tokens) + self.positions.weight).bfloat16()
        x = self.final_norm(self.blocks(x))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())


def adamw(model: nn.Module, **options: Any) -> torch.optim.AdamW:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=BETAS, eps=EPS, **options)


def clip(model: nn.Module) -> Tensor:
    """It returns the gradient's norm."""
    return nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)


def fused_adamw(model: nn.Module, rate: Tensor) -> Update:
    optimizer = adamw(model, lr=rate, fused=True, capturable=rate.is_cuda)

    def update() -> None:
        clip(model)
        optimizer.step()

    return update


def compiled_adamw(model: nn.Module, rate: Tensor) -> Update:
    optimizer = adamw(model, lr=rate, foreach=rate.is_cuda, capturable=rate.is_cuda)

    @torch.compile(dynamic=False)
    def step() -> None:
        optimizer.step()

    def update() -> None:
        clip(model)
        step()

    return update


def compiled_formula(model: nn.Module, rate: Tensor) -> Update:
    """AdamW written out, so that the compiler can fuse the clipping into it and save a pass."""
    parameters = list(model.parameters())
    states = [(p.detach(), torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
    count = torch.zeros_like(rate)

    @torch.compile(dynamic=False, fullgraph=True)
    def step(gradients: list[Tensor], factor: Tensor, first_share: Tensor, second_share: Tensor) -> None:
        for (weights, first, second), gradient in zip(states, gradients, strict=True):
            clipped = gradient * factor
            first.mul_(BETAS[0]).add_((1 - BETAS[0]) * clipped)
            second.mul_(BETAS[1]).add_((1 - BETAS[1]) * clipped * clipped)
            change = first / first_share / ((second / second_share).sqrt() + EPS)
            weights.sub_(rate * (change + WEIGHT_DECAY * weights if weights.dim() == 2 else change))

    @torch.no_grad()
    def update() -> None:
        gradients = [parameter.grad for parameter in parameters]
        factor = (MAX_GRADIENT_NORM / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1.0)
        count.add_(1)
        step(gradients, factor, *(1 - (count * math.log(beta)).exp() for beta in BETAS))

    return update


UPDATES = {
    "eager": fused_adamw,
    "compiled": fused_adamw,
    "compiled-adamw": compiled_adamw,
    "compiled-formula": compiled_formula,
}


def batch(tokens: Tensor, starts: list[int], context: int) -> tuple[Tensor, Tensor]:
    """The tokens of each window, and their targets."""
    windows = torch.stack([tokens[start : start + context + 1] for start in starts])
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The same function, as the replay of a graph."""
    graph = torch.cuda.CUDAGraph()
    # The peak is that of the graph, and not of the compiler's trials.
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def mark_time(on_gpu: bool) -> Any:
    if not on_gpu:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def main() -> None:
    peer, device, job = sys.argv[1], torch.device(sys.argv[2]), json.loads(Path(sys.argv[3]).read_text())
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
        # The default stream cannot be captured, and autograd keeps to the stream of the first step.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(0)
    with device:
        model, tokens, rate = Gpt2(job), torch.tensor(job["tokens"]), torch.zeros(())
    forward = model if peer == "eager" else torch.compile(model, dynamic=False, fullgraph=True)
    update = UPDATES[peer](model, rate)
    batches = [batch(tokens, step["starts"], job["context"]) for step in job["steps"]]
    # A graph reads its batch and its rate from fixed places.
    inputs, targets = map(torch.empty_like, batches[0])

    def whole_step() -> Tensor:
        backend = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.MATH
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False), sdpa_kernel(backend):
            loss = forward(inputs, targets)
        loss.backward()
        update()
        model.zero_grad()
        return loss.detach()

    def report(step: int, loss: Tensor, seconds: float | None) -> None:
        line = {"step": step, "loss": loss.item(), "seconds": seconds}
        print(json.dumps(line | {"memory_bytes": torch.cuda.max_memory_allocated()}), flush=True)

    take_step: Callable[[], Tensor] = whole_step
    timed = []
    # Unlike `train`, this neither uploads nor waits between steps, so the GPU never waits for Python.
    for index, (new_inputs, new_targets) in enumerate(batches):
        if on_gpu and index == STEPS_BEFORE_CAPTURE:
            take_step = captured(whole_step)
        inputs.copy_(new_inputs)
        targets.copy_(new_targets)
        rate.fill_(job["steps"][index]["learning_rate"])
        start, loss, end = mark_time(on_gpu), take_step(), mark_time(on_gpu)
        if index == 0:
            report(1, loss, None)
        else:
            timed.append((start, loss.clone(), end))
    if on_gpu:
        torch.cuda.synchronize()
    for step, (start, loss, end) in enumerate(timed, 2):
        report(step, loss, start.elapsed_time(end) / 1e3 if on_gpu else end - start)


if __name__ == "__main__":
    main()
