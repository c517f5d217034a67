"""Trained models in use: `predict`, `evaluate` and `fluidc.trained`."""

import itertools
import json
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from recipe_support import error_of, metrics_of, run, write_corpus

import fluidc as fluid
from fluidc import trained
from fluidc.recipes.chunks import chunks_in, illegal_transitions, mark_entities
from fluidc.recipes.evaluation import score_table, scores_by_type
from fluidc.recipes.word_inputs import WordFeatures, usual_tags

FIXTURES = Path(__file__).parents[1] / "fixtures"
TAGGER = FIXTURES / "recipes-v2" / "tagger"
TAGGED = "Zoë\tB-PER\nleft\tO\nParis\tB-LOC\n\n"


def saved(folder, content):
    (path := folder / "data").write_text(content, encoding="utf-8")
    return path


def conllu(*rows):
    lines = (
        f"{n}\t{word}\t_\t{u}\t{x}" + "\t_" * 5 + "\n" for n, (word, u, x) in enumerate(rows, 1)
    )
    return "# sent_id = 1\n" + "".join(lines) + "\n"


def train(folder, content, *options):
    command = ["train", "tagger", saved(folder, content), "--hidden", 8, "--epochs", 20]
    status, out, err = run(*command, "--output", folder / "out", *options)
    assert status == 0, err
    return out


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Zoë O\nleft O\nParis O\n", []),
        ("word,tag\nZoë,O\nleft,O\nParis,O\n", []),
        ("Zoë/O left/O Paris/O\n", []),
        ("Zoë\nleft\nParis\n", ["--format", "table"]),
        ("O Zoë\nO left\nO Paris\n", ["--word-column", 2]),
        ("Zoë NNP B-NP\nleft VBD B-VP\nParis NNP B-NP\n", []),
        ("sentence_id,word\n7,Zoë\n7,left\n7,Paris\n", []),
        ("en:Zoë\tO\nen:left\tO\nen:Paris\tO\n", []),
        ("Zoë|NNP|O left|VBD|O Paris|NNP|O\n", []),
    ],
)
def test_predict_takes_the_training_formats(tmp_path, content, options):
    assert run("predict", TAGGER, saved(tmp_path, content), *options).out == TAGGED


def test_predict_takes_sentences_with_a_word_on_each_line(tmp_path):
    assert run("predict", TAGGER, saved(tmp_path, "Zoë\nleft\nParis\n\n" * 2)).out == TAGGED * 2


def test_predict_does_not_tag_tags(tmp_path):
    content = "B-PER\tZoë\nO\tleft\nB-LOC\tParis\n"
    assert "give --word-column" in error_of("predict", TAGGER, saved(tmp_path, content))


def test_text_is_not_taken_for_a_table(tmp_path):
    train(tmp_path, "we\tI\nsaw\tB\n.\t.\n\n" * 4, "--epochs", 1, "--no-entities")
    for text in "we saw it .\nso we did .\n", "I saw\nI did\n", "Plan B\n", "# x = 1\nit\nis so\n":
        out = run("predict", tmp_path / "out", saved(tmp_path, text)).out
        assert out.split()[::2] == text.split()


def test_the_columns_of_training_apply_where_they_fit(tmp_path):
    content, out = "x\tB-PER\tZoë\nx\tO\tleft\n\n", tmp_path / "out"
    train(tmp_path, content * 4, "--word-column", 3, "--column", 2, "--epochs", 1)
    for same in content, "Zoë\tB-PER\nleft\tO\n", "Zoë/B-PER left/O\n":
        assert run("predict", out, saved(tmp_path, same)).out.split()[::2] == ["Zoë", "left"]
        assert "on 2 words" in run("evaluate", out, saved(tmp_path, same)).out
    other = saved(tmp_path, "Zoë\tx\tB-PER\nleft\tx\tO\n")
    assert "here it has tags; give --word-column" in error_of("predict", out, other)


