"""A cell or a decoder's function keeps its weights, and a branch keeps its own."""

import functools
import itertools

import numpy as np
import pytest
from support import Given, fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.programs import quirks


def names():
    return [parameter.name for parameter in fluid.default_main_program().all_parameters()]


class Cell(layers.RNNCell):
    state_shape = (4,)

    def call(self, x, h):
        h = layers.fc(layers.concat([x, h], 1), 4, act="tanh", bias_attr=False)
        return h, h


class Derived(Cell):
    def call(self, x, h):
        return super().call(x, h)


class Stack(Cell):
    def __init__(self):
        self.cells = [Cell(), layers.GRUCell(4), Cell()]

    def call(self, x, h):
        for cell in self.cells:
            x, h = cell(x, h)
        return x, h


class MakesItsParts(Cell):
    """One parameter only on its first call, and new cells in each."""

    gain = None

    def call(self, x, h):
        if self.gain is None:
            self.gain = layers.create_parameter([4], "float32")
        x, h = Cell()(x * self.gain, layers.layer_norm(h))
        return layers.GRUCell(4)(x, h)


def embed(ids):
    return fluid.embedding(ids, [4, 4], param_attr="table")


def teacher_forced(cell, x):
    helper = layers.TrainingHelper(x, fluid.data("lengths", [-1], "int64"))
    layers.dynamic_decode(layers.BasicDecoder(cell, helper), x[:, 0])


USES = {
    "called": lambda cell, x: cell(x[:, 0], x[:, 1]),
    "call": lambda cell, x: cell.call(x[:, 0], x[:, 1]),
    "teacher forced": teacher_forced,
    "beam search": lambda cell, x: layers.dynamic_decode(
        layers.BeamSearchDecoder(cell, 0, 1, 2, embed), x[:, 0], max_step_num=3
    ),
}


@pytest.mark.parametrize("make", [Cell, Derived, Stack, MakesItsParts])
def test_every_use_of_a_cell_has_the_same_weights(make):
    given, cell = Given("float32"), make()
    x = given.floats(2, 3, 4)
    first, own = layers.rnn(cell, x)[0], names()
    first, second, other = given.run(first, layers.rnn(cell, x)[0], layers.rnn(make(), x)[0])
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, other)
    for use in USES.values():
        use(cell, x)
    assert len(set(names()) - {"table"}) == 2 * len(own)


def test_the_cells_of_a_stack_have_their_own_weights():
    layers.rnn(Stack(), fluid.data("x", [-1, 3, 4]))
    assert [name for name in names() if name.startswith("fc")] == ["fc_0.w_0", "fc_1.w_0"]


def test_a_cell_stays_frozen_and_later_layers_keep_their_numbers():
    cell, x = Cell(), fluid.data("x", [-1, 3, 4])
    layers.rnn(cell, x)
    (weight,) = fluid.default_main_program().all_parameters()
    weight.trainable = False
    layers.fc(layers.rnn(cell, x)[1], 2, bias_attr=False)
    assert names() == ["fc_0.w_0", "fc_2.w_0"] and not weight.trainable


def test_under_the_alias_each_use_has_new_weights(paddles_quirks):
    cell, x = Cell(), fluid.data("x", [-1, 3, 4])
    layers.rnn(cell, x), layers.rnn(cell, x)
    assert names() == ["fc_0.w_0", "fc_1.w_0"]


def test_a_cell_brings_its_weights_into_another_program():
    cell, x = Cell(), fluid.data("x", [-1, 3, 4])
    layers.fc(x, 2, bias_attr=False)
    layers.rnn(cell, x)
    with fresh_state():
        state = layers.rnn(cell, fluid.data("x", [-1, 3, 4]))[1]
        assert names() == ["fc_1.w_0"]
        with pytest.raises(ValueError, match=r"'fc_1.w_0' is the name both.*param_attr"):
            layers.fc(layers.concat([state, state], 1), 4)


def test_a_use_that_cannot_share_is_refused():
    class Moody(Cell):
        def call(self, x, h, is_training):
            if is_training:
                return layers.fc(x, 4), h
            return layers.fc(h, 4), h

    cell, moody, x = Cell(), Moody(), fluid.data("x", [-1, 3, 4])
    layers.rnn(cell, x), layers.rnn(moody, x, is_training=True)
    with pytest.raises(ValueError, match=r"'fc_0.w_0' is \[8, 4\].*make another one"):
        layers.rnn(cell, fluid.data("wide", [-1, 3, 9]))
    with pytest.raises(ValueError, match=r"builds other layers.*param_attr"):
        layers.rnn(moody, x, is_training=False)


