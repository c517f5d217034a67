"""No way of feeding changes a value, or loses samples unasked."""

from fractions import Fraction

import numpy as np
import pytest

import fluidc as fluid
from fluidc import io


def by_feeder(variable, values):
    return fluid.DataFeeder([variable], None).feed([(value,) for value in values])[variable.name]


def as_sequences(wrap):
    def feed(variable, values):
        variable.lod_level = 1
        return by_feeder(variable, [wrap([value]) for value in values])

    return feed


def by_executor(variable, values):
    return fluid.Executor().run(feed={variable.name: values}, fetch_list=[variable])[0]


def by_loader(variable, values):
    loader = io.DataLoader.from_generator([variable])
    return next(loader.set_batch_generator(lambda: [[values]], fluid.CPUPlace()))[0][variable.name]


def by_map_loader(variable, values):
    loader = io.DataLoader([0], [variable], fluid.CPUPlace(), collate_fn=lambda _: [values])
    return next(iter(loader))[0][variable.name]


WAYS = [by_feeder, *map(as_sequences, (list, np.array)), by_executor, by_loader, by_map_loader]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 0.9),
        ("int64", np.float32(0.5)),
        ("int64", np.nan),
        ("int64", 1e19),
        ("int64", Fraction(1, 2)),
        ("int32", np.int64(2**31)),
        ("uint8", -1),
        ("bool", 0.5),
        ("float32", 1e39),
        ("float16", 70000),
        ("float32", None),
        ("float32", 1j),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(way, dtype, value):
    with pytest.raises(ValueError, match=f"'label'.*{dtype} cannot hold"):
        way(fluid.data("label", [-1], dtype), [1, value])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("int64", [2.0, 2**60 + 1], [2, 2**60 + 1]),
        ("int64", ["7", "-8"], [7, -8]),
        ("int64", [np.uint64(2**64 - 1)], [-1]),
        ("bool", [0, 1.0], [False, True]),
        ("float32", [0.1, -np.inf, np.nan, 1e-60], [0.1, -np.inf, np.nan, 0]),
    ],
)
def test_other_values_take_the_dtype(way, dtype, values, expected):
    found = np.array(way(fluid.data("label", [-1], dtype), values))
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


def test_an_unchecked_input_takes_fractions_as_they_are():
    label = fluid.layers.data("label", [1], dtype="int64")
    assert by_executor(label, [0.5]).tolist() == [0.5]
    assert by_executor(label, [2.0]).dtype == np.int64


def test_tensors_of_the_predictor_and_of_helpers_keep_fractions_too():
    tensor = fluid.core.PaddleTensor(np.float32([0.5]), "label")
    tensor.dtype = fluid.core.PaddleDType.INT64
    with pytest.raises(ValueError, match="'label': int64 cannot hold"):
        tensor.as_ndarray()
    with pytest.raises(ValueError, match="int64 cannot hold"):
        fluid.executor._as_lodtensor(0.5, None, "int64")


def test_samples_are_not_reshaped_into_one_row():
    with pytest.raises(ValueError, match="2 samples would share 1 rows"):
        by_feeder(fluid.data("x", [-1, 2, 3]), [[1, 2, 3], [4, 5, 6]])


def test_readers_side_by_side_must_be_equally_long():
    assert list(io.map_readers(pow, lambda: [2, 3], lambda: [3, 2])()) == [8, 9]
    with pytest.raises(io.ComposeNotAligned, match="check_alignment=False"):
        list(io.map_readers(pow, lambda: [2, 3], lambda: [3])())


@pytest.fixture
def loader():
    return io.DataLoader.from_generator([fluid.data("x", [-1])])


def firsts(steps):
    return [np.array(feed["x"])[0] for feeds in steps for feed in feeds]


@pytest.mark.parametrize(("batch_size", "places"), [(4, 1), (2, 2)])
def test_drop_last_does_not_drop_everything(loader, batch_size, places):
    loader.set_sample_generator(lambda: zip(range(3)), batch_size, places=fluid.cpu_places(places))
    with pytest.raises(ValueError, match="Pass drop_last=False"):
        list(loader)


def test_without_drop_last_several_places_get_every_batch():
    samples, inputs = list(zip(np.float32([0, 1, 2]))), [fluid.data("x", [-1])]
    assert firsts(io.DataLoader(samples, inputs, fluid.cpu_places(2), drop_last=False)) == [0, 1, 2]


def test_a_used_up_generator_does_not_make_empty_epochs(loader):
    samples = zip(range(2))
    loader.set_sample_generator(lambda: samples, 1, places=fluid.CPUPlace())
    assert firsts(loader) == [0, 1]
    with pytest.raises(RuntimeError, match="must start anew"):
        list(loader)


def test_a_called_loader_is_the_loader(loader):
    called = loader()
    called.set_sample_generator(lambda: zip(range(3)), 1, places=fluid.CPUPlace())
    assert firsts(called) == firsts(called) == [0, 1, 2]
    assert firsts([next(called), called.next(), next(loader())]) == [0, 1, 0]
