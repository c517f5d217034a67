"""The forecaster's method, its commands and its class."""

import csv
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from recipe_support import ENVIRONMENT, error_of, metrics_of, record_of, run, variables_of

from fluidc import trained
from fluidc.recipes.forecasting.baseline import baseline, seasonal_naive
from fluidc.recipes.forecasting.calibration import HeldOut, trust_in, widening_of
from fluidc.recipes.forecasting.design import design_for
from fluidc.recipes.forecasting.lessons import Lessons
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.steps import Step

pd = pytest.importorskip("pandas")

FIXTURES = Path(__file__).parents[1] / "fixtures/recipes-v3"
STORED, TABLE = FIXTURES / "forecaster", FIXTURES / "forecaster.csv"
COLUMNS = ["--time", "day", "--target", "sold", "--series", "shop"]
QUICKLY = ["--epochs", 1, "--hidden", 8, "--batch-size", 100]
WEEK = np.array([0, 1, 2, 3, 9, 12, -5])


def panel_of(rows, horizon):
    count, length = rows.shape
    values = np.pad(rows, [(0, 0), (0, horizon)], constant_values=np.nan).reshape(-1, 1)
    starts = np.arange(count) * (length + horizon)
    return Panel(values, starts, np.full(count, length), np.zeros(count, int), horizon)


def quantiles_of(x, horizon, seasons=(), known=None):
    known = np.empty((len(x) + horizon, 0)) if known is None else known
    return baseline(np.array([x], float), known[None], seasons, 0.1).quantiles[0]


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("level", [-50, 0, 100, 1e12])
def test_the_baseline_goes_on_with_a_season_across_gaps(level):
    x = level + np.tile(WEEK, 8).astype(float)
    x[[0, 1, 30]] = np.nan
    np.testing.assert_allclose(quantiles_of(x, 7, [7])[:, 1] - level, WEEK, atol=0.7)
    x[-3] = np.nan
    assert (seasonal_naive(x[None], 7, 9)[0] - level).tolist() == [*WEEK, 0, 1]


def test_the_baseline_at_the_edges():
    assert quantiles_of([3] * 30, 2, [7]).tolist() == [[3, 3, 3]] * 2
    low, median, high = quantiles_of([np.nan] * 9 + [50], 1, [7])[0]
    assert median == 50 and low < 45 and high > 55
    assert quantiles_of([0, 0, 4, 0, 0] * 10, 1).tolist() == [[0, 0, 4]]


def test_the_baseline_finds_a_known_columns_effect_and_ignores_noise():
    random = np.random.default_rng(0)
    known = np.column_stack([random.random(62) < 0.2, random.normal(size=62), np.ones(62)])
    known[-2:] = [[1, 9, 1], [0, -9, 1]]
    x = 10 + 20 * known[:60, 0] + random.normal(0, 0.5, 60)
    np.testing.assert_allclose(quantiles_of(x, 2, known=known)[:, 1], [30, 10], atol=0.6)


@pytest.mark.parametrize(
    "step, length, period, seasons",
    [
        (Step("second", 3600), 500, 0, [24, 168]),
        (Step("second", 3600), 200, 24, [24]),
        (Step("day"), 800, 7, [7, 364]),
        (Step("day"), 300, 10, [7, 10]),
        (Step("day", 1, "1111100"), 100, 0, [5]),
        (Step("day", 7), 150, 0, [52]),
        (Step("month"), 60, 12, [12]),
        (Step("month"), 20, 0, []),
        (Step("month", 3), 40, 0, [4]),
        (Step("month", 12), 40, 0, []),
        (Step(), 400, 37, [37]),
        (Step(), 400, 0, []),
    ],
)
def test_the_seasons_come_from_the_data(step, length, period, seasons):
    rows = np.random.default_rng(0).normal(size=(3, length)).cumsum(1)
    if period:
        rows += 20 * np.sin(2 * np.pi * np.arange(length) / period)
    assert design_for(panel_of(rows, 4), step, 4, []).seasons == seasons


