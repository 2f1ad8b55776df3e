"""Times ResNet-50 in bf16, with random weights: the program `classify`, beside compiled PyTorch in a graph.

Both have their channels last and their BatchNorms folded into the convolutions. cuDNN's autotuning is on.
"""

import argparse
import json
import re
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from llama import graph_seconds

SIDE = 224
CLASSES = 1000
BATCHES = (1, 256)
# The width and the depth of each.
STAGES = ((256, 3), (512, 4), (1024, 6), (2048, 3))
STEM = "resnet.embedder.embedder"
BLOCKS = [
    (f"resnet.encoder.stages.{stage}.layers.{index}", width, 2 if stage and not index else 1)
    for stage, (width, depth) in enumerate(STAGES)
    for index in range(depth)
]


def kernels() -> dict[str, Any]:
    shapes, inputs = {STEM: (64, 3, 7, 7)}, 64
    for name, width, _ in BLOCKS:
        narrow = width // 4
        layers = (narrow, inputs, 1, 1), (narrow, narrow, 3, 3), (width, narrow, 1, 1)
        shapes |= {f"{name}.layer.{index}": shape for index, shape in enumerate(layers)}
        shapes |= {f"{name}.shortcut": (width, inputs, 1, 1)} if inputs != width else {}
        inputs = width
    return {name: torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5 for name, shape in shapes.items()}


def write_model(folder: Path, weights: dict[str, Any], head: Any) -> None:
    tensors = {"classifier.1.weight": head, "classifier.1.bias": torch.zeros(CLASSES)}
    for name, weight in weights.items():
        tensors[f"{name}.convolution.weight"] = weight
        for part, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            tensors[f"{name}.normalization.{part}"] = torch.full(weight.shape[:1], value)
    header, body = {}, bytearray()
    for name, tensor in tensors.items():
        offsets = [len(body), len(body) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        body += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet", "num_labels": CLASSES}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))


def write_noise(path: Path) -> None:
    """As a PNG, by hand, so that this needs nothing but PyTorch."""
    rows = F.pad(torch.randint(256, (SIDE, SIDE * 3), dtype=torch.uint8), (1, 0))
    header = b"IHDR" + struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(rows.numpy().tobytes()), b"IEND"
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def ours(program: Path, folder: Path, batch: int) -> float:
    flags = ["--device", "cuda", "--dtype", "bf16", "--time", "--batch", str(batch), "--model", str(folder)]
    command = [str(program), *flags, *[str(folder / "noise.png")] * batch]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"([\d.]+) ms", printed)[0]) / 1e3


def peer(weights: dict[str, Any], head: Any, batch: int) -> Any:
    """A pass, which has been compiled."""

    def placed(images: Any) -> Any:
        return images.to("cuda", torch.bfloat16, memory_format=torch.channels_last)

    layers = {name: (placed(it), placed(it)[:, 0, 0, 0].clone()) for name, it in weights.items()}
    images, head = placed(torch.randn(batch, 3, SIDE, SIDE)), head.to("cuda", torch.bfloat16)

    def conv(x: Any, name: str, stride: int = 1) -> Any:
        weight, bias = layers[name]
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    @torch.compile(dynamic=False, fullgraph=True)
    def forward(x: Any) -> Any:
        x = F.max_pool2d(conv(x, STEM, 2).relu(), 3, 2, 1)
        for name, width, stride in BLOCKS:
            shortcut = x if x.shape[1] == width else conv(x, f"{name}.shortcut", stride)
            x = conv(conv(x, f"{name}.layer.0").relu(), f"{name}.layer.1", stride).relu()
            x = (conv(x, f"{name}.layer.2") + shortcut).relu()
        return F.linear(x.mean((2, 3)), head)

    forward(images)
    return lambda: forward(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classify", type=Path, help="the program")
    parser.add_argument("--no-peer", action="store_true", help="leave out compiled PyTorch")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    weights, head = kernels(), torch.randn(CLASSES, STAGES[-1][0])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder, weights, head)
        write_noise(folder / "noise.png")
        for batch in BATCHES:
            seconds = ours(options.classify, folder, batch)
            theirs = None if options.no_peer else graph_seconds(peer(weights, head, batch))
            beside = f", {theirs / seconds:.2f} of the peer's {theirs * 1e3:.3f} ms" if theirs else ""
            print(f"batch {batch}: {seconds * 1e3:.3f} ms{beside}", flush=True)


if __name__ == "__main__":
    main()