def greedy(embedding_fn, output_fn):
    helper = layers.GreedyEmbeddingHelper(embedding_fn, fluid.data("start", [-1], "int64"), 1)
    decoder = layers.BasicDecoder(layers.GRUCell(4, "cell", False), helper, output_fn)
    layers.dynamic_decode(decoder, fluid.data("state", [-1, 4]), max_step_num=3)


def beams(embedding_fn, output_fn):
    cell = layers.GRUCell(4, "cell", False)
    decoder = layers.BeamSearchDecoder(cell, 0, 1, 2, embedding_fn, output_fn)
    layers.dynamic_decode(decoder, fluid.data("state", [-1, 4]), max_step_num=3)


def unnamed_table(ids):
    return fluid.embedding(ids, [4, 4])


class Model:
    def logits(self, x):
        return layers.fc(x, 4, len(x.shape) - 1, bias_attr=False)


def test_the_functions_of_decoders_keep_their_weights():
    model = Model()
    greedy(unnamed_table, model.logits)
    beams(unnamed_table, model.logits)
    beams(functools.partial(fluid.embedding, size=[4, 4]), Model().logits)
    numbered = [name for name in names() if not name.startswith("cell")]
    assert numbered == ["embedding_0.w_0", "fc_0.w_0", "embedding_4.w_0", "fc_2.w_0"]


def test_a_function_serves_another_model_afresh():
    greedy(unnamed_table, None)
    with fresh_state():
        fluid.embedding(fluid.data("ids", [-1], "int64"), [9, 9])
        greedy(unnamed_table, None)
        assert names()[:2] == ["embedding_0.w_0", "embedding_1.w_0"]


def test_a_function_that_is_also_called_directly_must_name_its_weights():
    unnamed_table(fluid.data("ids", [-1, 3], "int64"))
    with pytest.raises(ValueError, match=r"both called directly and given to a decoder.*param_"):
        greedy(unnamed_table, None)


def test_a_function_may_generate_the_names():
    cell, numbers = Cell(), itertools.count()
    with fluid.unique_name.guard(lambda key: f"{key}-{next(numbers)}"):
        x = fluid.data("x", [-1, 3, 4])
        layers.rnn(cell, x), layers.rnn(cell, x)
    assert len(names()) == 1


def switched(has_default=True):
    """Three heads, and a function that gives the weight that a task's head has."""
    x, task = layers.ones([1, 1], "float32"), fluid.data("task", [1], "int32")

    def head():
        return layers.fc(x, 1, bias_attr=False)

    out = layers.switch_case(task, [head, head], head if has_default else None)
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    return lambda number: exe.run(feed={"task": [number]}, fetch_list=[out])[0].item()


def test_branches_are_numbered_as_in_older_checkpoints():
    with pytest.warns(UserWarning, match="Paddle 1.8 numbers"):
        weight_of = switched()
    state = {f"fc_{number}.w_0": np.float32([[number]]) for number in range(3)}
    fluid.set_program_state(fluid.default_main_program(), state)
    assert [weight_of(task) for task in range(3)] == [0, 1, 2]


def test_without_a_default_any_other_number_takes_the_highest_branch_with_its_weights():
    with pytest.warns(UserWarning, match="Paddle 1.8 numbers"):
        weight_of = switched(has_default=False)
    assert weight_of(0) != weight_of(1) == weight_of(7)


@pytest.mark.filterwarnings("ignore:switch_case")
@pytest.mark.parametrize(("saver", "loader"), list(itertools.product([False, True], repeat=2)))
def test_a_checkpoint_loads_into_its_own_branches_or_is_refused(tmp_path, saver, loader):
    quirks.active = quirks.Quirks(builds_branches_backwards=saver)
    expected = list(map(switched(), range(3)))
    fluid.save(fluid.default_main_program(), tmp_path / "model")
    quirks.active = quirks.Quirks(builds_branches_backwards=loader)
    with fresh_state():
        weight_of = switched()
        if saver == loader:
            fluid.load(fluid.default_main_program(), tmp_path / "model")
            assert list(map(weight_of, range(3))) == expected
        else:
            with pytest.raises(ValueError, match=r"model.pdmodel.*load swapped.*paddle alias"):
                fluid.load(fluid.default_main_program(), tmp_path / "model")


def test_branches_that_paddle_numbers_alike_need_no_order():
    x, task = fluid.data("x", [2, 3]), fluid.data("task", [1], "int32")
    unnamed = functools.partial(layers.fc, x, 2)
    layers.switch_case(task, [unnamed], unnamed)
    layers.switch_case(task, [functools.partial(unnamed, name=name) for name in "ab"], unnamed)
    assert not [name for name in fluid.default_main_program().global_block().vars if "@B" in name]