def test_conllu_in_conllu_out_and_missing_tags(tmp_path):
    tagged = conllu(("Hà Nội", "x", "N"), ("đi", "x", "V"))
    untagged = conllu(("Hà Nội", "x", "_"), ("đi", "x", "_"))
    out = train(tmp_path, (tagged + untagged + untagged) * 16, "--column", 5)
    assert "CoNLL-U, words in column 2 (form), tags in column 5 (xpos)" in out
    assert run("predict", tmp_path / "out", saved(tmp_path, untagged)).out == tagged
    result = trained.Tagger(tmp_path / "out").tag("Hà Nội\tđi")
    assert (result.words, result.tags, result.entities) == (["Hà Nội", "đi"], ["N", "V"], [])
    assert all(0.5 < confidence < 1 for confidence in result.confidences)


def test_json_has_confidences_and_entities(tmp_path):
    out = run("predict", TAGGER, saved(tmp_path, "Mary Ann left\nZoë\n"), "--json").out
    first, second = map(json.loads, out.splitlines())
    expected = trained.Tagger(TAGGER).tag("Mary Ann left")
    assert first["confidences"] == pytest.approx(expected.confidences)
    assert (first["tags"], second["words"]) == (["B-PER", "I-PER", "O"], ["Zoë"])
    assert [(e["type"], e["start"], e["end"]) for e in first["entities"]] == [("PER", 0, 2)]
    scores = json.loads(run("evaluate", TAGGER, saved(tmp_path, TAGGED), "--json").out)
    assert (scores["accuracy"], scores["all"]["f1"], scores["types"]["LOC"]["count"]) == (1, 1, 1)


def test_entities_without_prefixes(tmp_path):
    rows = "Ilse PER\nVarga PER\nsaw O\nthe O\nold O\nmill O\nTartu L\n\n"
    assert "dev_chunk_f1 1.0000" in train(tmp_path, rows * 9)
    entities = trained.Tagger(tmp_path / "out").tag(rows.split()[::2]).entities
    assert [entity[:3] for entity in entities] == [("PER", 0, 2), ("L", 6, 7)]
    out = run("evaluate", tmp_path / "out", saved(tmp_path, rows.replace(" L", " PER"))).out
    assert out.splitlines()[-1].split() == ["all", "0.5000", "0.5000", "0.5000", "2"]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X O", True),
        ("S-X S-Y O", True),
        ("X O O", True),
        ("n b m v a u", False),
        ("0 0 1", False),
        ("B-X I-X O X", "'X' has no such prefix"),
        ("B-X Y Z W O O", "'Y' has no such prefix"),
        ("B I O O X", "'X' has no such prefix"),
        ("N N V O", "--entities or --no-entities"),
    ],
)
def test_whether_tags_mark_entities(tags, expected):
    if isinstance(expected, bool):
        assert mark_entities(Counter(tags.split())) is expected
    else:
        with pytest.raises(ValueError, match=expected):
            mark_entities(Counter(tags.split()))


def test_a_stray_tag_needs_a_decision(tmp_path):
    content = TAGGED * 3 + "Oslo\tLOC\n"
    assert "'LOC'" in error_of(
        "train", "tagger", saved(tmp_path, content), "--output", tmp_path / "out"
    )
    assert "dev_chunk_f1" in train(tmp_path, content, "--entities", "--crf", "--epochs", 1)


def test_dev_has_columns_of_its_own(tmp_path):
    (dev := tmp_path / "dev").write_bytes("Zoë;x;B-PER;y\nleft;x;O;y\n".encode("latin-1"))
    options = ["--column", 2, "--dev", dev, "--dev-encoding", "latin-1", "--epochs", 1]
    content = "Zoë\tB-PER\tx\nleft\tO\tx\n\n" * 2
    command = ["train", "tagger", saved(tmp_path, content), "--output", tmp_path / "out", *options]
    assert "give --dev-column" in error_of(*command)
    assert "2 words held out" in train(tmp_path, content, *options, "--dev-column", 3)


