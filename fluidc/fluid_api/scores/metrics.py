"""Metrics that are accumulated in Python, from values fetched batch by batch."""

import copy
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ops.values import Array

__all__ = [
    "Accuracy",
    "Auc",
    "ChunkEvaluator",
    "CompositeMetric",
    "EditDistance",
    "MetricBase",
    "Precision",
    "Recall",
]


def _numeric(value: Any, argument: str) -> Any:
    if not isinstance(value, int | float | np.number | np.ndarray):
        raise ValueError(f"{argument} must be a number or an array, not a {type(value).__name__}")
    return value


def _widened(value: Any) -> Any:
    """A Python float, or for an array float64: a float32 total would drop the later batches."""
    return value.astype(np.float64) if isinstance(value, np.ndarray) else float(value)


def _labels_for(preds: Any, labels: Any) -> Array:
    found = np.reshape(_numeric(labels, "labels"), -1)
    if len(found) != len(preds):
        raise ValueError(f"there are {len(preds)} predictions, but {len(found)} labels")
    return found


def _ratio(part: Any, whole: Any) -> Any:
    return part / whole if whole else 0.0


class MetricBase:
    """The base of metrics. Attributes without a leading underscore are the accumulated state."""

    def __init__(self, name: str | None = None) -> None:
        self._name = type(self).__name__ if name is None else str(name)

    def __str__(self) -> str:
        return self._name

    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def reset(self) -> None:
        """Forget every batch: numbers and arrays become zero, and other state None."""
        for key, value in self._state().items():
            if isinstance(value, np.ndarray):
                setattr(self, key, np.zeros_like(value))
            else:
                setattr(
                    self, key, type(value)() if isinstance(value, int | float | np.number) else None
                )

    def get_config(self) -> dict[str, Any]:
        """The metric's name, and a copy of its state."""
        return {"name": self._name, "states": copy.deepcopy(self._state())}

    def update(self, *arguments: Any, **named: Any) -> None:
        """Add a batch."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def eval(self) -> Any:
        """The metric over all batches since the last reset."""
        raise NotImplementedError(f"{type(self).__name__} must define eval")


class CompositeMetric(MetricBase):
    """Several metrics that take the same predictions and labels; `eval` gives a list."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[MetricBase] = []

    def add_metric(self, metric: MetricBase) -> None:
        if not isinstance(metric, MetricBase):
            raise ValueError(f"metric must be a MetricBase, but is a {type(metric).__name__}")
        self._metrics.append(metric)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    def update(self, preds: Array, labels: Array) -> None:
        for metric in self._metrics:
            metric.update(preds, labels)

    def eval(self) -> list[Any]:
        return [metric.eval() for metric in self._metrics]


def _positives(preds: Array, labels: Array) -> tuple[Array, Array]:
    """Which samples are predicted to be 1, and which are."""
    predicted = np.rint(_numeric(preds, "preds")).reshape(-1) == 1
    return predicted, _labels_for(predicted, labels) == 1


class Precision(MetricBase):
    """The share of label 1 among the samples whose probability, `[N, 1]`, rounds to 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fp = 0

    def update(self, preds: Array, labels: Array) -> None:
        predicted, actual = _positives(preds, labels)
        self.tp += int(np.sum(predicted & actual))
        self.fp += int(np.sum(predicted & ~actual))

    def eval(self) -> float:
        return _ratio(self.tp, self.tp + self.fp)


class Recall(MetricBase):
    """The share of the samples with label 1 whose probability, `[N, 1]`, rounds to 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fn = 0

    def update(self, preds: Array, labels: Array) -> None:
        predicted, actual = _positives(preds, labels)
        self.tp += int(np.sum(predicted & actual))
        self.fn += int(np.sum(~predicted & actual))

    def eval(self) -> float:
        return _ratio(self.tp, self.tp + self.fn)


