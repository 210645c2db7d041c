"""A label that few rows have stays on its device, and reaches no other."""

import numpy as np
import pytest

from fedmocha.core.job import Job
from fedmocha.data.table import Table, Text
from fedmocha.protocol.outline import Summary
from fedmocha.protos.codec import encode
from fedmocha.storage.model_file import pack_model
from support.tabletop import Tabletop

REMARK = "ill - HIV, tell Dr Rao"


def site(labels, seed=0):
    x = np.random.default_rng(seed).normal(size=(len(labels), 2))
    if not isinstance(labels[0], str):
        return Table(x, ("a", "b"), np.array(labels, float))
    levels, codes = np.unique(labels, return_inverse=True)
    return Table(x, ("a", "b"), Text(tuple(levels.tolist()), codes))


class Recording(Tabletop):
    def __init__(self, labels, job=None, **options):
        self.down = []
        fleet = {f"d{t}": site(each, t) for t, each in enumerate(labels)}
        super().__init__(fleet, job or Job(lam=0.1), continual=True, **{"min_rows": 10} | options)
        self.run()

    def post(self, sends):
        self.down += (encode(message) for _, message in sends)
        super().post(sends)

    @property
    def up(self):
        return b"".join(encode(message) for _, message in self.said)

    @property
    def classes(self):
        return self.coordinator.model().schema.classes


@pytest.mark.parametrize("min_rows", [1, 10])
def test_a_rare_label_reaches_no_other_device_and_no_model(min_rows):
    usual = ["ill", "well"] * 20
    top = Recording([[*usual, REMARK], usual, usual], min_rows=min_rows)
    assert top.classes == ("ill", "well") and not any(b"HIV" in each for each in top.down)
    for model in (top.coordinator.model(), *(each.model for each in top.agents.values())):
        assert "HIV" not in str(pack_model(model).values)
    assert (b"HIV" in top.up) == (min_rows == 1)
    assert "unlabelled" in " ".join(top.coordinator.run().notes())


def test_among_small_sites_one_rows_label_is_no_class():
    usual = ["ill", "well"] * 6
    top = Recording([[*usual[:10], REMARK], usual[:4] + ["ill"] * 6])
    assert top.classes == ("ill", "well") and b"HIV" not in top.up + b"".join(top.down)


def test_a_site_without_the_positive_label_names_only_its_common_ones():
    top = Recording([["well"] * 12 + [REMARK], ["ill", "well"] * 8], Job(lam=0.1, positive="ill"))
    assert top.classes == ("not ill", "ill") and b"HIV" not in top.up


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_small_site_does_not_send_its_whole_numbers(unit):
    random = np.random.default_rng(0)
    targets = [random.choice(np.arange(20, 95), 12, replace=False) * unit for _ in range(3)]
    top = Recording([list(each) for each in targets])
    summaries = [each for _, each in top.said if isinstance(each, Summary)]
    assert top.coordinator.converged and top.classes == ()
    assert not any(each.classes for each in summaries)
    # Sealed one by one, an age or a salary could be guessed in a moment.
    assert {len(each.sealed_labels) for each in summaries} == {1}


@pytest.mark.parametrize("labels", [list(range(6)), list("abcdef")])
def test_classes_that_are_rare_on_every_site_are_still_learned(labels):
    top = Recording([labels * 2] * 4)
    assert top.classes == tuple(map(str, labels))
    top.join("late", site(labels[:4] * 3), min_rows=10)
    assert "late" in top.run().model().devices and not top.coordinator.devices["late"].notes


def test_a_site_with_no_label_to_send_is_told_why():
    top = Recording([["ill", "well"] * 10] * 2)
    top.join("late", site(list("abcdef") * 2), min_rows=10)
    top.run()
    assert "`values`" in top.goodbyes["late"].reason