def test_raw_text_is_cut_as_the_training_words_were(tmp_path):
    rows = conllu(*((word, word[0], "_") for word in ["de", "le", "lait", ",", "l'", "eau", "."]))
    train(tmp_path, rows.replace("1\tde", "1-2\tdu" + "\t_" * 8 + "\n1\tde") * 4, "--epochs", 1)
    out = run("predict", tmp_path / "out", saved(tmp_path, "Du thé, l\u2019air.")).out
    assert out.split()[::2] == ["De", "le", "thé", ",", "l\u2019", "air", "."]
    # A folder of version 2 has the words, but not their counts.
    assert trained.Tagger(TAGGER).tag("Ada left Paris.").tags[:3] == ["B-PER", "O", "B-LOC"]


def test_entities_from_several_threads():
    tagger = trained.Tagger(TAGGER)
    sentences = ["Mary Ann saw New York", "", ["Ada", "left", "Paris"]]
    results = tagger.tag_all(sentences)
    assert [e[:4] for e in results[0].entities] == [
        ("PER", 0, 2, ["Mary", "Ann"]),
        ("LOC", 3, 5, ["New", "York"]),
    ]
    assert [len(result.tags) for result in results] == [5, 0, 3]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tagger.tag_all, [sentences] * 16)) == [results] * 16
    with pytest.raises(ValueError, match="may have 100,000 words"):
        tagger.tag(["a"] * 100_001)


def test_threads_load_models_while_another_builds_its_own():
    def tags(_):
        return trained.Tagger(TAGGER).tag("Ada left Paris").tags

    with ThreadPoolExecutor(3) as pool:
        results, x = pool.map(tags, range(6)), fluid.data("x", [-1, 2])
        for _ in range(200):
            x = fluid.layers.relu(x)
        assert list(results) == [["B-PER", "O", "B-LOC"]] * 6
    assert [op.type for op in fluid.default_main_program().global_block().ops] == ["relu"] * 200


def test_odd_sentences():
    tagger = trained.Tagger(TAGGER)
    assert tagger.tag_all([]) == []
    assert tagger.tag(" \n") == tagger.tag([]) == ([], [], [], [])
    assert len(tagger.tag(["", " ", "\0", "\ud800", "a" * 10_000]).tags) == 5
    for sentence in None, 3, b"Ada", {"Ada"}, {"text": "Ada"}, ["Ada", None], [["Ada"]]:
        with pytest.raises(TypeError, match="must be a str"):
            tagger.tag(sentence)
    with pytest.raises(ValueError, match="split must be one of"):
        tagger.tag("Ada", split="words")


def test_a_crf_s_confidence_is_the_share_of_all_paths():
    model, words = trained.Tagger(TAGGER)._model, ["York", "Ann", "zzz"]
    ((_, (scores, moves)),) = model._runs([words], model.inner_values)
    paths = np.array(list(itertools.product(range(scores.shape[1]), repeat=3)))
    totals = scores[range(3), paths].sum(1) + moves[2 + paths[:, :-1], paths[:, 1:]].sum(1)
    weights = np.exp(totals + moves[0, paths[:, 0]] + moves[1, paths[:, -1]])
    expected = weights @ (paths == paths[weights.argmax()]) / weights.sum()
    assert trained.Tagger(TAGGER).tag(words).confidences == pytest.approx(expected, abs=1e-4)


def test_a_crf_predicts_no_illegal_transition():
    sentences = itertools.product(["York", "Ann", "saw", "New", "Mary"], repeat=3)
    for result in trained.Tagger(TAGGER).tag_all(sentences):
        for before, tag in itertools.pairwise(["O", *result.tags]):
            assert not tag.startswith("I") or before[2:] == tag[2:]


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("BIOB", ">I O>I"),
        ("IOIB", ">B O>B"),
        ("IEOE", "I> I>O"),
        ("SSSBI", ">I S>I"),
        ("BEBE", ">E E>E B> B>B"),
        ("BEBBB", ">E E>E"),
    ],
)
def test_the_scheme_decides_what_is_illegal(sentence, expected):
    illegal = illegal_transitions(sorted(set(sentence)), [list(sentence)])
    assert {pair.replace("\t", ">") for pair in illegal} == set(expected.split())


