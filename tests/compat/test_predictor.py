import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from saved_models import export, tagger

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.compat.core import AnalysisConfig, PaddleTensor, create_paddle_predictor


@pytest.fixture
def predictor(tmp_path):
    export(tagger, tmp_path)
    return create_paddle_predictor(AnalysisConfig(tmp_path))


def scores(predictor, length=3):
    words = PaddleTensor(np.arange(length)[:, None] % 6, lod=[[0, length]])
    return predictor.run([words])[0].data.float_data()


def test_each_predictor_has_its_own_scope(predictor):
    expected, twin = scores(predictor), predictor.clone()
    for scope in (fluid.global_scope(), twin.scope()):
        scope.find_var("fc_1.w_0").get_tensor().set(np.zeros((2, 3), "float32"))
    assert scores(predictor) == expected != scores(twin)


def test_clones_do_not_share_running_state(tmp_path):
    def counting(given):
        count = layers.create_global_var([1], 0.0, "float32", persistable=True)
        return [layers.increment(count) + given.values([0], "float32")]

    export(counting, tmp_path)
    first = create_paddle_predictor(AnalysisConfig(tmp_path))
    second, zero = first.clone(), [PaddleTensor(np.zeros(1, "float32"))]
    assert [p.run(zero)[0].data.float_data()[0] for p in (first, first, second)] == [1, 2, 1]


def test_a_pickled_predictor_needs_no_files(predictor, tmp_path):
    expected = scores(predictor)
    (tmp_path / "__model__").unlink()
    assert scores(pickle.loads(pickle.dumps(predictor))) == expected


def test_threads_share_a_predictor(predictor):
    lengths = list(range(12)) * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda length: scores(predictor, length), lengths))
    assert found == [scores(predictor, length) for length in lengths]


def put(predictor, length):
    words = predictor.get_input_tensor(predictor.get_input_names()[0])
    words.copy_from_cpu(np.arange(length)[:, None] % 6)
    words.set_lod([[0, length]])


def taken(predictor):
    output = predictor.get_output_tensor(predictor.get_output_names()[0])
    return output.copy_to_cpu().ravel().tolist(), output.lod()


def test_threads_share_the_zero_copy_tensors(predictor):
    together = threading.Barrier(3, timeout=60)

    def serve(length):
        put(predictor, length)
        together.wait()
        predictor.zero_copy_run()
        together.wait()
        return taken(predictor)

    lengths = [1, 2, 3, 4, 5, 6]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(serve, lengths))
    assert found == [(scores(predictor, length), [[0, length]]) for length in lengths]


def test_one_thread_can_run_what_another_has_set(predictor):
    expected = scores(predictor.clone(), 4), [[0, 4]]
    with ThreadPoolExecutor(1) as pool:
        for length in 2, 4:
            scores(predictor, 1)
            put(predictor, length)
            pool.submit(predictor.zero_copy_run).result()
        assert taken(predictor) == expected
        scores(predictor, 1)
        taken(predictor)
        pool.submit(scores, predictor).result()
    with pytest.raises(RuntimeError, match=r"Give each thread a clone\(\)"):
        taken(predictor)


def test_reshape_makes_up_no_values(predictor):
    words = predictor.get_input_tensor(predictor.get_input_names()[0])
    words.reshape([3, 1])
    assert words.shape() == [3, 1]
    with pytest.raises(ValueError, match="has no values: call its copy_from_cpu"):
        predictor.zero_copy_run()
    words.copy_from_cpu(np.arange(3))
    words.reshape([3, 1])
    assert words.copy_to_cpu().tolist() == [[0], [1], [2]]


def test_a_copied_config_has_its_own_passes():
    config = AnalysisConfig()
    config.pass_builder().set_passes(["a", "b"])
    twin = AnalysisConfig(config)
    twin.delete_pass("a")
    assert [each.pass_builder().all_passes() for each in (config, twin)] == [["a", "b"], ["b"]]


def test_a_scope_s_tensor_shares_no_memory(predictor):
    weight = predictor.scope().find_var("fc_1.w_0").get_tensor()
    before, values = np.array(weight), np.zeros((2, 3), "float32")
    np.asarray(weight[:])[...] = 0
    for share in (
        lambda: weight.set(values, None, zero_copy=True),
        lambda: fluid.LoDTensor()._share_data_with(weight),
        lambda: weight._mutable_data(None, "float32"),
    ):
        with pytest.raises(fluid.errors.UnsupportedError, match=r"Copy the values with set\(\)"):
            share()
    np.testing.assert_array_equal(np.array(weight), before)
    np.testing.assert_array_equal(np.array(weight[-1]), before[-1:])


def test_the_two_files_can_be_in_different_folders(tmp_path):
    export(tagger, tmp_path / "a", params_filename="params")
    (tmp_path / "a" / "params").rename(tmp_path / "params")
    config = AnalysisConfig(tmp_path / "a" / "__model__", tmp_path / "params")
    assert len(scores(create_paddle_predictor(config))) == 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [4, 1]}, "3 elements"),
        ({"lod": [[0, 9]]}, "add up to 9"),
        ({"lod": []}, "sequences"),
        ({"data": fluid.core.PaddleBuf([0, 1, 99])}, "99"),
    ],
)
def test_bad_tensors_are_errors(predictor, change, message):
    words = PaddleTensor(np.zeros((3, 1), "int64"), lod=[[0, 3]])
    for name, value in change.items():
        setattr(words, name, value)
    with pytest.raises(ValueError, match=message):
        predictor.run([words])


def test_what_lac_passes_for_blank_text_is_an_error(predictor):
    with pytest.raises(TypeError, match="PaddleTensor"):
        predictor.run([None])
