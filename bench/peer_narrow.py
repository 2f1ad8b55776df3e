"""The specialists' forms of the products in src/workloads/narrow.rs."""

import json
from itertools import accumulate
from typing import Any

import torch
from peer_ops import DTYPES, Call, Problem

BLOCK = 128
FP8 = torch.float8_e4m3fn
# Each op's library, as it is called and as it is imported.
LIBRARIES = {
    "matmul_fp8": ("DeepGEMM", "deep_gemm"),
    "matmul_fp8_rowwise": ("cuBLASLt", "torch"),
    "matmul_fp8_tensorwise": ("cuBLASLt", "torch"),
    "matmul_int4": ("Humming", "humming"),
    "grouped": ("DeepGEMM", "deep_gemm"),
    "grouped_fp8": ("DeepGEMM", "deep_gemm"),
}
# For each shape of a grouped product, which library is faster.
FASTEST: dict[tuple[int, ...], int] = {}


def rounded(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """In FP8, with a scale for all along these axes. A card's clock depends on the data."""
    scales = x.abs().amax(axes, keepdim=True).float() / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


def in_blocks(p: Problem, a: Any, b: Any) -> list[Any]:
    """Both in FP8, with scales in the layout that DeepGEMM would otherwise make in each call."""
    (m, k), n = a.shape, b.shape[-2]
    a8, of_a = rounded(a.view(m, -1, BLOCK), (2,))
    b8, of_b = rounded(b.view(-1, BLOCK, k // BLOCK, BLOCK), (1, 3))
    by_columns = torch.empty(k // BLOCK, -(-m // 4) * 4, device=p.device).t()[:m].copy_(of_a[..., 0])
    return [(a8.view(m, k), by_columns), (b8.view(b.shape), of_b.view(*b.shape[:-2], n // BLOCK, -1))]


def seconds(call: Call) -> float:
    function, operands = call
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        function(*operands)
        event.record()
    torch.cuda.synchronize()
    return events[2].elapsed_time(events[-1])


def grouped(p: Problem) -> Call:
    """In 16 bits, the faster of two libraries. DeepGEMM's groups are padded to whole blocks, untimed."""
    import deep_gemm

    groups, m, n, k = p.shape
    shares = list(accumulate(groups + 3 * (group * 37 % groups) for group in range(groups)))
    ends = [m * share // shares[-1] for share in shares]
    owners: list[int] = []
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        owners += [group] * (end - start) + [-1] * ((start - end) % BLOCK)
    a, b = p.normal(len(owners), k), p.normal(groups, n, k)
    rest = [p.normal(len(owners), n), torch.tensor(owners, dtype=torch.int32, device=p.device)]
    if p.op.endswith("fp8"):
        return deep_gemm.m_grouped_fp8_gemm_nt_contiguous, [*in_blocks(p, a, b), *rest]
    offsets = torch.tensor(ends, dtype=torch.int32, device=p.device)
    calls: list[Call] = [
        (deep_gemm.m_grouped_bf16_gemm_nt_contiguous, [a, b, *rest]),
        (lambda a, b: torch._grouped_mm(a, b.transpose(1, 2), offsets), [a[:m], b]),
    ]
    # Every copy of the operands must get the same library.
    return calls[FASTEST.setdefault(tuple(p.shape), min((0, 1), key=lambda index: seconds(calls[index])))]


def build(p: Problem) -> Call:
    if p.op.startswith("grouped"):
        return grouped(p)
    m, n, k = p.shape
    a, b, dtype = p.normal(m, k), p.normal(n, k), DTYPES[p.dtype]
    if p.op == "matmul_int4":
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        config = {"dtype": "int4", "group_size": BLOCK}
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=dtype).to(p.device)
        layer.load_from_unquantized(b)
        layer.transform()
        # Left to itself, it compiles the kernels of every m.
        tuning = json.dumps(
            [row for row in get_heuristics_config(layer.humming_config) if row[0] < m <= row[1]]
        )
        return lambda layer, a: layer(a, tuning_config=tuning), [layer, a]
    if p.op == "matmul_fp8":
        import deep_gemm

        operands = [*in_blocks(p, a, b), p.normal(m, n)]
        return lambda *operands: deep_gemm.fp8_gemm_nt(*operands, compiled_dims="nk"), operands
    (a8, of_a), (b8, of_b) = (rounded(x, (1,) if p.op.endswith("rowwise") else (0, 1)) for x in (a, b))
    return lambda *operands: torch._scaled_mm(*operands, out_dtype=dtype), [
        a8,
        b8.t(),
        of_a,
        of_b.view(1, -1),
    ]
