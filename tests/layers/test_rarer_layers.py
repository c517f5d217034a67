"""What Paddle cannot be compared with: random draws, layers that fail there, and bad input."""

import numpy as np
import pytest
from support import Given, tensor_named

import fluidc as fluid
from fluidc import contrib, layers


def test_samples_follow_their_distributions():
    given = Given("float32")
    low = given.values([[1, 10]], "float32")
    uniform, normal = given.run(
        layers.Uniform(low, low + 2.0).sample([4000], 1),
        layers.Normal([1.0, 10.0], [2.0, 0.5]).sample([4000], 1),
    )
    np.testing.assert_allclose([uniform.min(0), uniform.max(0)], [[[1, 10]], [[3, 12]]], atol=0.02)
    np.testing.assert_allclose([normal.mean(0), normal.std(0)], [[1, 10], [2, 0.5]], atol=0.15)


def test_shuffles_differ_without_a_seed():
    given = Given()
    x = given.floats(30, 2)
    rows, first, second = given.run(x, contrib.shuffle_batch(x), contrib.shuffle_batch(x))
    assert sorted(first.tolist()) == sorted(rows.tolist()) and (first != second).any()


def test_load_reads_a_saved_variable_in_each_run(tmp_path):
    exe, saved = fluid.Executor(), layers.create_global_var([2], 3, "float32", True, name="saved")
    exe.run(fluid.default_startup_program())
    fluid.io.save_vars(exe, str(tmp_path), vars=[saved])
    out, half = layers.create_tensor("float32"), layers.create_tensor("float32")
    layers.load(out, tmp_path / "saved")
    layers.load(half, tmp_path / "saved", load_as_fp16=True)
    doubled, halves = exe.run(fetch_list=[out * 2, half])
    assert doubled.tolist() == [6, 6] and halves.dtype == np.float16
    layers.load(layers.create_tensor("int64", "ids"), tmp_path / "saved")
    with pytest.raises(ValueError, match=r"'ids' is int64.*holds float32\[2\]"):
        exe.run()


def test_adamw_is_adam_after_a_decay_and_a_test_clone_has_neither():
    weight = layers.create_parameter(
        [1], "float32", "w", None, False, fluid.initializer.Constant(2)
    )
    fluid.optimizer.AdamW(0.1, weight_decay=0.25).minimize(layers.mean(weight))
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    exe.run()
    exe.run(fluid.default_main_program().clone(for_test=True))
    np.testing.assert_allclose(np.array(tensor_named("w")), [2 - 0.1 * 0.25 * 2 - 0.1], rtol=1e-5)


def test_a_cell_keeps_its_normalized_weights():
    cell, x = layers.GRUCell(3, fluid.WeightNormParamAttr(1)), fluid.data("x", [-1, 3])
    cell(x, x)
    first = fluid.default_main_program().all_parameters()
    cell(x, x)
    assert len(fluid.default_main_program().all_parameters()) == len(first) == 6


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda g: layers.index_sample(g.floats(1, 2), g.values([[2]])), "outside the valid range"),
        (lambda g: layers.crop(g.floats(2, 2), [2, 2], [1, 0]), "does not fit"),
        (lambda g: layers.shard_index(g.values([[9]]), 8, 2, 0), "id 9"),
        (lambda g: layers.trace(g.floats(2, 2), 0, 1, -1), "different axes"),
        (lambda g: layers.cross(g.floats(2, 2), g.floats(2, 2)), "axis of size 3"),
        (lambda g: layers.center_loss(g.floats(1, 2), g.values([5]), 2, 0.1, None), "label 5"),
        (lambda g: layers.conv2d_transpose(g.floats(1, 1, 2, 2), 1, 9, 2), "output_size must"),
        (lambda g: layers.split_lod_tensor(g.floats(2, 1), g.floats(3, 1) > 0)[0], "has 3 rows"),
        (lambda g: contrib.partial_sum([g.floats(2, 3)], 2, 2), "3 columns"),
        (
            lambda g: contrib.sequence_topk_avg_pooling(*[g.floats(3, 1, lod=[[3]])] * 3, [1], 1),
            "are 9 numbers",
        ),
    ],
)
def test_bad_input_names_the_line(build, words):
    given = Given()
    with pytest.raises(ValueError, match=words) as caught:
        given.run(build(given))
    assert "test_rarer_layers.py" in str(caught.value)
