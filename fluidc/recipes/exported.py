"""A recipe's model as an ONNX file, which has `recipe.json` among its metadata.

The model's inner values, such as a tagger's scores, have names in the graph but are no outputs.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc.recipes.folder import DESCRIPTION
from fluidc.recipes.recipe import Array, Feed, Model

_CHECKSUM = "graph sha256"


def hidden_names(model: Model) -> list[str]:
    return [f"fluidc_inner_{number}" for number in range(len(model.inner_values))]


def _checksum(content: Any) -> str:
    return hashlib.sha256(content.graph.SerializeToString()).hexdigest()


def with_notes(path: Path, notes: dict[str, str], hidden_outputs: int) -> bytes:
    """The file with this metadata, and less its last outputs."""
    import onnx

    content = onnx.load_model_from_string(path.read_bytes())
    del content.graph.output[len(content.graph.output) - hidden_outputs :]
    if DESCRIPTION in notes:
        notes = notes | {_CHECKSUM: _checksum(content)}
    onnx.helper.set_model_props(content, notes)
    return content.SerializeToString()


class Export:
    """Runs such a file with ONNX Runtime."""

    def __init__(self, path: Path) -> None:
        try:
            import onnx
            import onnxruntime
        except ImportError:
            raise ImportError(f"running '{path}' needs: pip install onnx onnxruntime") from None
        from google.protobuf.message import DecodeError

        try:
            self._content = onnx.load_model_from_string(path.read_bytes())
        except DecodeError:
            raise ValueError("it is damaged, or is no ONNX file") from None
        notes = {note.key: note.value for note in self._content.metadata_props}
        if DESCRIPTION not in notes:
            raise ValueError("it is not what `fluidc export` makes of a recipe's folder")
        if notes.get(_CHECKSUM) != _checksum(self._content):
            raise ValueError("it is damaged, or its graph has been changed")
        self.description = notes[DESCRIPTION].encode()
        self._runtime = onnxruntime

    def take_over(self, model: Model) -> None:
        """From now on, `model.infer` runs this file."""
        graph = self._content.graph
        for name in hidden_names(model):
            graph.output.add().name = name
        variables = [*model.network.outputs, *model.inner_values]
        self._names = {v.name: out.name for v, out in zip(variables, graph.output, strict=True)}
        options = self._runtime.SessionOptions()
        # Its own threads would not survive a fork.
        options.intra_op_num_threads = 1
        self._session = self._runtime.InferenceSession(self._content.SerializeToString(), options)
        self._inputs = model.network.inputs
        model.other_runtime = self._run
        del self._content

    def _run(self, feed: Feed, fetches: Sequence[fluid.Variable]) -> list[Array]:
        padded, masks = {}, []
        for name in self._inputs:
            padded[name] = rows = np.array(feed[name])
            if isinstance(feed[name], fluid.LoDTensor):
                lengths = np.array(feed[name].recursive_sequence_lengths()[0], np.int64)
                masks.append(mask := np.arange(lengths.max()) < lengths[:, None])
                padded[name] = np.zeros((*mask.shape, *rows.shape[1:]), rows.dtype)
                padded[name][mask], padded[f"{name}_lengths"] = rows, lengths
        results = self._session.run([self._names[fetch.name] for fetch in fetches], padded)
        # Sequences come out padded as the first input is.
        return [
            result[masks[0]] if fetch.lod_level else result
            for fetch, result in zip(fetches, results, strict=True)
        ]
