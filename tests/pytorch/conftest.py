import pytest


@pytest.fixture
def native_calls(monkeypatch):
    bridge = pytest.importorskip("fluidc.torch.bridge")
    calls, forward = [], bridge._forward
    monkeypatch.setattr(bridge, "_forward", lambda *given: calls.append(1) or forward(*given))
    return calls


@pytest.fixture
def in_float64():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