def test_training_sees_nothing_of_the_held_out_readings():
    rows = np.random.default_rng(0).normal(size=(100, 40))
    design = design_for(panel_of(rows, 5), Step("day"), 5, [])
    feeds = []
    for change in (0, 100):
        rows[:, -5:] += change
        lessons = Lessons(panel_of(rows, 5), design)
        feeds.append(lessons.batch(lessons.origins, np.random.default_rng(0)).feed)
    assert lessons.readings_held_out == 500 and feeds[0]["is_scored"].mean() > 0.8
    np.testing.assert_equal(*feeds)


def test_calibration_trusts_what_helps_and_widens_what_is_narrow():
    random = np.random.default_rng(0)
    signal, noise, other = random.normal(size=(3, 4000))
    band = np.array([-1.2816, 0, 1.2816])
    held_out = HeldOut(
        signal + noise, np.arange(4000), np.full(4000, -np.inf), np.tile(band, (4000, 1))
    )
    right, wrong = signal[:, None] + band, 3 * other[:, None] + band
    assert trust_in(right, held_out, 1) > 0.85 and trust_in(wrong, held_out, 1) < 0.05
    assert widening_of(signal[:, None] + band / 2, held_out, 1) == pytest.approx(2, rel=0.05)


def test_the_network_learns_what_the_baseline_cannot(tmp_path):
    """Sales follow the visitors of two days before, in shops of very different sizes."""
    random, days = np.random.default_rng(0), pd.date_range("2021-01-01", periods=120)
    shops = []
    for number in range(12):
        visitors = random.normal(size=122)
        sold = (visitors[:-2] + random.normal(0, 0.2, 120)) * 10.0 ** (number - 6)
        shops.append(
            pd.DataFrame({"shop": number, "day": days, "sold": sold, "seen": visitors[2:]})
        )
    frame = pd.concat(shops)
    frame[frame.day < days[90]].to_csv(path := tmp_path / "t.csv", index=False)
    options = ["--past", "seen", "--horizon", 2, "--hidden", 16, "--lr", 0.02, "--epochs", 4]
    assert (
        run("train", "forecaster", path, *COLUMNS, *options, "--output", tmp_path / "m").status == 0
    )
    scores = trained.Forecaster(tmp_path / "m").evaluate(frame, folds=15)
    assert scores["forecaster"]["mase"] < 0.4 * scores["seasonal_naive"]["mase"]
    assert scores["readings"] == 360 and 0.7 < scores["forecaster"]["coverage"] < 0.92


def test_the_built_in_table(tmp_path):
    out = run("train", "forecaster", "--output", tmp_path, *QUICKLY).out
    assert "made-up sales: 6 series from 2022-01-01 to 2024-12-31, in steps of 1 day" in out
    rows = rows_of(run(*out.splitlines()[-1].split()[2:]).out)
    assert len(rows) == 42 and list(rows[0]) == ["shop", "day", "sold", "sold_p10", "sold_p90"]


@pytest.mark.parametrize("values", [[7] * 30, [0] * 30, [1, 3, 2, 4, 3], [0] * 29 + [1e90]])
def test_little_to_learn_from(tmp_path, values):
    pd.DataFrame({"sold": values}).to_csv(path := tmp_path / "t.csv", index_label="day")
    options = [*COLUMNS[:4], "--horizon", 8, "--output", tmp_path / "m", *QUICKLY]
    assert run("train", "forecaster", path, *options).status == 0
    found = trained.Forecaster(tmp_path / "m").predict(path)
    assert found.day.tolist() == list(range(len(values), len(values) + 8))
    assert (
        (found.sold_p10 >= 0) & (found.sold_p10 <= found.sold) & (found.sold <= found.sold_p90)
    ).all()
    assert found.sold.between(min(values), 2 * max(values)).all()


def test_a_stored_folder_forecasts_as_it_did():
    found = trained.Forecaster(STORED).predict(TABLE)
    expected = pd.read_csv(FIXTURES / "forecaster-forecasts.csv", parse_dates=["day"])
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4)


