"""What multiprocessing and job queues send between processes."""

import pickle

import numpy as np
import pytest
from serving import Model, batch, load_predictor, predict, run_python
from support import Given

import fluidc as fluid
from fluidc import layers


def copied(value):
    return pickle.loads(pickle.dumps(value))


def test_places():
    assert copied(fluid.cpu_places(2)) == [fluid.CPUPlace()] * 2


def test_tensors_keep_values_and_lod():
    tensor = fluid.create_lod_tensor(np.arange(5, dtype="int32")[:, None], [[2], [2, 3]], None)
    twin = copied(tensor)
    assert twin.lod() == [[0, 2], [0, 2, 5]]
    np.testing.assert_array_equal(np.array(twin), np.array(tensor), strict=True)
    assert copied(fluid.LoDTensor()).shape() == [0]
    assert copied(fluid.LoDTensorArray([tensor]))[0].lod() == tensor.lod()


def test_the_predictors_tensors():
    twin = copied(fluid.core.PaddleTensor(batch(), "ids", [[0, 8]]))
    assert (twin.name, twin.lod) == ("ids", [[0, 8]])
    np.testing.assert_array_equal(twin.as_ndarray(), batch())


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_training_program_and_its_scope_go_on_alike(steps_before):
    model = Model()
    for _ in range(steps_before):
        model.train(batch())
        model.infer(batch())
    twin = copied(model)
    for seed in range(3):
        assert twin.train(batch(seed=seed)) == model.train(batch(seed=seed))
        np.testing.assert_array_equal(twin.infer(batch()), model.infer(batch()))


def test_a_program_with_blocks_that_has_run():
    given = Given("float32")
    x = given.floats(5, 6, lod=[[2, 3]])
    loop = layers.DynamicRNN()
    with loop.block():
        step, state = loop.step_input(x), loop.memory(shape=[6])
        new_state = layers.fc([step, state], 6, act="tanh")
        loop.update_memory(state, new_state)
        loop.output(new_state)
    total = layers.reduce_sum(layers.dynamic_gru(loop(), 2))
    _, doubled = layers.while_loop(
        lambda i, _: i < 3,
        lambda i, value: [i + 1, value * 2],
        [layers.zeros([1], "int64"), layers.assign(total)],
    )
    result = layers.cond(total > 0, lambda: doubled + 1, lambda: doubled - 1)
    rate = layers.piecewise_decay([1], [0.1, 0.01])
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    decay = fluid.regularizer.L2Decay(0.1)
    fluid.optimizer.Momentum(rate, 0.9, regularization=decay, grad_clip=clip).minimize(total)
    given.run(result)
    program, scope, feed = copied((fluid.default_main_program(), fluid.global_scope(), given.feed))
    for _ in range(2):
        assert fluid.Executor().run(program, feed, [result.name], scope=scope) == given.run(result)


def test_a_predictor_works_in_another_process_without_its_files(tmp_path):
    predictor = load_predictor(Model().save(tmp_path / "model"))
    expected = predict(predictor, batch())
    (tmp_path / "pickle").write_bytes(pickle.dumps(predictor))
    (tmp_path / "model").rename(tmp_path / "gone")
    printed = run_python(f"""
        import pickle
        with open({str(tmp_path / "pickle")!r}, "rb") as file:
            predictor = pickle.load(file)
        import serving
        print(serving.predict(predictor, serving.batch()).tobytes().hex())
    """)
    assert bytes.fromhex(printed) == expected.tobytes()
