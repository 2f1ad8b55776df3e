"""The benchmark's PyTorch worker: `peer.py DEVICE`. It answers the requests of src/protocol.rs."""

import importlib.util
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any

import peer_narrow
import peer_serving
import peer_vision
import torch
from peer_ops import Call, Problem, build

# Filling this much keeps a GPU busy while the host enqueues the replays, so that they run back to back.
BALLAST_BYTES = 1 << 30
MOST_COMPILERS = 12


class BrokenCapture(Exception):
    """It leaves PyTorch's allocator and generator unusable."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles for one shape. It fails rather than fall back to eager."""
    import torch._inductor.config as inductor

    # Whole problems are compiled side by side instead.
    inductor.compile_threads = 1
    # What was tuned while other compilers shared the GPU must not be kept.
    inductor.autotune_local_cache = False
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def builder(op: str) -> tuple[Callable[[Problem], Call], tuple[str, str] | None]:
    """What makes the op's call, and the name and the module of a library that it needs."""
    if peer_serving.serves(op):
        return peer_serving.build, ("FlashInfer", "flashinfer")
    if op in peer_narrow.LIBRARIES:
        return peer_narrow.build, peer_narrow.LIBRARIES[op]
    return peer_vision.build if peer_vision.serves(op) else build, None


def end_with_parent() -> None:
    """A compiler that outlived a peer which was stopped would disturb every later timing."""

    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def fill_compiler_cache(problem: Problem) -> None:
    if problem.device != "cpu":
        torch.cuda.set_device(problem.device)
    make, library = builder(problem.op)
    function, operands = make(problem)
    (function if library else compiled(function))(*operands)
    del operands
    torch.cuda.empty_cache()


class Peer:
    def __init__(self, device: str) -> None:
        self.device = device
        self.on_gpu = device != "cpu"
        # For each contender, what replays its calls, and all that they use.
        self.entrants: dict[str, tuple[Callable[[], None], object]] = {}
        if self.on_gpu:
            torch.cuda.set_device(device)
            # The default stream cannot be captured.
            torch.cuda.set_stream(torch.cuda.Stream())
            self.ballast = torch.empty(BALLAST_BYTES // 4, device=device)

    def warm(self, problems: list[dict[str, Any]]) -> str:
        """Fills the compiler's cache on disk. A problem that fails here fails again on its own row."""
        compilers = min(len(problems), (os.cpu_count() or 1) - 1, MOST_COMPILERS)
        if compilers > 1 and len(problems) > 3:
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(compilers, context, end_with_parent) as pool:
                for problem in problems:
                    pool.submit(fill_compiler_cache, Problem(**problem, device=self.device))
                # Meanwhile this process imports the compiler too.
                compiled(abs)
        return f"PyTorch {torch.__version__}"

    def capture(self, contender: str, problem: dict[str, Any], calls: int, copies: int) -> str | None:
        """Gives the name of a library that it lacks."""
        make, library = builder(problem["op"])
        if library and not (self.on_gpu and importlib.util.find_spec(library[1])):
            return library[0]
        functions, operands = zip(
            *(make(Problem(**problem, device=self.device)) for _ in range(copies)), strict=True
        )
        function = compiled(functions[0]) if contender == "compiled" else functions[0]
        # Outputs live until their next turn, so that they rotate as the inputs do.
        outputs = [None] * copies

        def run() -> None:
            for turn in range(calls):
                outputs[turn % copies] = None
                outputs[turn % copies] = function(*operands[turn % copies])

        # Compiling, tuning and cuBLAS's workspace must all come before the capture.
        function(*operands[0])
        self.entrants[contender] = (record(run).replay if self.on_gpu else run, run)
        return None

    def replay(self, contender: str, count: int) -> list[float]:
        replay, _ = self.entrants[contender]
        if not self.on_gpu:
            times = []
            for _ in range(count + 1):
                replay()
                times.append(time.perf_counter())
            return [end - start for start, end in pairwise(times)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        self.ballast.zero_()
        for event in events:
            replay()
            event.record()
        self.wait()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]

    def clear(self) -> None:
        if self.entrants:
            self.entrants.clear()
            # Nothing else frees a graph's memory.
            torch.cuda.empty_cache()

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def answer(self, command: str, **arguments: Any) -> dict[str, Any]:
        try:
            reply = {"done": getattr(self, command)(**arguments)}
        except Exception as error:
            reply = {"lost" if isinstance(error, BrokenCapture) else "failed": describe(error)}
        try:
            self.wait()
        except Exception as error:
            reply = {"lost": describe(error)}
        return reply


def record(run: Callable[[], None]) -> Any:
    """As `torch.cuda.graph` does, without its slow collection of garbage."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        run()
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            raise BrokenCapture(error) from error
    return graph


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def main() -> None:
    # Whatever a library prints goes to stderr, and not among the replies.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        peer = Peer(sys.argv[1])
        for line in sys.stdin:
            print(json.dumps(peer.answer(**json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
