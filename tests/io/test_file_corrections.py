import pickle

import numpy as np
import pytest
from saved_models import PADDLE_MODELS, export, recurrent, run_saved, trainer

import fluidc as fluid
from fluidc.fluid_api.compat import core


def test_a_tensor_file_cut_off_inside_its_data_is_an_error(tmp_path):
    trainer()
    fluid.io.save_params(None, tmp_path)
    path = tmp_path / "lower" / "w"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"lower/w.*cut short"):
        fluid.io.load_params(None, tmp_path)


def test_load_refuses_a_wrong_shape(tmp_path):
    trainer()
    fluid.save(fluid.default_main_program(), tmp_path / "model")
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps({"lower/w": np.ones((4, 3), "float32")}))
    with pytest.raises(ValueError, match=r"model\.pdparams.*\[3, 4\]"):
        fluid.load(fluid.default_main_program(), tmp_path / "model")


def test_the_predictor_runs_models_built_with_rnn(tmp_path):
    paddle_feed = {"ids": np.array([[1, 2, 3], [4, 5, 6]]), "lengths": np.array([3, 1])}
    for folder, feed in (
        (tmp_path, export(recurrent, tmp_path)),
        (PADDLE_MODELS / "gru_classifier", paddle_feed),
    ):
        predictor = core.create_paddle_predictor(core.AnalysisConfig(folder))
        results = predictor.run([core.PaddleTensor(np.array(x)) for x in feed.values()])
        for found, wanted in zip(results, run_saved(folder, feed), strict=True):
            np.testing.assert_array_equal(found.as_ndarray(), np.array(wanted))
