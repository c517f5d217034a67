import pytest

from fluidc.fluid_api.execution.functions import Function


@pytest.fixture
def native_calls(monkeypatch):
    calls, forward = [], Function.forward
    monkeypatch.setattr(Function, "forward", lambda *given: calls.append(1) or forward(*given))
    return calls


@pytest.fixture
def in_float64():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
