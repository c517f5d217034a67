"""The tables that `compare.py` prints."""

from report import closest_peer, sweep_table, workload_table


def test_a_row_names_its_peers_and_counts_the_fastest():
    table = {
        "gru_infer": {"fluidc": 2.0, "fluidc-blas": 2.5, "onnxruntime": 9.0, "jax": 5.0},
        "translate_beam": {"fluidc": 120.0},
    }
    assert workload_table(table, is_memory=False).splitlines()[2:] == [
        "| `gru_infer` | 2.00 | JAX, 5.00 | JAX, ONNX Runtime | **2.50x** | 201 | 2.50 |",
        "| `translate_beam` | 120 |  |  |  |  |  |",
    ]


def test_pytorch_is_compared_with_fluidc_running_its_gru():
    row = {"fluidc": 2.0, "fluidc-reset-after": 4.0, "torch": 6.0, "jax": 5.0}
    assert closest_peer("gru_train", row) == ("torch", 1.5)
    assert closest_peer("lstm_train", row) == ("jax", 2.5)


def test_the_sweep_counts_wins_and_losses():
    table = {f"lstm_infer:{n}x1x16": {"fluidc": 2.0, "torch": n} for n in (1, 4, 12)}
    assert sweep_table(table).endswith("| `lstm_infer` | PyTorch | 2.0x | 0.5x | 2 of 3 |")