class Accuracy(MetricBase):
    """The mean of the batches' accuracies, weighted by their sizes."""

    # The totals are wide, but as in Fluid a result that is an array has the batches' dtype.
    _dtype: Any = None

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.value: Any = 0.0
        self.weight: Any = 0.0

    def update(self, value: Any, weight: Any) -> None:
        if np.size(_numeric(weight, "weight")) != 1 or weight < 0:
            raise ValueError(f"weight must be one number that is not negative, but is {weight}")
        self._dtype = np.result_type(_numeric(value, "value"), weight, 1.0)
        value, weight = _widened(value), _widened(weight)
        self.value = self.value + value * weight
        self.weight = self.weight + weight

    def eval(self) -> Any:
        if self.weight == 0:
            raise ValueError("Accuracy has no data: call update first")
        mean = self.value / self.weight
        return np.asarray(mean, self._dtype) if isinstance(mean, np.ndarray) else mean


class ChunkEvaluator(MetricBase):
    """Precision, recall and F1, from the three counts that `layers.chunk_eval` gives."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.num_infer_chunks = self.num_label_chunks = self.num_correct_chunks = 0

    def update(self, num_infer_chunks: Any, num_label_chunks: Any, num_correct_chunks: Any) -> None:
        counts = num_infer_chunks, num_label_chunks, num_correct_chunks
        inferred, labelled, correct = (_numeric(count, "a count of chunks") for count in counts)
        self.num_infer_chunks += inferred
        self.num_label_chunks += labelled
        self.num_correct_chunks += correct

    def eval(self) -> tuple[Any, Any, Any]:
        """Numbers, or `[1]` arrays if the counts were such."""
        correct = np.sum(self.num_correct_chunks).item()
        precision = _ratio(correct, self.num_infer_chunks)
        recall = _ratio(correct, self.num_label_chunks)
        return precision, recall, _ratio(2 * precision * recall, precision + recall)


class EditDistance(MetricBase):
    """The mean distance, and the share of sequences with errors, from `layers.edit_distance`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.total_distance = 0.0
        self.seq_num = self.instance_error = 0

    def update(self, distances: Array, seq_num: Any) -> None:
        exact = np.sum(_numeric(distances, "distances") == 0)
        self.seq_num += _numeric(seq_num, "seq_num")
        self.instance_error += seq_num - exact
        self.total_distance = float(self.total_distance) + float(np.sum(_widened(distances)))

    def eval(self) -> tuple[Any, Any]:
        if self.seq_num == 0:
            raise ValueError("EditDistance has no data: call update first")
        return self.total_distance / self.seq_num, self.instance_error / self.seq_num


class Auc(MetricBase):
    """The area under the ROC curve. Column 1 of the predictions is the probability of label 1."""

    def __init__(
        self, name: str | None = None, curve: str = "ROC", num_thresholds: int = 4095
    ) -> None:
        if curve != "ROC":
            raise UnsupportedError(f"curve must be 'ROC', but is {curve!r}")
        super().__init__(name)
        self.positives = np.zeros(num_thresholds + 1, np.int64)
        self.negatives = np.zeros(num_thresholds + 1, np.int64)

    def update(self, preds: Array, labels: Array) -> None:
        if np.ndim(_numeric(preds, "preds")) != 2 or preds.shape[1] < 2:
            raise ValueError(f"preds must have shape [N, 2], but has {list(np.shape(preds))}")
        scores, is_positive = preds[:, 1].astype(np.float64), _labels_for(preds, labels) != 0
        if not np.all((scores >= 0) & (scores <= 1)):
            raise ValueError("preds must be probabilities, from 0 to 1")
        size = len(self.positives)
        bins = (scores * (size - 1)).astype(np.int64)
        self.positives += np.bincount(bins[is_positive], minlength=size)
        self.negatives += np.bincount(bins[~is_positive], minlength=size)

    def eval(self) -> float:
        outranked = np.cumsum(self.negatives) - self.negatives / 2
        pairs = int(self.positives.sum()) * int(self.negatives.sum())
        return _ratio(float(np.sum(self.positives * outranked)), pairs)
