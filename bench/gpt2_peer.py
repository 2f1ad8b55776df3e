"""PyTorch's side of gpt2.py: `gpt2_peer.py eager|compiled DEVICE JOB`. It prints a line of JSON a step."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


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
        x = self.final_norm(self.blocks(self.tokens(tokens) + self.positions.weight))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """With the constants of `train`."""
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, fused=True)


def update(loss: Tensor, model: nn.Module, optimizer: torch.optim.AdamW, learning_rate: float) -> Tensor:
    """The rest of a step. It returns the gradient's norm."""
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return norm


def batch(tokens: Tensor, starts: list[int], context: int) -> tuple[Tensor, Tensor]:
    """The tokens of each window, and their targets."""
    windows = torch.stack([tokens[start : start + context + 1] for start in starts])
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def main() -> None:
    contender, device, job = sys.argv[1], torch.device(sys.argv[2]), json.loads(Path(sys.argv[3]).read_text())
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    torch.manual_seed(0)
    with device:
        model, tokens = Gpt2(job), torch.tensor(job["tokens"])
    forward = torch.compile(model, dynamic=False, fullgraph=True) if contender == "compiled" else model
    optimizer = adamw(model)
    batches = [batch(tokens, step["starts"], job["context"]) for step in job["steps"]]

    def take_step(index: int) -> tuple[Tensor, Any]:
        backend = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.MATH
        with torch.autocast(device.type, torch.bfloat16), sdpa_kernel(backend):
            loss = forward(*batches[index])
        update(loss, model, optimizer, job["steps"][index]["learning_rate"])
        if not on_gpu:
            return loss.detach(), time.perf_counter()
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        return loss.detach(), end

    def report(step: int, loss: Tensor, seconds: float | None) -> None:
        line = {"step": step, "loss": loss.item(), "seconds": seconds}
        print(json.dumps(line | {"memory_bytes": torch.cuda.max_memory_allocated()}), flush=True)

    steps = [take_step(0)]
    # The peak is that of the later steps, and not of the compiler's trials.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    report(1, steps[0][0], None)
    # Unlike `train`, this neither uploads nor waits between steps, so the GPU never waits for Python.
    steps += [take_step(index) for index in range(1, len(batches))]
    if on_gpu:
        torch.cuda.synchronize()
    for step, ((_, start), (loss, end)) in enumerate(pairwise(steps), 2):
        report(step, loss, start.elapsed_time(end) / 1e3 if on_gpu else end - start)


if __name__ == "__main__":
    main()
