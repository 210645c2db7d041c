from collections import Counter

import pytest

from fedmocha.core.errors import InputError
from fedmocha.fleet.link import Shaping
from fedmocha.fleet.profiles import MAX_CONTAINERS, Profile, assign, read_profiles

TABLET = """version = 1
[tablet]
cpu = 0.5
memory_mb = 300
down_kbit = 900
up_kbit = 100
round_trip_ms = 40
"""


def counts(mix, devices):
    return Counter(each.name for each in assign(mix, devices, read_profiles()))


def test_counts_are_kept_and_profiles_without_one_share_the_rest():
    assert counts("phone=20, wearable=10", 30) == {"phone": 20, "wearable": 10}
    assert counts("laptop,wearable=2,phone", 7) == {"laptop": 3, "phone": 2, "wearable": 2}
    assert counts(None, 8) == dict.fromkeys(read_profiles(), 2)


@pytest.mark.parametrize(
    ("mix", "devices", "complaint"),
    [
        ("phone=20,wearable=9", 30, "add up to 29 devices, and the data has 30"),
        ("phone=999999999,laptop", 30, "add up to 999999999"),
        ("toaster=30", 30, "no profile 'toaster'; known: laptop"),
        ("", 30, "no profile ''"),
        ("phone=-1", 30, "whole number"),
        ("phone", MAX_CONTAINERS + 1, "past the limit"),
    ],
)
def test_a_mix_that_does_not_fit_is_refused(mix, devices, complaint):
    with pytest.raises(InputError, match=complaint):
        counts(mix, devices)


def test_a_file_of_ones_own_is_read_as_windows_saves_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(TABLET, encoding="utf-8-sig", newline="\r\n")
    assert read_profiles(path) == {"tablet": Profile("tablet", 0.5, 300, Shaping(900, 100, 40))}


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("version = 1", "version = 2", "version = 1"),
        ("cpu = 0.5", "cpu = 0", "tablet.cpu must be at least 0.05"),
        ("cpu = 0.5", "cpu = nan", "finite"),
        ("up_kbit = 100", "up_kbit = '1; reboot'", "must be a number"),
        ("up_kbit = 100", "", "lacks up_kbit"),
        ("up_kbit", "upload", "unknown key upload"),
        ("[tablet]", '["../x"]', "a profile's name"),
        ("[tablet]", "", "must be a table"),
        ("[tablet]", "[tablet", "line 2"),
        (TABLET, "version = 1", "no profile"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, right, wrong, complaint):
    path = tmp_path / "mine.toml"
    path.write_text(TABLET.replace(right, wrong))
    with pytest.raises(InputError, match=rf"mine\.toml.*{complaint}"):
        read_profiles(path)
