"""`paddle.utils.plot`: curves of a training run."""

import os
import sys
from typing import Any

__all__ = ["PlotData", "Ploter"]


class PlotData:
    """The points of one curve."""

    def __init__(self) -> None:
        self.reset()

    def append(self, step: float, value: Any) -> None:
        self.step.append(step)
        self.value.append(value)

    def reset(self) -> None:
        self.step: list[float] = []
        self.value: list[Any] = []


class Ploter:
    """A curve for each title. Drawing needs matplotlib, and `DISABLE_PLOT=True` skips it."""

    def __init__(self, *args: str) -> None:
        self._curves = {title: PlotData() for title in args}
        self._is_disabled = os.environ.get("DISABLE_PLOT") == "True"

    def append(self, title: str, step: float, value: Any) -> None:
        """Add a point to the curve `title`."""
        if title not in self._curves:
            raise ValueError(f"title must be one of {list(self._curves)}, but is {title!r}")
        self._curves[title].append(step, value)

    def plot(self, path: str | os.PathLike[str] | None = None) -> None:
        """Draw the curves into the file `path`, or else into the notebook's cell, if any."""
        display: Any = sys.modules.get("IPython.display")
        if self._is_disabled or (path is None and display is None):
            return
        figure = self._figure()
        if path is None:
            display.clear_output(wait=True)
            display.display(figure)
        else:
            figure.savefig(path)

    def reset(self) -> None:
        """Forget all points."""
        for curve in self._curves.values():
            curve.reset()

    def _figure(self) -> Any:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("Ploter needs matplotlib: pip install 'fluidc[plot]'") from None
        figure, axes = pyplot.subplots()
        # Closed, it can still be drawn, and pyplot does not keep it.
        pyplot.close(figure)
        for title, curve in self._curves.items():
            if curve.step:
                axes.plot(curve.step, curve.value, label=title)
        if axes.lines:
            axes.legend(loc="upper left")
        return figure
