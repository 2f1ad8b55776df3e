"""Checks the program `generate` against `transformers` in f32: the prompt's ids, the logits and the text.

The peer goes over our tokens, so that one near tie does not part the two for good.
"""

import argparse
import json
import subprocess

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Ours may be so much further from f32 than `transformers` itself is in bf16.
MARGIN = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generate", help="the program")
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?", "Count to five."])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", default="16")
    options = parser.parse_args()
    flags = ["--model", options.model, "--tokens", options.tokens, "--temperature", "0", "--json", "--logits"]
    lines = subprocess.check_output([options.generate, *flags, *options.prompts], text=True).splitlines()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    models = [
        AutoModelForCausalLM.from_pretrained(options.model, dtype=t) for t in (torch.float32, torch.bfloat16)
    ]
    passed = True
    for prompt, ours in zip(options.prompts, map(json.loads, lines), strict=True):
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        with torch.no_grad():
            whole = torch.tensor([ids + ours["tokens"][:-1]])
            exact, rounded = (model(whole).logits[0, len(ids) - 1 :].float() for model in models)
        error, usual = (
            (logits - exact).abs().max().item() for logits in (torch.tensor(ours["logits"]), rounded)
        )
        same = (exact.argmax(-1) == torch.tensor(ours["tokens"])).sum().item()
        text = tokenizer.decode(ours["tokens"], skip_special_tokens=True)
        print(f"{ours['text']!r}: {same} of {len(exact)} tokens")
        print(f"  logits within {error:.3f}, and bf16's within {usual:.3f}")
        passed &= error <= MARGIN * usual and text == ours["text"]
    raise SystemExit(0 if passed else "they differ")


if __name__ == "__main__":
    main()
