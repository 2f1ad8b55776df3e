"""Times a training step of GPT-2 124M: the program `train`, beside PyTorch eager and compiled.

Each runs alone on the GPU, in a new process, on the same batches, with its step as one CUDA graph.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

GIB = 1 << 30
# These differ from `compiled` only in the optimiser. They reuse its compiled model, so their start is warm.
OTHER_OPTIMISERS = ["compiled-formula", "compiled-adamw"]
EVERY_PEER = ["eager", "compiled", *OTHER_OPTIMISERS]
PEERS = {"none": [], **{peer: [peer] for peer in EVERY_PEER}, "all": EVERY_PEER}
# The steps before this one warm up.
FIRST_TIMED_STEP = 10
LONGEST_COLD_START = 10.0
LOSS_TOLERANCE = 0.02
# Beside the fastest peer.
LEAST_SPEED, MOST_MEMORY = 1.3, 0.85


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

    cold_start: float | None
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


class RunFailed(Exception):
    pass


def measure(command: list[str], cache: Path, patience: float) -> Result:
    """The start is cold unless the compilers' `cache` exists."""
    is_cold = not cache.exists()
    cache.mkdir(exist_ok=True)
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    environment = os.environ | caches | {"CUDA_CACHE_DISABLE": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        watchdog = threading.Timer(patience, process.kill)
        watchdog.start()
        try:
            lines = [(time.perf_counter() - start, line) for line in process.stdout or []]
            process.wait()
        finally:
            watchdog.cancel()
    if process.returncode:
        raise RunFailed(f"status {process.returncode} after {time.perf_counter() - start:.0f} s")
    steps = [(seconds, json.loads(line)) for seconds, line in lines if line.startswith('{"step"')]
    return Result(steps[0][0] if is_cold else None, [step for _, step in steps])


def show(name: str, result: Result, problem: Problem) -> None:
    rate = problem.batch * problem.context / result.seconds
    figures = f"{result.seconds * 1e3:.2f} | {rate:.0f} | {result.memory_bytes / GIB:.2f}"
    start = "warm" if result.cold_start is None else f"{result.cold_start:.1f}"
    print(f"| {name} | {figures} | {start} | {result.steps[-1]['loss']:.4f} |", flush=True)


def judge(results: dict[str, Result], peers: list[str]) -> bool:
    """Prints the targets, and says whether the results are right. A missed target is only reported."""
    ours = results["warpsmith"]
    checks = {"two runs give the same bits": ours.values() == results["warpsmith again"].values()}
    sound = {}
    for peer in peers:
        if peer not in results:
            checks[f"{peer} runs"] = False
            continue
        # The initial weights and the masks are other draws from the same distributions.
        gap = abs(ours.steps[-1]["loss"] / results[peer].steps[-1]["loss"] - 1)
        checks[f"last loss {gap:.2%} from {peer}'s"] = gap <= LOSS_TOLERANCE
        if gap <= LOSS_TOLERANCE:
            sound[peer] = results[peer]
    is_prompt = ours.cold_start is not None and ours.cold_start <= LONGEST_COLD_START
    targets = {f"first step within {LONGEST_COLD_START:.0f} s": is_prompt}
    if sound:
        name, fastest = min(sound.items(), key=lambda peer: peer[1].seconds)
        speed = fastest.seconds / ours.seconds
        targets[f"speed {speed:.3f} of {name}, the fastest peer, where {LEAST_SPEED} is the target"] = (
            speed >= LEAST_SPEED
        )
        memory = ours.memory_bytes / fastest.memory_bytes
        targets[f"{memory:.3f} of its memory, where {MOST_MEMORY} is"] = memory <= MOST_MEMORY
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
    parser.add_argument("--patience", type=float, default=120, help="the seconds that each run may take")
    options = parser.parse_args()
    problem = REHEARSAL if options.device == "cpu" else Problem()
    # A bundle unpacks at its first use, which is no part of a start.
    subprocess.run([options.train, "--help"], check=True, stdout=subprocess.DEVNULL)

    results: dict[str, Result] = {}

    def run(name: str, command: list[str], cache: Path) -> None:
        try:
            results[name] = measure(command, cache, options.patience)
        except RunFailed as failure:
            if name not in EVERY_PEER:
                sys.exit(f"error: `{' '.join(command)}` failed: {failure}")
            print(f"| {name} | failed: {failure} | | | | |", flush=True)
            return
        show(name, results[name], problem)
        if options.json:
            options.json.write_text(json.dumps({name: asdict(result) for name, result in results.items()}))

    print("| | ms a step | tokens/s | GiB | s to the first step | last loss |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_text(problem, Path(folder))
        flags = [f"--{name}={value}" for name, value in asdict(problem).items() if name != "vocabulary"]
        flags += [f"--tokenizer={folder}", f"--device={options.device}", "--sample=0", "--json"]
        for name in ["warpsmith", "warpsmith again"]:
            run(name, [options.train, f"{folder}/text.txt", *flags], Path(folder, name))

        job = Path(folder, "job.json")
        job.write_text(json.dumps(asdict(problem) | {"tokens": tokens, "steps": results["warpsmith"].steps}))
        script = Path(__file__).with_name("gpt2_peer.py")
        for peer in PEERS[options.peers]:
            cache = Path(folder, "compiled" if peer in OTHER_OPTIMISERS else peer)
            run(peer, [sys.executable, "-B", str(script), peer, options.device, str(job)], cache)
    sys.exit(0 if judge(results, PEERS[options.peers]) else 1)


if __name__ == "__main__":
    main()
