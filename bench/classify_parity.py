"""Checks the program `classify` against `transformers` in f32, from the files to the logits.

Each file is first saved as a PNG, since decoders of JPEG differ in their last bits.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification
from transformers.image_utils import load_image

# The two resize with different roundings, which moves a few pixels by one step in 255.
TOLERANCE = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classify", help="the program")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="microsoft/resnet-50")
    options = parser.parse_args()
    processor = AutoImageProcessor.from_pretrained(options.model)
    model = AutoModelForImageClassification.from_pretrained(options.model, dtype=torch.float32)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for file in options.files:
            image, lossless = load_image(file), Path(folder) / "image.png"
            image.save(lossless)
            printed = subprocess.check_output(
                [options.classify, "--model", options.model, "--json", lossless]
            )
            ours = json.loads(printed)
            with torch.no_grad():
                logits = model(**processor(image, return_tensors="pt")).logits[0]
            error = (torch.tensor(ours["logits"]) - logits).abs().max().item()
            print(f"{file}: {ours['labels'][0]['label']}, logits within {error:.1e}")
            passed &= error <= TOLERANCE
    raise SystemExit(0 if passed else "they differ")


if __name__ == "__main__":
    main()