@pytest.mark.parametrize(
    "tags", ["B-X M-X E-X S-X O", "X-B X-I X-I X-B 0", "B_X I_X L_X U_X", "b-X i-X i-X b-X o"]
)
def test_chunk_schemes(tags):
    assert chunks_in([[], tags.split()]) == [[], [(0, 3, "X"), (3, 4, "X")]]


def test_evaluate(tmp_path):
    out = run("evaluate", TAGGER, saved(tmp_path, TAGGED + TAGGED.replace("LOC", "PER"))).out
    assert "accuracy 0.8333 on 6 words" in out
    assert [line.split() for line in out.splitlines()[3:]] == [
        ["LOC", "0.5000", "1.0000", "0.6667", "1"],
        ["PER", "1.0000", "0.6667", "0.8000", "3"],
        ["all", "0.7500", "0.7500", "0.7500", "4"],
    ]
    out = run("evaluate", TAGGER, saved(tmp_path, TAGGED.replace("LOC", "GPE"))).out
    assert "1 words have tags that the tagger never learnt, such as B-GPE" in out
    assert "needs a tagger" in error_of("evaluate", FIXTURES / "recipes-v1/lm", "data")


@pytest.mark.parametrize("form", ["{role}-{kind}", "{role}_{kind}", "{kind}-{role}"])
@pytest.mark.parametrize("roles", ["I", "BI", "IE", "BIES", "BILU", "BMES", "BMEW"])
def test_scores_equal_seqeval_s(roles, form):
    metrics = pytest.importorskip("seqeval.metrics", exc_type=ImportError)
    # By default seqeval knows the roles only as B, I, E and S.
    usual = str.maketrans("MLUW", "IESS")
    names = {"O": "O"} | {
        form.format(role=role, kind=kind): f"{role.translate(usual)}-{kind}"
        for role, kind in itertools.product(roles, "XY")
    }
    chance = random.Random(0)
    guesses, labels = ([chance.choices([*names], k=9) for _ in range(200)] for _ in range(2))
    renamed = ([[names[tag] for tag in tags] for tags in side] for side in (labels, guesses))
    report = metrics.classification_report(*renamed, output_dict=True)
    for line in score_table(scores_by_type(guesses, labels, True)).splitlines()[1:]:
        name, *figures = line.split()
        expected = report["micro avg" if name == "all" else name].values()
        assert list(map(float, figures)) == pytest.approx(list(expected), abs=1e-4)


def test_a_language_model_from_python(tmp_path):
    folder = FIXTURES / "recipes-v1/lm"
    model, printed = trained.LanguageModel(folder), run("predict", folder, saved(tmp_path, "Ada"))
    with ThreadPoolExecutor(4) as pool:
        assert {f"Ada{text}\n" for text in pool.map(model.generate, ["Ada"] * 8)} == {printed.out}
    as_json = json.loads(run("predict", folder, tmp_path / "data", "--json").out)
    assert as_json == {"prompt": "Ada", "continuation": printed.out[3:-1]}
    with pytest.raises(ValueError, match="not a tagger"):
        trained.Tagger(folder)
    assert model.generate(length=0) == ""
    assert model.generate("Ada\r\n", 9) == model.generate("Ada\n", np.int64(9))
    for name, value in {"prompt": None, "length": 2.5, "seed": None, "temperature": "0"}.items():
        with pytest.raises(TypeError, match=f"{name} must be"):
            model.generate(**{name: value})
    with pytest.raises(ValueError, match="temperature must be finite"):
        model.generate(temperature=float("nan"))


def test_a_folder_of_version_2_resumes_and_exports(tmp_path):
    out, corpus = shutil.copytree(TAGGER, tmp_path / "out"), write_corpus("tagger", tmp_path)
    assert run("train", "tagger", corpus, "--output", out, "--resume", "--epochs", 11).status == 0
    assert len(metrics_of(out)["history"]) == 11
    pytest.importorskip("onnx.checker")
    assert run("export", out, tmp_path / "out.onnx").status == 0


