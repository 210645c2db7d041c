"""What is learned from free text, and what of it may leave."""

from dataclasses import replace
from zlib import crc32

import numpy as np
import pandas as pd
import pytest

from fedmocha.core.errors import PeerError
from fedmocha.device_agent.dataset import Dataset, summaries_of
from fedmocha.preprocessing.kinds.text import buckets_of, with_free_text_declared
from fedmocha.preprocessing.schema import agree
from fedmocha.preprocessing.transform import Transform
from fedmocha.preprocessing.wellformed import check_summary
from fedmocha.protocol.outline import Features, Vocabulary, Welcome
from fedmocha.protos.codec import encode
from fedmocha.tables.arrays import table_of
from support.tables import diary, run_of

WELCOME = Welcome(0, 0.0, None, "auto", True, True, salt=1)
TEXT = {"note": {"kind": "text"}}


def bucket(word):
    return crc32(word.encode()) % 2**20


def device(name, *notes, columns=TEXT):
    frame = diary(60, seed=ord(name))
    frame.loc[: len(notes) - 1, "note"] = notes
    rows = Dataset(table_of(frame[["note", "x"]], frame.label, columns=columns), WELCOME, 0, name)
    return rows, summaries_of([rows], WELCOME, [name])[0]


def test_an_agent_sends_nothing_of_text_unless_it_is_declared():
    _, summary = device("a", "gout", columns=None)
    assert not summary.free_text and not summary.text[0].sealed


def test_what_one_row_or_one_device_holds_stays_there():
    rows, summary = device("a", "gout today", "gout today", "mumps now", "bad mumps")
    others = {name: device(name, "gout again", "more gout")[1] for name in "bc"}
    assert bucket("gout") not in summary.free_text[0].buckets and b"mumps" not in encode(summary)
    schema = agree({"a": summary} | others, "auto").schema
    assert bucket("mumps") in set(summary.free_text[0].buckets) - set(schema.free_text[0].buckets)
    transform = Transform(schema, Features("standard"))
    gout = transform.input_names().index(f"note#{bucket('gout')}")
    v = transform.rows(rows.table, None).combine(np.ones((1, 60)))[0]
    assert v[gout] == 0 and np.count_nonzero(v) > 20


def test_names_and_identifiers_are_not_taken_for_text():
    frame = diary(60)
    frame["who"] = [f"Anna Maria De {chr(65 + i % 26)}{'a' * (i // 26 + 1)}" for i in range(60)]
    frame["code"] = [f"{i}a-{i}b-{i}c-{i}d" for i in range(60)]
    frame["home_address"] = frame.note
    (table,) = with_free_text_declared({"a": table_of(frame, None)}).values()
    assert list(table.declared) == ["note"]


@pytest.mark.parametrize(
    "lists", [((2, 1), (2, 2)), ((1, 2**21), (2, 2)), ((1,), ()), ((1,), (99,))]
)
def test_a_malformed_vocabulary_is_refused(lists):
    with pytest.raises(PeerError, match="free text"):
        check_summary(replace(device("a", "gout")[1], free_text=(Vocabulary("note", 60, *lists),)))


def test_a_script_without_spaces_is_learned_from_and_older_buckets_are_as_they_were():
    def reviews(seed):
        random = np.random.default_rng(seed)
        filler, good = (
            ["กล่อง", "ราคา", "และ", "ขนาด", "ร้าน", "ครอบครัว"],
            random.integers(2, size=80),
        )
        words = [[*random.choice(filler, 5), ["แพง", "ชอบ"][each]] for each in good]
        return table_of(
            pd.DataFrame({"note": ["".join(random.permutation(w)) for w in words]}), good
        )

    fleet = with_free_text_declared({"a": reviews(0), "b": reviews(1)})
    model, new = run_of(fleet, lam=1e-3).model(), reviews(2)
    assert np.mean(model.choices(model.scores(new, "a")) == new.target) > 0.97
    assert [each for each in buckets_of("ชอบ") if each < 2**20] == [bucket("ชอบ")]
