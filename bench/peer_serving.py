"""FlashInfer's form of the ops in src/workloads/serving.rs."""

import math
from itertools import accumulate
from typing import Any

import torch
from peer_ops import DECODING_GROUP, DTYPES, Call, Problem

PAGE = 16
TOP_K = 50
TOP_P = 0.9
DEVIATION = 3.0
WORKSPACE_BYTES = 1 << 28


def serves(op: str) -> bool:
    return op.startswith(("paged", "packed", "sample"))


def attention(p: Problem) -> Call:
    """Its plan is made on the host beforehand, and is not timed."""
    import flashinfer

    def ids(values: list[int]) -> Any:
        return torch.tensor(values, dtype=torch.int32, device=p.device)

    batch, key_heads, longest, size = p.shape
    shrink = 128 if "mixed" in p.op else 1
    keys = [math.ceil(longest / shrink ** (index * 37 % batch / batch)) for index in range(batch)]
    starts, first_pages = [0, *accumulate(keys)], [0, *accumulate(-(-count // PAGE) for count in keys)]
    heads, pages = DECODING_GROUP * key_heads, first_pages[-1]
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=p.device)
    types = {"q_data_type": DTYPES[p.dtype], "kv_data_type": DTYPES[p.dtype]}
    if p.op.startswith("packed"):
        packed = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3")
        packed.plan(ids(starts), ids(starts), heads, key_heads, size, causal=True, **types)
        return packed.run, [p.normal(starts[-1], count, size) for count in (heads, key_heads, key_heads)]

    last_pages = ids([(count - 1) % PAGE + 1 for count in keys])
    table = ids(first_pages), torch.randperm(pages, device=p.device).int(), last_pages
    cache = p.normal(pages, 2, PAGE, key_heads, size)
    if "decode" in p.op:
        paged = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        paged.plan(*table, heads, key_heads, size, PAGE, **types)
        return paged.run, [p.normal(batch, heads, size), cache]
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa3")
    paged.plan(ids(starts), *table, heads, key_heads, size, PAGE, causal=True, **types)
    return paged.run, [p.normal(starts[-1], heads, size), cache]


def sample(p: Problem) -> Call:
    from flashinfer import sampling

    offsets = iter(range(1 << 30))

    def call(logits: Any) -> Any:
        luck = {"seed": 1, "offset": next(offsets)}
        if "top_k" in p.op:
            return sampling.top_k_top_p_sampling_from_logits(logits, TOP_K, TOP_P, **luck)
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), TOP_P, **luck)

    return call, [p.normal() * DEVIATION]


def build(p: Problem) -> Call:
    return sample(p) if p.op.startswith("sample") else attention(p)
