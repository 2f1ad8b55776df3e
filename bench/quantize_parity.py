"""Measures how far `generate --quantize` moves the logits, beside the same rounding in `transformers`.

Both are in bf16. A distance is the root mean square from the unrounded model in f32, over our tokens. Much
of it is an offset of a whole row, which changes no probability, so it is also given without that.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["What is the capital of France?", "Count to five.", "Why is the sky blue?", "Name three birds."]
PROMPTS += ["Once upon a time", "def fibonacci(n):", "Water boils at", "The meeting was moved to"]


def by_blocks(x: Any, rows: int, columns: int, rounded: Callable[[Any], Any]) -> Any:
    """`rounded` takes each block along its last axis."""
    matrix = x.reshape(-1, x.shape[-1]).float()
    padded = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2)
    padded = rounded(blocks.flatten(2)).view(blocks.shape).transpose(1, 2).reshape(padded.shape)
    return padded[: matrix.shape[0], : matrix.shape[1]].reshape(x.shape).to(x.dtype)


def fp8(blocks: Any) -> Any:
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-38)
    return (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales


def int8(groups: Any) -> Any:
    scales = (groups.abs().amax(-1, keepdim=True) * 2 / 255).bfloat16().float().clamp(min=1e-38)
    return (groups / scales).round().clamp(-128, 127) * scales


def int4(groups: Any) -> Any:
    least, greatest = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((greatest - least) / 15).bfloat16().float().clamp(min=1e-38)
    zeros = (-least / scales).round().clamp(max=15)
    return (((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales


ROUNDINGS = {"int8": (1, 128, int8), "fp8": (128, 128, fp8), "int4": (1, 64, int4)}


def rounded_model(name: str, rounding: str, rounds_rows: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = by_blocks(layer.weight.data, *ROUNDINGS[rounding])
            if rounds_rows:
                layer.register_forward_pre_hook(lambda _, inputs: by_blocks(inputs[0], 1, 128, fp8))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generate", help="the program")
    parser.add_argument("roundings", nargs="*", default=list(ROUNDINGS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda", help="that of the program")
    parser.add_argument("--weight-only", action="store_true", help="the device has no FP8 tensor cores")
    parser.add_argument("--tokens", default="8")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    flags = ["--model", options.model, "--device", options.device, "--tokens", options.tokens]
    flags += ["--temperature", "0", "--json", "--logits", "--raw"]
    for rounding in options.roundings:
        command = [options.generate, *flags, "--quantize", rounding, *PROMPTS]
        lines = subprocess.check_output(command, text=True).splitlines()
        peer = rounded_model(options.model, rounding, rounding == "fp8" and not options.weight_only)
        ours, theirs = [], []
        for prompt, answer in zip(PROMPTS, map(json.loads, lines), strict=True):
            ids = tokenizer(prompt)["input_ids"]
            with torch.no_grad():
                whole = torch.tensor([ids + answer["tokens"][:-1]])
                want, got = (model(whole).logits[0, len(ids) - 1 :].float() for model in (exact, peer))
            ours.append(torch.tensor(answer["logits"]) - want)
            theirs.append(got - want)
        for side, errors in (("ours", torch.cat(ours)), ("transformers", torch.cat(theirs))):
            whole, centred = errors.square().mean().sqrt(), errors.var(-1).mean().sqrt()
            print(f"{rounding}, {side}: {whole:.4f}, and {centred:.4f} without the offsets", flush=True)


if __name__ == "__main__":
    main()
