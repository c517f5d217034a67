import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from support import fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.programs import pickling

FIXTURE = Path(__file__).parents[1] / "fixtures" / "training-v1" / "vocabulary.json"
TEXTS = [["the", "dog", "北京"], ["the", "cat", "北京", "the"]]


def test_a_vocabulary_numbers_the_commonest_first():
    vocabulary = fluid.Vocabulary.build(iter(TEXTS), reserved=["<pad>"])
    assert vocabulary.tokens == ("<pad>", "<unk>", "the", "北京", "cat", "dog")
    ids = vocabulary.encode(["dog", "emu"])
    assert ids.dtype == np.int64 and ids.tolist() == [5, 1]
    assert vocabulary.decode(ids) == ["dog", "<unk>"]
    assert len(vocabulary) == 6 and "cat" in vocabulary and "emu" not in vocabulary
    assert fluid.Vocabulary.build(TEXTS, min_count=2, unknown=None).tokens == ("the", "北京")
    assert fluid.Vocabulary.build(TEXTS, max_size=2).tokens == ("<unk>", "the")


def test_a_vocabulary_is_saved_and_each_version_loads(tmp_path):
    fluid.Vocabulary.build(TEXTS).save(path := tmp_path / "new" / "words.json")
    (edited := tmp_path / "edited.json").write_text(path.read_text(), encoding="utf-8-sig")
    for each in (path, edited, FIXTURE, FIXTURE.parents[1] / "training-v2" / FIXTURE.name):
        assert fluid.Vocabulary.load(each).encode(["北京", "emu", "dog"]).tolist() == [2, 0, 4]
    path.write_text(path.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ValueError, match=r"words\.json.*upgrade"):
        fluid.Vocabulary.load(path)


def test_a_vocabulary_pickles_with_a_version(monkeypatch):
    vocabulary, released = fluid.Vocabulary.build(TEXTS), FIXTURE.with_suffix(".pickle")
    for each in (pickle.loads(released.read_bytes()), copy.copy(vocabulary)):
        assert each.encode(["北京", "emu", "dog"]).tolist() == [2, 0, 4]
    with monkeypatch.context() as later:
        later.setattr(pickling, "PICKLE_VERSION", 99)
        newer = pickle.dumps(vocabulary)
    with pytest.raises(Exception, match="Upgrade fluidc"):
        pickle.loads(newer)


def test_a_string_of_words_is_not_encoded_by_its_characters():
    assert fluid.Vocabulary.build(["abba"]).encode("ab a").tolist() == [1, 2, 0, 1]
    with pytest.raises(ValueError, match=r"'dog' in it is one token; pass text\.split"):
        fluid.Vocabulary.build(TEXTS).encode("a dog")


def test_decoding_takes_what_a_model_gives():
    vocabulary = fluid.Vocabulary("abc")
    column = np.array([[2], [0]])
    for ids in (column, iter([2, 0]), fluid.create_lod_tensor(column, [[2]], fluid.CPUPlace())):
        assert vocabulary.decode(ids) == ["c", "a"]
    assert vocabulary.decode([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fluid.Vocabulary(["a", "a"]), "'a' comes twice"),
        (lambda: fluid.Vocabulary(["a"], "b"), "unknown must be one of"),
        (lambda: fluid.Vocabulary(["a"]).encode(["b"]), "'b' is not in"),
        (lambda: fluid.Vocabulary(["a"], "a").encode([3]), "must be strings"),
        (lambda: fluid.Vocabulary(["a"]).decode([-1]), "from 0 to 0"),
        (lambda: fluid.Vocabulary.build([], reserved=["a"], max_size=1), "leave room"),
        (lambda: fluid.Vocabulary({"a", "b"}), "use sorted"),
        (lambda: fluid.Vocabulary(["a"]).decode([0.0]), "sequence of integers"),
        (lambda: fluid.Vocabulary(["a"]).decode([[0, 0]]), "sequence of integers"),
        (lambda: fluid.batch_by_length(["a text"], 2)(), "pass length"),
        (lambda: fluid.batch_by_length([(1, [2, 3])], 2)(), "pass length"),
        (lambda: fluid.batch_by_length(iter([]), 2), "a list or a reader"),
        (lambda: fluid.batch_by_length([], 0), "batch_size"),
        (lambda: fluid.seed_everything(-1), "seed must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_buckets_give_each_sample_once_with_little_padding():
    samples = [("x" * (1 + number * 7 % 50), number) for number in range(1003)]
    reader = fluid.batch_by_length(lambda: iter(samples), 8)
    np.random.seed(0)
    first, second = list(reader()), list(reader())
    assert sorted(sample for batch in first for sample in batch) == sorted(samples)
    padded = sum(len(batch) * max(len(text) for text, _ in batch) for batch in first)
    assert padded < 1.05 * sum(len(text) for text, _ in samples)
    assert sorted(first) != sorted(second)
    np.random.seed(0)
    assert list(reader()) == first
    in_order = fluid.batch_by_length(["ccc", "a", "bb"], 2, length=len, shuffle=False)
    assert list(in_order()) == [["a", "bb"], ["ccc"]]


def test_buckets_take_a_dataset_that_makes_up_any_sample():
    class Countdown(fluid.io.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return ("x" * (3 - index),)

    reader = fluid.batch_by_length(Countdown(), 2, shuffle=False)
    assert list(reader()) == [[("x",), ("xx",)], [("xxx",)]]


def test_summary_counts_what_the_optimizer_updates():
    hidden = layers.fc(fluid.data("x", [-1, 3]), 4)
    hidden.stop_gradient = True
    fluid.optimizer.SGD(0.1).minimize(layers.fc(hidden, 1).mean())
    assert "21 parameters, 5 trainable" in fluid.summary()


def test_summary():
    hidden = layers.fc(fluid.data("x", [-1, 300]), 4, param_attr="w", bias_attr=False)
    layers.fc(hidden, 2, param_attr=fluid.ParamAttr("fixed", trainable=False), bias_attr=False)
    assert fluid.summary().splitlines() == [
        "Parameter  Shape     Count",
        "w          [300, 4]  1,200",
        "fixed      [4, 2]        8  frozen",
        "1,208 parameters, 1,200 trainable, 4,832 bytes",
    ]


@pytest.mark.parametrize("in_new_programs", [False, True])
def test_one_seed_decides_everything(monkeypatch, in_new_programs):
    monkeypatch.setattr(fluid.Program, "first_seed", 0)

    def draws():
        weight = layers.create_parameter([4], "float32")
        mask = layers.dropout(layers.ones([64], "float32"), 0.5)
        fluid.Executor().run(fluid.default_startup_program())
        arrays = fluid.Executor().run(fetch_list=[weight, mask])
        return [random.random(), np.random.rand(), *(array.tolist() for array in arrays)]

    def seeded(seed):
        with fresh_state():
            fluid.seed_everything(seed)
            if not in_new_programs:
                return draws()
            with fresh_state():
                return draws()

    assert seeded(0) == seeded(0)
    assert all(a != b for a, b in zip(seeded(0), seeded(1), strict=True))
