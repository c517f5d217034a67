"""Cutting raw text, as made-up corpora of several conventions teach it."""

import pytest

from fluidc.recipes.splitting import Splitter, usual_contractions
from fluidc.recipes.word_boundaries import word_counts

ENGLISH = """Mr. Lee did n't pay $ 3.50 , and Ada 's well - read son left .
We ca n't see " the long - lost cat " ( or 1,200 dogs ) ..."""
HYPHENS_KEPT = "a well-read , long-lost , one-eyed , old-time and far-flung son - he left ."
FRENCH = "l' usine d' Albi ferme aujourd'hui , dit -il .\nqu' a -t-il vu ?"


def splitter(corpus, contractions=()):
    sentences = [[w.replace("_", " ") for w in line.split()] for line in corpus.splitlines()] * 3
    words = [word for words in sentences for word in words]
    return Splitter(word_counts(sentences), usual_contractions(list(contractions), words))


@pytest.mark.parametrize(
    ("corpus", "text", "words"),
    [
        (
            ENGLISH,
            '("London," Mr. Fox hadn\'t $12.75...',
            '( " London , " Mr. Fox had n\'t $ 12.75 ...',
        ),
        (ENGLISH, "Bo\u2019s 9,000 far-off hills.", "Bo \u2019s 9,000 far - off hills ."),
        (
            ENGLISH,
            "(see https://a.org/b-c?d=1, or e-f@g.org).",
            "( see https://a.org/b-c?d=1 , or e-f@g.org ) .",
        ),
        (ENGLISH, "Ada 's son did n't go .", "Ada 's son did n't go ."),
        (HYPHENS_KEPT, "far-off hills, too.", "far-off hills , too ."),
        (
            FRENCH,
            "L'eau d\u2019ici, aujourd'hui, va-t-il?",
            "L' eau d\u2019 ici , aujourd'hui , va -t-il ?",
        ),
        ("वह घर गया ।", "मैं किताबें पढ़ूँगा।", "मैं किताबें पढ़ूँगा ।"),
        ("we left, they came, all went. so did he.", "you stayed, too.", "you stayed, too."),
        ("tôi đi Hà_Nội .", "Đi Hà Nội, Hà.", "Đi Hà_Nội , Hà ."),
        ("我 去 南 京", "我去 北京", "我 去 北 京"),
    ],
)
def test_the_corpus_decides(corpus, text, words):
    assert splitter(corpus).split(text) == [word.replace("_", " ") for word in words.split()]


def test_punctuation_comes_off_on_request_though_training_had_it_attached():
    attached = splitter("Mr. Lee left, they came, all went. @bo #fun -1")
    words = attached.split("Mr. Fox, @ada #cats -5 too.", "punctuation")
    assert " ".join(words) == "Mr. Fox , @ada #cats -5 too ."
    assert attached.split("a,b c.", "spaces") == ["a,b", "c."]


def test_only_the_usual_contractions_are_undone():
    found = [("cannot", ["can", "not"]), ("its", ["it", "s"])]
    assert splitter("its dog can not go", found).split("Its CANNOT") == ["Its", "CAN", "NOT"]


def test_text_without_spaces_is_refused_unless_its_words_are_apart():
    japanese = splitter("佐藤 さん は 京都 から 来た 。")
    with pytest.raises(ValueError, match="cannot cut '田中さんは東京から来た' into words"):
        japanese.split("田中さんは東京から来た。")
    assert japanese.split("ウラジオストク から 来た。") == ["ウラジオストク", "から", "来た", "。"]
    assert splitter(ENGLISH).split("東京から来た") == ["東京から来た"]


def test_a_long_stretch_of_marks_loses_nothing():
    text = "a-b.'" * 20_000
    assert "".join(splitter(ENGLISH).split(text)) == text
