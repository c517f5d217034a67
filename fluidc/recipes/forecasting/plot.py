"""`--plot`: the history, the forecast and its band."""

import io
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fluidc.fluid_api.io.folders import write_files
from fluidc.recipes.forecasting.results import BOUNDS
from fluidc.recipes.recipe import Array

if TYPE_CHECKING:
    from fluidc.recipes.forecasting.tables.table import Table

_MOST_SERIES = 12
_FORMATS = ("png", "svg", "pdf")


def write_plot(path: Path, table: "Table", columns: dict[str, Array], target: str) -> None:
    """One chart for each of the first few series."""
    if (kind := path.suffix[1:].lower()) not in _FORMATS:
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, but is '{path}'")
    try:
        from matplotlib.dates import ConciseDateFormatter
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'fluidc[plot]'") from None
    panel, names = table.panel, table.names
    count = min(len(panel.starts), _MOST_SERIES)
    across = 1 if count <= 3 else 2
    down = math.ceil(count / across)
    figure = Figure(figsize=(11, 0.6 + 2.2 * down), layout="constrained")
    shown = np.arange(-max(4 * panel.horizon, 24), 1)
    before = np.maximum(panel.ends[:, None] + shown, panel.starts[:, None])
    earlier, later = table.times_at(before), table.times_at(panel.after(panel.ends))
    median, low, high = (columns[target + end].reshape(later.shape) for end in ("", *BOUNDS))
    for series in range(count):
        chart = figure.add_subplot(down, across, series + 1)
        chart.plot(
            earlier[series], panel.target[before[series]], ".-", c="0.3", ms=3, label="history"
        )
        chart.plot(later[series], median[series], ".-", c="C0", ms=3, label="median")
        chart.fill_between(later[series], low[series], high[series], alpha=0.25, label="10% to 90%")
        title = ", ".join(texts[series] for texts in names.values())
        # A name with dollar signs is no formula.
        chart.set_title(title[:60], parse_math=False)
        chart.set_ylabel(target[:30], parse_math=False)
        if table.step.unit != "number":
            chart.xaxis.set_major_formatter(ConciseDateFormatter(chart.xaxis.get_major_locator()))
    remark = f"The first {count} of {len(panel.starts):,} series" if count < len(later) else None
    handles, labels = chart.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, title=remark)
    figure.savefig(image := io.BytesIO(), format=kind)
    write_files(path.parent, {path.name: lambda file: file.write(image.getvalue())})
