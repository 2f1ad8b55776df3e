"""Times a linear layer with its cross-entropy, forward and backward in bf16.

Its memory is that beyond the operands and the gradients. Ours is a case of `bench`.
The peers are `torch.compile`, Liger, and cut-cross-entropy's exact mode.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

GIB = 1 << 30
BATCHES, CALLS = 5, 6


def compiled() -> Callable[..., Any]:
    return torch.compile(lambda x, weight, targets: F.cross_entropy((x @ weight.T).float(), targets))


def liger() -> Callable[..., Any]:
    op = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    return lambda *operands: op.LigerFusedLinearCrossEntropyFunction.apply(*operands)[0]


def cut_cross_entropy() -> Callable[..., Any]:
    """With no filter, it skips no small gradient."""
    op = importlib.import_module("cut_cross_entropy").linear_cross_entropy
    return lambda *operands: op(*operands, filter_eps=None)


PEERS = {"compiled": compiled, "liger": liger, "cut-cross-entropy": cut_cross_entropy}


def ours(bench: Path, shape: list[int]) -> tuple[float, int]:
    name = "linear_cross_entropy/bf16/" + "x".join(map(str, shape))
    with tempfile.NamedTemporaryFile() as report:
        subprocess.run(
            [str(bench), name, "--peers", "none", "--json", report.name], check=True, capture_output=True
        )
        row = next(row for row in json.load(report)["rows"] if row["name"] == name)
    return row["seconds"]["ours"], row["scratch_bytes"]


def theirs(loss: Callable[..., Any], shape: list[int]) -> tuple[float, int]:
    """The calls are so long that their launches need no graph."""
    rows, width, classes = shape
    x, weight = (torch.randn(size, width, device="cuda", dtype=torch.bfloat16) for size in (rows, classes))
    inputs = [(x * width**-0.5).requires_grad_(), weight.requires_grad_()]
    targets = torch.randint(classes, [rows], device="cuda")

    def call() -> None:
        torch.autograd.grad(loss(*inputs, targets), inputs)

    call()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() + x.nbytes + weight.nbytes
    events = [torch.cuda.Event(enable_timing=True) for _ in range(BATCHES + 1)]
    for event in events:
        for _ in range(CALLS):
            call()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(BATCHES))
    return milliseconds / CALLS / 1e3, torch.cuda.max_memory_allocated() - held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the program")
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[16384, 4096, 128256], help="tokens, width, classes"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    seconds, memory = ours(options.bench, options.shape)
    print(f"warpsmith: {seconds * 1e3:.1f} ms, {memory / GIB:.3f} GiB", flush=True)
    for name in options.peers:
        try:
            its, memory = theirs(PEERS[name](), options.shape)
            print(
                f"{name}: {its * 1e3:.1f} ms, {memory / GIB:.3f} GiB; {its / seconds:.2f} times our time",
                flush=True,
            )
        except ImportError as error:
            print(f"{name}: not run ({error})", flush=True)


if __name__ == "__main__":
    main()
