"""The `onnx` package's own node tests, for each operator that can be imported."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest
from onnx_support import onnx

from fluidc.errors import UnsupportedError
from fluidc.onnx import InferenceSession
from fluidc.onnx.importing.table import CONVERTERS, NEWEST_OPSET

# All that a refusal may name. No other case may be refused, and none may give a wrong result.
REFUSED = {
    "the engine lacks the dtype": r"(outputs|tensors) of |with (to|\w*type)=",
    "a sequence model has no third axis for windows": "over more than two axes",
    "it is for training": "BatchNormalization (with training_mode|in training)",
    "it is for images": "Resize with |MaxPool with indices|Resize of opset 10",
    "no exporter writes it": "Einsum of a diagonal|with reduction='mean'|with block_size",
    "it is older than what exporters write": r"opset [1-6] |Scan of opset 8",
    "it needs another operator": r"^(Optional\w*|SequenceMap)$",
}
# These are refused only in a run, since it takes their inputs to tell.
REFUSED_IN_A_RUN = {
    "test_training_dropout(_default)?(_mask)?$": "training mode",
    "test_convtranspose_3d$": "one or two axes",
}


def node_cases():
    """Importing one of the package's modules computes its cases, so the others are left alone."""
    from onnx.backend.test.case import node

    wanted = {type.lower() for type in CONVERTERS} | {"constant", "rangeop"}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node.__name__}.{module.name}")
    # The expanded ones spell an operator in others, which have cases of their own.
    return [case for case in node._NodeTestCases if "_expanded" not in case.name]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def passes(case):
    """False if it is refused for one of the reasons above."""
    if max(each.version for each in case.model.opset_import) > NEWEST_OPSET:
        return False
    try:
        session = InferenceSession(case.model.SerializeToString())
    except UnsupportedError as error:
        for missing in str(error).partition("support: ")[2].split(", "):
            assert re.search("|".join(REFUSED.values()), missing), f"{case.name}: {missing}"
        return False
    late = [cause for name, cause in REFUSED_IN_A_RUN.items() if re.match(name, case.name)]
    for inputs, outputs in case.data_sets:
        feed = {x.name: as_array(v) for x, v in zip(session.get_inputs(), inputs, strict=True)}
        if late:
            with pytest.raises(ValueError, match=late[0]):
                session.run(None, feed)
            return False
        for found, wanted in zip(session.run(None, feed), map(as_array, outputs), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(found, wanted, case.rtol, 1e-6, err_msg=case.name)
    return True


def test_each_case_passes_or_is_refused_for_a_listed_reason():
    cases = node_cases()
    passed = sum(map(passes, cases))
    print(f"{passed} of {len(cases)} cases pass")
    assert passed > 0.7 * len(cases)
