"""Checks the program `train` against `transformers`, which runs in f32 on the CPU.

training:   from the same weights and batches, the losses of 50 steps; and that what `train` saves loads.
pretrained: the logits of distilbert/distilgpt2, which it downloads.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from gpt2_peer import adamw, batch, clip
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

STEPS, CONTEXT = 50, 64
LOSS_TOLERANCE = 0.02
LEAST_COSINE = 0.999
PRETRAINED = "distilbert/distilgpt2"
PROMPT = "The capital of France is"
# Any text will do, and every Python has this one.
TEXT = Path(argparse.__file__)

Checks = Iterator[tuple[str, bool]]


def run(train: list[str], *arguments: object) -> list[dict[str, Any]]:
    command = [*train, "--json", *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in printed.splitlines()]


def load(name: str | Path) -> Any:
    model, notes = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if isinstance(name, Path) and any(notes.values()):
        sys.exit(f"error: {name} does not load cleanly: {notes}")
    return model


def compare_logits(name: str, model: Any, sample: dict[str, Any]) -> Checks:
    """The prompt went through at once, and the rest a token at a time, with the cache."""
    ours = torch.tensor(sample["logits"], dtype=torch.float64)
    with torch.no_grad():
        theirs = model.eval()(torch.tensor([sample["tokens"]])).logits[0].double()
    cosine = F.cosine_similarity(ours, theirs).min().item()
    # An offset that all logits share raises the cosine, and means nothing.
    centred = F.cosine_similarity(*(x - x.mean(1, keepdim=True) for x in (ours, theirs))).min().item()
    claim = f"{name}: over {len(ours)} positions, the least cosine of the logits is {cosine:.7f}"
    yield f"{claim} ({centred:.5f} if centred)", cosine >= LEAST_COSINE


def training(train: list[str], folder: Path) -> Checks:
    # An odd vocabulary, which `train` pads.
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], vocab_size=501, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    start, end, sizes = folder / "start", folder / "end", ["--context", CONTEXT, "--sample", 8]
    run(train, TEXT, "--tokenizer", folder, "--layers=2", "--width=128", *sizes, "--steps=0", "--out", start)
    settings = ["--steps", STEPS, "--batch=4", "--learning-rate=1e-3", "--warmup=10", "--decay-until", STEPS]
    *steps, sample = run(train, TEXT, "--model", start, *sizes, *settings, "--logits", "--out", end)

    model = load(start).train()
    optimizer, gaps = adamw(model, fused=True), []
    tokens = torch.tensor(AutoTokenizer.from_pretrained(start)(TEXT.read_bytes().decode())["input_ids"])
    for step in steps:
        inputs, targets = batch(tokens, step["starts"], CONTEXT)
        loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        norm = clip(model)
        for group in optimizer.param_groups:
            group["lr"] = step["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        gaps.append([step["loss"] / loss.item() - 1, step["gradient_norm"] / norm.item() - 1])
    loss_gap, norm_gap = torch.tensor(gaps).abs().amax(0).tolist()
    claim = f"the loss goes from {steps[0]['loss']:.3f} to {steps[-1]['loss']:.3f} in {len(steps)} steps"
    claim += f", within {loss_gap:.3%} (the gradient's norm within {norm_gap:.2%})"
    yield claim, loss_gap <= LOSS_TOLERANCE and len(steps) == STEPS
    yield from compare_logits("the saved model", load(end), sample)

    prompt = "naïve\tbytes 灯\n"
    [sample] = run(train, "--steps=0", "--sample=0", "--prompt", prompt, "--out", folder / "bytes")
    saved = AutoTokenizer.from_pretrained(folder / "bytes")
    is_same = saved(prompt)["input_ids"] == sample["tokens"] and saved.decode(sample["tokens"]) == prompt
    yield "the saved tokenizer of bytes gives the same tokens", is_same


def pretrained(train: list[str], _: Path) -> Checks:
    flags = ["--steps=0", "--sample=2", "--temperature=0", "--logits"]
    [sample] = run(train, "--model", PRETRAINED, "--prompt", PROMPT, *flags)
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(PROMPT)["input_ids"]
    yield f"{sample['text']!r} starts with the same tokens", sample["tokens"][: len(tokens)] == tokens
    yield from compare_logits(PRETRAINED, load(PRETRAINED), sample)


def main() -> None:
    parts = {"training": training, "pretrained": pretrained}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", help="the program, such as dist/bin/train")
    parser.add_argument("--device", default="cpu", help="where `train` runs (default: cpu)")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    disable_progress_bar()

    failed = False
    for part in [parts[options.only]] if options.only else parts.values():
        with tempfile.TemporaryDirectory() as folder:
            for claim, holds in part([options.train, "--device", options.device], Path(folder)):
                print(f"{'yes' if holds else 'NO '}  {claim}", flush=True)
                failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main()
