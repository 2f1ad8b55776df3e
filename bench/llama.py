"""Times whole steps of two Llamas with random weights: the program `generate`, beside compiled PyTorch.

Steps have 1024 cached tokens, and ours sample with top-p. The peer has a dense cache and takes the
argmax, in one graph.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

CONTEXT = 1024
PROMPT = 2048
BATCHES = (1, 32)
STEPS = 33
COPY_BYTES = 1 << 28


@dataclass
class Llama:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    head_dim: int
    tie_word_embeddings: bool
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128256
    max_position_embeddings: int = 131072
    model_type: str = "llama"

    def step_bytes(self, batch: int) -> int:
        """The weights and the cache that a step of decoding reads."""
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        weights = (heads + 3 * self.intermediate_size) * self.hidden_size
        cache = batch * CONTEXT * 2 * self.num_key_value_heads * self.head_dim
        return 2 * (self.num_hidden_layers * (weights + cache) + self.vocab_size * self.hidden_size)


MODELS = {"1B": Llama(16, 2048, 8192, 64, True), "8B": Llama(32, 4096, 14336, 128, False)}


def ours(
    program: Path, model: Llama, prompts: list[int], flags: list[str], cold: bool = False
) -> dict[str, float]:
    """The seconds of each line that `generate --timing` prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(asdict(model)))
        command = [
            str(program),
            "--device",
            "cuda",
            "--model",
            folder,
            "--random-weights",
            "--timing",
            "--top-p",
            "0.9",
        ]
        for request, length in enumerate(prompts):
            command += [
                "--ids",
                ",".join(str((request + 7919 * i) % model.vocab_size) for i in range(length)),
            ]
        variables = os.environ | ({"CUDA_CACHE_DISABLE": "1"} if cold else {})
        run = subprocess.run([*command, *flags], capture_output=True, text=True, env=variables, check=False)
    if run.returncode:
        raise SystemExit(run.stderr)
    lines = re.findall(r"^(.+): ([\d.]+) (m?s)", run.stderr, re.MULTILINE)
    return {name: float(time) / (1e3 if unit == "ms" else 1) for name, time, unit in lines}


def decoding(program: Path, model: Llama, batch: int, flags: list[str]) -> float:
    # One step takes all prompts, so that the requests go on together.
    flags = [*flags, "--tokens", str(STEPS), "--chunk", str(batch * CONTEXT)]
    return ours(program, model, [CONTEXT - STEPS // 2] * batch, flags)[f"{batch} tokens of {batch} requests"]


def prefill(program: Path, model: Llama) -> float:
    return ours(program, model, [PROMPT] * 9, ["--tokens", "1"])[f"{PROMPT} tokens of 1 requests"]


def graph_seconds(call: Any) -> float:
    import torch

    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in zip(events[2:], events[3:], strict=False)) / 1e3


def copy_rate() -> float:
    import torch

    x, y = (torch.zeros(COPY_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    return 10 * 2 * COPY_BYTES / graph_seconds(lambda: [y.copy_(x) for _ in range(10)])


def peer(model: Llama, batch: int, tokens: int, keys: int) -> float:
    """One layer is compiled, and serves for all."""
    import torch
    import torch.nn.functional as F

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02

    hidden, size = model.hidden_size, model.head_dim
    heads = [model.num_attention_heads, model.num_key_value_heads, model.num_key_value_heads]
    cos, sin = normal(tokens, size // 2), normal(tokens, size // 2)

    def turn(x: Any) -> Any:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    @torch.compile(dynamic=False, fullgraph=True)
    def layer(x: Any, norms: Any, qkv: Any, out: Any, gate_up: Any, down: Any, cache: list[Any]) -> Any:
        packed = F.linear(F.rms_norm(x, [hidden], norms[0]), qkv).unflatten(-1, (-1, size)).transpose(1, 2)
        q, k, v = packed.split(heads, 1)
        cache[0][:, :, -tokens:], cache[1][:, :, -tokens:] = turn(k), v
        y = F.scaled_dot_product_attention(turn(q), *cache, is_causal=tokens > 1, enable_gqa=True)
        x = x + F.linear(y.transpose(1, 2).flatten(2), out)
        gate, up = F.linear(F.rms_norm(x, [hidden], norms[1]), gate_up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    inner = model.intermediate_size
    shapes = [
        (2, hidden),
        (sum(heads) * size, hidden),
        (hidden, heads[0] * size),
        (2 * inner, hidden),
        (hidden, inner),
    ]
    layers = [
        [*(normal(*shape) for shape in shapes), [normal(batch, heads[1], keys, size) for _ in range(2)]]
        for _ in range(model.num_hidden_layers)
    ]
    table, ids = (
        normal(model.vocab_size, hidden),
        torch.randint(model.vocab_size, (batch, tokens), device="cuda"),
    )

    @torch.no_grad()
    def step() -> Any:
        x = F.embedding(ids, table)
        for weights in layers:
            x = layer(x, *weights)
        return F.linear(F.rms_norm(x[:, -1], [hidden], layers[0][0][0]), table).argmax(-1)

    return graph_seconds(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generate", type=Path, help="the program")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-peer", action="store_true", help="leave out compiled PyTorch")
    options = parser.parse_args()
    program, rate = options.generate, copy_rate()
    print(f"A copy moves {rate / 1e9:.0f} GB/s")
    for name in options.models:
        model = MODELS[name]

        def show(work: str, seconds: float, *sizes: int, name: str = name, model: Llama = model) -> None:
            beside = "" if options.no_peer else f", {peer(model, *sizes) / seconds:.2f} of the peer"
            print(f"{name}, {work}: {seconds * 1e3:.3f} ms{beside}", flush=True)

        for batch in BATCHES:
            seconds, invariant = (
                decoding(program, model, batch, flags) for flags in ([], ["--batch-invariant"])
            )
            share, cost = model.step_bytes(batch) / seconds / rate, invariant / seconds - 1
            show(
                f"batch {batch} ({share:.2f} of copy; invariance costs {cost:.1%})",
                seconds,
                batch,
                1,
                CONTEXT,
            )
            for rounding in ("fp8", "int4"):
                narrow = decoding(program, model, batch, ["--quantize", rounding])
                print(f"  in {rounding}: {narrow * 1e3:.3f} ms, {seconds / narrow:.2f} of bf16", flush=True)
        show(f"a prefill of {PROMPT}", prefill(program, model), 1, PROMPT, PROMPT)
        first = ours(program, model, [CONTEXT], ["--tokens", "1"], cold=True)["first token"]
        print(f"{name}, the first token with the driver's cache off: {first:.2f} s", flush=True)


if __name__ == "__main__":
    main()