@pytest.mark.parametrize("first_line", ["", "22 2\n"], ids=["GloVe", "word2vec"])
def test_vectors_tag_words_that_training_never_saw(tmp_path, first_line):
    tags = dict(zip("abcdefghijklmnopqrstuv", "XY" * 11, strict=True))
    vectors, out = tmp_path / "vectors", tmp_path / "out"
    rows = (
        f"{word}{word} {'1.0 0.0' if tag == 'X' else '0.0 1.0'} \n" for word, tag in tags.items()
    )
    vectors.write_text(first_line + "".join(rows))
    corpus = "".join(f"{word}{word}\t{tags[word]}\n\n" for word in list(tags)[:18] * 4)
    assert "22 vectors of 2 numbers" in train(tmp_path, corpus, "--vectors", vectors)
    results = trained.Tagger(out).tag_all(["ss", "tt", "uu", "vv"])
    assert [result.tags for result in results] == [["X"], ["Y"], ["X"], ["Y"]]
    resume = ["train", "tagger", tmp_path / "data", "--output", out, "--resume", "--epochs", 21]
    assert run(*resume).status == 0
    vectors.write_text("aa 1.0 2.0\nbb 1.0\n")
    assert "vectors:2: expected a word and 2 numbers, but got 1" in error_of(*resume)
    pytest.importorskip("onnx.checker")
    assert run("export", out, tmp_path / "out.onnx").status == 0


def test_an_export_tags_as_the_folder_does(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    train(tmp_path, write_corpus("tagger", tmp_path, 30).read_text(encoding="utf-8"))
    assert run("export", tmp_path / "out", tmp_path / "out.onnx").status == 0
    model = trained.Tagger(tmp_path / "out")._model
    sentences = [["Mary", "Ann", "saw", "Donaudampfschifffahrt", "Paris"], ["☃", "saw"]]
    words, feed = [*sentences[0], *sentences[1]], {}
    for name, tensor in model._inputs.feed(words, [5, 2], model._inputs.feature_ids(words)).items():
        rows, (lengths,) = np.array(tensor), tensor.recursive_sequence_lengths()
        feed[name] = np.full((len(lengths), max(lengths), rows.shape[1]), 10**6)
        feed[name][np.arange(max(lengths)) < np.c_[lengths]] = rows
        feed[f"{name}_lengths"] = np.array(lengths)
    (found,) = runtime.InferenceSession(tmp_path / "out.onnx").run(None, feed)
    tags = np.array(model.vocabulary["tags"])[found].tolist()
    assert [tags[0], tags[1][:2]] == list(model.tag(sentences))


def test_features_tell_of_the_words_that_share_a_stem():
    tagged = [("walk", "V"), ("Walk", "V"), ("walk", "N"), ("walks", "N"), ("talks", "V")]
    features = WordFeatures(2, usual_tags(tagged))
    assert features.of("Walked")[-2:] == ["stem:ed+V|N", "longer:"]
    assert features.of("talk")[-2:] == ["stem:", "longer:s+V"]


def test_the_loss_that_is_reported_is_that_of_the_tags(tmp_path):
    train(tmp_path, "a\tX\nb\tY\n\n" * 20, "--epochs", 1)
    # Guessing among the neighbours' classes would add 2 nats.
    assert metrics_of(tmp_path / "out")["train_loss"] == pytest.approx(np.log(2), abs=0.1)


def test_a_folder_of_version_1_resumes_on_a_file_that_is_now_read_otherwise(tmp_path):
    out = shutil.copytree(FIXTURES / "recipes-v1" / "titled", tmp_path / "out")
    for epochs in (2, 3):
        command = ["train", "tagger", FIXTURES / "recipes-v1" / "titled.txt", "--output", out]
        assert run(*command, "--resume", "--epochs", epochs).status == 0
        assert metrics_of(out)["epochs"] == epochs
