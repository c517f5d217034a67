"""What `compare.py` prints. A row maps each engine that ran a workload to its result."""

import statistics
from collections import defaultdict

from engines import RESET_AFTER
from workloads import WITH_A_GRU, flops, workload

TITLES = {
    "torch": "PyTorch",
    "torch-compile": "`torch.compile`",
    "jax": "JAX",
    "keras": "Keras",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "paddle18": "Paddle 1.8",
}


# These have PyTorch's GRU, so on a model with a GRU they are compared with fluidc running that one.
RESETTING_AFTER = ("torch", "torch-compile", "keras")


def counterpart(engine, name):
    """The fluidc engine that computes the same as this one."""
    is_other_gru = engine in RESETTING_AFTER and workload(name).model in WITH_A_GRU
    return RESET_AFTER if is_other_gru else "fluidc"


def advantages(name, row):
    """fluidc's gain over each peer that ran, the smallest first."""
    gains = {
        engine: row[engine] / row[counterpart(engine, name)]
        for engine in row
        if engine in TITLES and counterpart(engine, name) in row
    }
    return dict(sorted(gains.items(), key=lambda item: item[1]))


def closest_peer(name, row):
    """That peer and fluidc's gain over it, or two Nones."""
    return next(iter(advantages(name, row).items()), (None, None))


def speed_ups(table):
    """Over the closest peer, for each workload that has one."""
    return {name: gain for name, row in table.items() if (gain := closest_peer(name, row)[1])}


def gigaflops(name, row):
    work = flops(workload(name))
    return work / row["fluidc"] / 1e6 if work and "fluidc" in row else None


def plain_line(name, row, is_memory):
    line = f"{name:23} " + "  ".join(f"{engine} {value:.3f}" for engine, value in row.items())
    peer, ratio = closest_peer(name, row)
    if peer:
        line += f"  | {ratio:.2f}x {peer}"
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
        peer, ratio = closest_peer(name, row)
        return {
            "Workload": f"`{name}`",
            f"fluidc, {unit}": figure(row.get("fluidc")),
            f"Closest peer, {unit}": f"{TITLES[peer]}, {figure(row[peer])}" if peer else "",
            "Peers that ran": ", ".join(title for e, title in TITLES.items() if e in row),
            gain: f"**{ratio:.2f}x**" if ratio else "",
            **({} if is_memory else {"GFLOP/s": figure(gigaflops(name, row))}),
            **{f"`{engine}`, {unit}": figure(row.get(engine)) for engine in variants},
        }

    return markdown([cells(name, row) for name, row in table.items()])


def sweep_table(table):
    """A line for each model, over all its shapes."""
    models = defaultdict(dict)
    for name, row in table.items():
        models[name.partition(":")[0]][name] = row

    def cells(model, shapes):
        ratios, rows = list(speed_ups(shapes).values()), shapes.values()
        return {
            "Model": f"`{model}`",
            "Peers that ran": ", ".join(t for e, t in TITLES.items() if any(e in r for r in rows)),
            "Median speed-up": f"{statistics.median(ratios):.1f}x" if ratios else "",
            "Worst": f"{min(ratios):.1f}x" if ratios else "",
            "Shapes won": f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}",
        }

    return markdown([cells(model, shapes) for model, shapes in models.items()])
