"""Prints the benchmark's JSON as a summary and tables in Markdown: `bench/tables.py results.json`."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROW_OPS = ("rms_norm", "layer_norm", "softmax", "log_softmax")
# The sweep over widths has as many whole rows as fit in 256 MiB.
SWEEP_BYTES = 1 << 28
SIZES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}


def table(title: str, header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    titles = list(header)
    rule = ["---"] + ["--:"] * (len(titles) - 1)
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in [titles, rule, *lines])


def op(row: Row) -> str:
    return row["name"].split("/")[-3]


def dtype(row: Row) -> str:
    return row["name"].split("/")[-2]


def shape(row: Row) -> str:
    return " x ".join(map(str, row["shape"]))


def ratio(row: Row, baseline: str) -> str:
    """Our speed over a baseline's, in bold if that misses a target."""
    verdicts = [verdict for verdict in row["verdicts"] if verdict["baseline"] == baseline]
    value = verdicts[0]["ratio"] if verdicts else row.get(f"of_{baseline}")
    text = "" if value is None else f"{value:.2f}"
    return f"**{text}**" if any(verdict["met"] is False for verdict in verdicts) else text


def peer(row: Row) -> str:
    """Whom a row's ratio is against."""
    timed = {name: seconds for name, seconds in row["seconds"].items() if name in ("eager", "compiled")}
    if not timed:
        return ""
    if op(row).startswith(("paged", "packed", "sample")):
        return "FlashInfer"
    if op(row).startswith("attention"):
        return "FlashAttention-2" if op(row).endswith("_sm80") else "cuDNN"
    if op(row).startswith("matmul"):
        return "cuBLAS and eager ops" if any(map(op(row).count, ("gelu", "bias", "gated"))) else "cuBLAS"
    return min(timed, key=timed.__getitem__) + (", the faster" if len(timed) > 1 else " alone")


def pivot(
    title: str, rows: list[Row], line: Callable[[Row], str], column: Callable[[Row], str], of: str
) -> str:
    cells = {(line(row), column(row)): ratio(row, of) for row in rows}
    lines, columns = (list(dict.fromkeys(map(key, rows))) for key in (line, column))
    body = ([name, *(cells.get((name, other), "") for other in columns)] for name in lines)
    return table(title, ["", *columns], body)


def is_in_sweep(row: Row) -> bool:
    is_row_op = row["method"] == "bandwidth" and op(row).removesuffix("_backward") in ROW_OPS
    return is_row_op and row["shape"][0] == SWEEP_BYTES // SIZES[dtype(row)] // row["shape"][1]


def has_target(row: Row, work: str) -> bool:
    return any(verdict["work"] == work for verdict in row["verdicts"])


def summary(report: dict[str, Any]) -> str:
    def line(entry: Row) -> list[str]:
        lowest, _ = entry["worst"]
        figures = [str(entry["cases"]), f"{entry['geometric_mean']:.2f}", f"{lowest:.2f}"]
        return [entry["work"], entry["baseline"].replace("one_second", "1 s"), *figures]

    header = ["work", "of", "cases", "geometric mean", "lowest"]
    return table("By family", header, (line(entry) for entry in report["summary"] if entry["worst"]))


def tables(report: dict[str, Any]) -> list[str]:
    rows = [row for row in report["rows"] if not row["failures"]]
    sweep = sorted(filter(is_in_sweep, rows), key=lambda row: (dtype(row), op(row), row["shape"][1]))
    products = [row for row in rows if has_target(row, "Matmul, bf16 and f16")]

    def others(*methods: str) -> list[Row]:
        rest = (row for row in rows if row["method"] in methods and row not in products)
        return [row for row in rest if row not in sweep or "compiled" in row["seconds"]]

    def listing(title: str, chosen: list[Row], baselines: list[str], unit: str = "µs") -> str:
        def line(row: Row) -> list[str]:
            case = f"`{op(row)}` {dtype(row)}, {shape(row)}"
            cells = [case, f"{row['seconds']['ours'] * 1e6:.1f}", *(ratio(row, of) for of in baselines)]
            return [*cells, peer(row)] if "peer" in baselines else cells

        header = ["", unit, *(f"of {of}" for of in baselines)]
        return table(title, [*header, "peer"] if "peer" in baselines else header, map(line, chosen))

    return [
        summary(report),
        pivot(
            "Norms and softmax by width, of copy",
            sweep,
            lambda row: f"`{op(row)}` {dtype(row)}",
            lambda row: str(row["shape"][1]),
            "copy",
        ),
        listing("Memory-bound ops", others("bandwidth"), ["copy", "peer"]),
        pivot(
            "Matmul, of cuBLAS", products, shape, lambda row: f"{op(row)[-2:].upper()} {dtype(row)}", "peer"
        ),
        listing("Other products, and attention", others("arithmetic"), ["peer", "plain"]),
        listing("Small calls in a graph", others("latency"), ["peer"]),
        listing("The host's time to enqueue a call", others("host_time"), ["launch"], "µs on the host"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what `bench --json` wrote")
    results = parser.parse_args().results
    try:
        print("\n".join(tables(json.loads(results.read_text()))), end="")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {results}: {error}")


if __name__ == "__main__":
    main()