def test_a_stored_folder_resumes_and_refuses_changes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "m")
    resume = ["--output", folder, "--resume"]
    assert "its --horizon was 3, not 4" in error_of(
        "train", "forecaster", TABLE, *resume, "--horizon", 4
    )
    (other := tmp_path / "t.csv").write_text(TABLE.read_text().replace("north,", "west,"))
    assert "other data" in error_of("train", "forecaster", other, *resume)
    assert run("train", "forecaster", TABLE, *resume, "--epochs", 3).status == 0
    assert metrics_of(folder)["epochs"] == 3 and variables_of(folder) != variables_of(STORED)
    assert record_of(folder)["settings"] == record_of(STORED)["settings"]
    (folder / "weights/trust").write_bytes((folder / "weights/trust").read_bytes()[:-1] + b"1")
    assert "weights/trust" in error_of("predict", folder, TABLE)


def test_names_stay_text_and_other_outputs_agree(tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE.read_text().replace("north", "=$\\x$+1"))
    rows = rows_of(run("predict", STORED, path, "--plot", tmp_path / "p.svg").out)
    lines = [json.loads(line) for line in run("predict", STORED, path, "--json").out.splitlines()]
    assert (rows[0]["shop"], lines[0]["shop"]) == ("'=$\\x$+1", "=$\\x$+1")
    assert [(row["day"], float(row["sold"])) for row in rows] == [
        (n["day"], n["sold"]) for n in lines
    ]
    assert "10% to 90%" in (tmp_path / "p.svg").read_text()
    assert "ends in .png" in error_of("predict", STORED, path, "--plot", path)


def test_a_backtest_scores_what_predict_would_have_said():
    frame, forecaster = pd.read_csv(TABLE), trained.Forecaster(STORED)
    frame = frame[frame.sold.notna()]
    is_last = frame.groupby("shop").cumcount(ascending=False) < 3
    truth = frame.sold[is_last].to_numpy().reshape(2, 3)
    history = frame.sold[~is_last].to_numpy().reshape(2, -1)
    said = forecaster.predict(frame.assign(sold=frame.sold.mask(is_last)))
    scales = np.abs(history[:, 7:] - history[:, :-7]).mean(1, keepdims=True)
    scores = json.loads(run("evaluate", STORED, TABLE, "--json").out)
    for method, guesses in (("forecaster", said.sold), ("seasonal_naive", history[:, -7:-4])):
        errors = np.abs(np.reshape(np.array(guesses), (2, 3)) - truth)
        found = scores[method]["mase"], scores[method]["mae"]
        assert found == pytest.approx(((errors / scales).mean(), errors.mean()), rel=1e-4)
    assert f"{scores['seasonal_naive']['mase']:.3f}" in run("evaluate", STORED, TABLE).out


def test_the_class_takes_frames_from_any_thread():
    forecaster, frame = trained.Forecaster(STORED), pd.read_csv(TABLE, parse_dates=["day"])
    expected = forecaster.predict(TABLE)
    numbered = frame.assign(shop=frame.shop.map({"north": 1, "south": 2})).set_index("day")
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(forecaster.predict, [numbered, numbered[::-1], numbered]):
            assert found.shop.tolist() == [1, 1, 1, 2, 2, 2]
            pd.testing.assert_frame_equal(found.iloc[:, 1:], expected.iloc[:, 1:])
    with pytest.raises(TypeError, match="a DataFrame or a path"):
        forecaster.predict([1, 2])
    with pytest.raises(ValueError, match="gaps must be one of"):
        forecaster.predict(frame, gaps="mean")
    with pytest.raises(ValueError, match="holds a language model, not a forecaster"):
        trained.Forecaster(FIXTURES / "lm")


def test_mistakes_on_the_command_line(tmp_path):
    train = ["train", "forecaster", "--output", tmp_path / "m"]
    assert "--time" in error_of(*train, TABLE)
    assert "no TABLE" in error_of(*train, "--series", "shop", TABLE)
    assert "only one role" in error_of(*train, TABLE, *COLUMNS, "--known", "Sold")
    (path := tmp_path / "t.csv").write_text("day,sold\n1,1\n2,2\n3,4\n")
    assert "at least 5 readings" in error_of(*train, path, *COLUMNS[:4])
    assert not (tmp_path / "m").exists()


def test_only_the_forecaster_needs_pandas(tmp_path):
    code = "import sys; sys.modules['pandas'] = None; from fluidc import cli, trained"
    code += "; cli.main(['train', 'forecaster'])"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.stderr.endswith("needs pandas: pip install 'fluidc[forecast]'\n")
