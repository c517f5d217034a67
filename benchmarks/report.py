"""What `compare.py` prints. A row maps each engine that ran a workload to its result."""

import statistics
from collections import defaultdict

from workloads import flops, workload

TITLES = {
    "torch": "PyTorch",
    "torch-compile": "`torch.compile`",
    "jax": "JAX",
    "keras": "Keras",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "paddle18": "Paddle 1.8",
}


def peers_of(row):
    """The peers that ran, the fastest first."""
    return sorted((engine for engine in row if not engine.startswith("fluidc")), key=row.get)


def advantage(row):
    peers = peers_of(row)
    return row[peers[0]] / row["fluidc"] if peers and "fluidc" in row else None


def gigaflops(name, row):
    work = flops(workload(name))
    return work / row["fluidc"] / 1e6 if work and "fluidc" in row else None


def plain_line(name, row, is_memory):
    line = f"{name:23} " + "  ".join(f"{engine} {value:.3f}" for engine, value in row.items())
    if ratio := advantage(row):
        line += f"  | {ratio:.2f}x {peers_of(row)[0]}"
    if not is_memory and (rate := gigaflops(name, row)):
        line += f"  {rate:.0f} GFLOP/s"
    return line


def markdown(rows):
    """A table of dicts, under the first one's keys."""
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in [rows[0], *map(dict.values, rows)])
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def figure(value):
    """Three significant digits, without an exponent."""
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def workload_table(table, is_memory):
    unit, gain = ("MB", "Saving") if is_memory else ("ms", "Speed-up")
    variants = sorted({e for row in table.values() for e in row if e.startswith("fluidc-")})

    def cells(name, row):
        peers, ratio = peers_of(row), advantage(row)
        fastest = f"{TITLES[peers[0]]}, {figure(row[peers[0]])}" if peers else ""
        return {
            "Workload": f"`{name}`",
            f"fluidc, {unit}": figure(row.get("fluidc")),
            f"{'Smallest' if is_memory else 'Fastest'} peer, {unit}": fastest,
            "Peers that ran": ", ".join(title for e, title in TITLES.items() if e in peers),
            gain: f"**{ratio:.2f}x**" if ratio else "",
            **({} if is_memory else {"GFLOP/s": figure(gigaflops(name, row))}),
            **{f"`{engine}`, {unit}": figure(row.get(engine)) for engine in variants},
        }

    return markdown([cells(name, row) for name, row in table.items()])


def sweep_table(table):
    """A line for each model, over all its shapes."""
    models = defaultdict(list)
    for name, row in table.items():
        models[name.partition(":")[0]].append(row)

    def cells(model, rows):
        ratios = list(filter(None, map(advantage, rows)))
        return {
            "Model": f"`{model}`",
            "Peers that ran": ", ".join(t for e, t in TITLES.items() if any(e in r for r in rows)),
            "Median speed-up": f"{statistics.median(ratios):.1f}x" if ratios else "",
            "Worst": f"{min(ratios):.1f}x" if ratios else "",
            "Shapes won": f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}",
        }

    return markdown([cells(model, rows) for model, rows in models.items()])
