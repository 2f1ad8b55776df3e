"""Times a training step of GPT-2 124M: the program `train`, beside PyTorch eager and compiled.

Each runs alone on the GPU, in a new process with empty compiler caches, on the same batches.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

GIB = 1 << 30
PEERS = {"none": [], "eager": ["eager"], "compiled": ["compiled"], "all": ["eager", "compiled"]}
# The steps before this one warm up.
FIRST_TIMED_STEP = 10
LONGEST_COLD_START = 10.0
LOSS_TOLERANCE = 0.02


@dataclass
class Problem:
    layers: int = 12
    width: int = 768
    heads: int = 12
    context: int = 1024
    batch: int = 16
    dropout: float = 0.1
    steps: int = 40
    vocabulary: int = 50304


REHEARSAL = Problem(layers=1, width=64, heads=1, context=16, batch=4, steps=12, vocabulary=320)


@dataclass
class Result:
    """`steps` are the lines of `train --json`, or the peer's like them."""

    cold_start: float
    steps: list[dict[str, Any]]

    @property
    def seconds(self) -> float:
        return statistics.median(step["seconds"] for step in self.steps[FIRST_TIMED_STEP:])

    @property
    def memory_bytes(self) -> int:
        return max(step["memory_bytes"] for step in self.steps)

    def values(self) -> list[tuple[float, float]]:
        return [(step["loss"], step["gradient_norm"]) for step in self.steps]


def write_text(problem: Problem, folder: Path) -> list[int]:
    """Random words with the frequencies of a language's, so that the loss falls, and their tokenizer."""
    words = range(problem.vocabulary)
    tokens = random.Random(0).choices(words, [1 / (word + 1) for word in words], k=200_000)
    (folder / "text.txt").write_text(" ".join(map(str, tokens)))
    model = {"type": "WordLevel", "vocab": {str(word): word for word in words}, "unk_token": "0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tokens


def measure(command: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        cold = {"CUDA_CACHE_DISABLE": "1", "TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | cold, text=True) as process:
            lines = [(time.perf_counter() - start, json.loads(line)) for line in process.stdout or []]
    if process.returncode:
        sys.exit(f"error: `{' '.join(command)}` failed")
    return Result(lines[0][0], [line for _, line in lines if "step" in line])


def show(name: str, result: Result, problem: Problem) -> None:
    rate = problem.batch * problem.context / result.seconds
    figures = f"{result.seconds * 1e3:.2f} | {rate:.0f} | {result.memory_bytes / GIB:.2f}"
    print(f"| {name} | {figures} | {result.cold_start:.1f} | {result.steps[-1]['loss']:.4f} |", flush=True)


def judge(results: dict[str, Result]) -> bool:
    """Prints the targets, and says whether the results are right. A missed target is only reported."""
    ours = results["warpsmith"]
    targets = {f"first step within {LONGEST_COLD_START:.0f} s": ours.cold_start <= LONGEST_COLD_START}
    if compiled := results.get("compiled"):
        targets[f"speed {compiled.seconds / ours.seconds:.3f} of compiled"] = ours.seconds <= compiled.seconds
        targets["no more memory than compiled"] = ours.memory_bytes <= compiled.memory_bytes
    checks = {"two runs give the same bits": ours.values() == results["warpsmith again"].values()}
    for peer in results.keys() & PEERS["all"]:
        # The initial weights and the masks are other draws from the same distributions.
        gap = abs(ours.steps[-1]["loss"] / results[peer].steps[-1]["loss"] - 1)
        checks[f"last loss {gap:.2%} from {peer}'s"] = gap <= LOSS_TOLERANCE
    print()
    for claim, holds in (targets | checks).items():
        print(f"{'yes' if holds else 'NO '}  {claim}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="the program, such as dist/bin/train")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to rehearse on a tiny model")
    parser.add_argument("--peers", choices=PEERS, default="all")
    parser.add_argument("--json", type=Path, help="write every step's figures to this file")
    options = parser.parse_args()
    problem = REHEARSAL if options.device == "cpu" else Problem()
    # A bundle unpacks at its first use, which is no part of a start.
    subprocess.run([options.train, "--help"], check=True, stdout=subprocess.DEVNULL)

    results: dict[str, Result] = {}

    def run(name: str, command: list[str]) -> None:
        results[name] = measure(command)
        show(name, results[name], problem)
        if options.json:
            options.json.write_text(json.dumps({name: asdict(result) for name, result in results.items()}))

    print("| | ms a step | tokens/s | GiB | s to the first step | last loss |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_text(problem, Path(folder))
        flags = [f"--{name}={value}" for name, value in asdict(problem).items() if name != "vocabulary"]
        flags += [f"--tokenizer={folder}", f"--device={options.device}", "--sample=0", "--json"]
        for name in ["warpsmith", "warpsmith again"]:
            run(name, [options.train, f"{folder}/text.txt", *flags])

        job = Path(folder, "job.json")
        job.write_text(json.dumps(asdict(problem) | {"tokens": tokens, "steps": results["warpsmith"].steps}))
        script = Path(__file__).with_name("gpt2_peer.py")
        for peer in PEERS[options.peers]:
            run(peer, [sys.executable, "-B", str(script), peer, options.device, str(job)])
    sys.exit(0 if judge(results) else 1)


if __name__ == "__main__":
    main()
