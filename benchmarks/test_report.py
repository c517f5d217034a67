"""The tables that `compare.py` prints."""

from report import sweep_table, workload_table


def test_a_row_names_its_peers_and_counts_the_fastest():
    table = {
        "gru_infer": {"fluidc": 2.0, "fluidc-blas": 2.5, "torch": 9.0, "jax": 5.0},
        "translate_beam": {"fluidc": 120.0},
    }
    assert workload_table(table, is_memory=False).splitlines()[2:] == [
        "| `gru_infer` | 2.00 | JAX, 5.00 | PyTorch, JAX | **2.50x** | 201 | 2.50 |",
        "| `translate_beam` | 120 |  |  |  |  |  |",
    ]


def test_the_sweep_counts_wins_and_losses():
    table = {f"gru_infer:{n}x1x16": {"fluidc": 2.0, "torch": n} for n in (1, 4, 12)}
    assert sweep_table(table).endswith("| `gru_infer` | PyTorch | 2.0x | 0.5x | 2 of 3 |")
