"""DATA in each of its forms, and `fedmocha data`."""

import io
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fedmocha.cli.main import main
from fedmocha.core.errors import InputError
from fedmocha.tables.fleet import from_arrays, read_fleet
from fedmocha.tables.writers import file_stems, write_fleet
from support.tables import contents, parquet

ROWS = "a,label\n1,0\n2,1\n"


def folder_of(path, files):
    path.mkdir(exist_ok=True)
    for name, text in files.items():
        (path / name).write_text(text)
    return path


def test_a_folder_has_a_device_a_table_whatever_else_lies_there(tmp_path, caplog):
    clutter = dict.fromkeys([".DS_Store", "~$p2.xlsx", "README.txt", "notes.txt", "a.png"], "hello")
    folder_of(tmp_path, {"p10.csv": ROWS, "p2.CSV": ROWS, "p3.txt": ROWS} | clutter)
    (tmp_path / "out").mkdir()
    assert list(read_fleet(tmp_path)) == ["p2", "p3", "p10"]
    assert [record.args for record in caplog.records] == [("'a.png'",), ("'notes.txt'",)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tables"),
        ({"a.csv": ROWS, "a.tsv": ROWS}, "name the same device"),
        ({"a.csv": ROWS, "b.csv": ""}, "b.csv is empty"),
    ],
)
def test_a_folder_that_is_no_fleet(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_fleet(folder_of(tmp_path, files))


def test_one_table_is_split_by_its_device_column(tmp_path):
    path = tmp_path / "all.csv"
    path.write_text("Who,a,label\n10,1,0\n007,2,1\n10.0,3,1\n7,4,0\nNA,5,0\nNA ,6,0\n")
    fleet = read_fleet(path, device_column="who")
    rows = {name: table.numbers[:, 0].tolist() for name, table in fleet.items()}
    assert list(rows.items()) == [("007", [2]), ("7", [4]), ("10", [1, 3]), ("NA", [5, 6])]
    with pytest.raises(InputError, match="device_column="):
        read_fleet(path)


@pytest.mark.parametrize("form", ["csv", "svm", "npz", "parquet"])
def test_devices_that_differ_in_letter_case_stay_apart(tmp_path, caplog, form):
    path, names = tmp_path / f"all.{form}", ["aB3", "Ab3", "007", "7"]
    if form == "npz":
        np.savez(path, X=np.ones((4, 1)), y=np.ones(4), qid=names)
    elif form == "parquet":
        parquet(path, qid=names, a=[1.0] * 4, label=[1.0] * 4)
    else:
        head, row = ("qid,a,label\n", "{},1,1\n") if form == "csv" else ("", "1 qid:{} 1:1\n")
        path.write_text(head + "".join(map(row.format, names)))
    assert sorted(read_fleet(path, device_column="qid")) == sorted(names)
    assert "two devices" in caplog.text


def test_devices_named_by_close_fractions_stay_apart():
    fleet = from_arrays([[1], [2], [3]], [0, 1, 0], [20240101.1, 20240101.2, 3.0])
    assert list(fleet) == ["3", "20240101.1", "20240101.2"]


def test_npz_and_mat_hold_the_same_fleet(tmp_path):
    X, y, task = np.arange(12.0).reshape(6, 2), np.arange(6), np.array([2, 1, 2, 1, 1, 1])
    np.savez(tmp_path / "a.npz", X=X, y=y, task=task)
    cells = np.empty((2, 2), object)
    for i in range(2):
        cells[0, i], cells[1, i] = X[task == i + 1], y[task == i + 1, None]
    scipy.io.savemat(tmp_path / "a.mat", {"X": cells[0], "Y": cells[1]})
    for name in ("a.npz", "a.mat"):
        fleet = read_fleet(tmp_path / name, ignore=["x0"])
        assert list(fleet) == ["1", "2"]
        assert contents(fleet["2"]) == {"x1": [1, 5], "target": [0, 2]}


@pytest.mark.parametrize(
    ("X", "y", "devices", "message"),
    [
        ([[1], [2]], [1], [1, 1], "2 rows, and y has 1"),
        ([[1], [2]], [1, np.nan], [1, 1], "y is empty or NaN in row 2"),
        ([[1], [2]], [1, 0], ["a", None], "devices is empty or NaN in row 2"),
        ([[1], [np.inf]], [1, 0], [1, 1], "row 2, column 'x0'"),
        ([1, 2], [1, 0], [1, 1], "rows × columns"),
        ([[1], [2]], [1, 0], ["a", "\x1b[2J"], "cannot be printed"),
    ],
)
def test_bad_arrays(X, y, devices, message):
    with pytest.raises(InputError, match=message):
        from_arrays(X, y, devices)


@pytest.mark.parametrize("form", ["csv", "npz"])
def test_a_written_fleet_reads_back(tmp_path, form):
    frame = pd.DataFrame({"=a": [0.1, None, 1e-9], "n": pd.array([1, None, 3], "Int64")})
    frame["kind"] = ["=1+1", None, 'say "a, b"']
    fleet = from_arrays(frame, ["@up", "down", "down"], ["p", "p", "q"])
    assert contents(fleet["p"])["n"] == [1, None]
    write_fleet(tmp_path, fleet, form)
    again = read_fleet(tmp_path)
    assert [contents(again[name]) for name in fleet] == list(map(contents, fleet.values()))
    if form == "csv":
        assert (tmp_path / "p.csv").read_text().startswith("'=a,n,kind,label\n0.1,1,'=1+1,'@up\n")


@pytest.mark.parametrize("form", ["svm", "npz"])
def test_a_sparse_fleet_is_written_sparse(tmp_path, form):
    X = sparse.csr_array([[0, 1 / 3, 0], [0, 0, 0], [2, 0, 5]])
    write_fleet(tmp_path, from_arrays(X, [1, -1, 1], [4, 4, 4]), form)
    table = read_fleet(tmp_path)["4"]
    assert (table.numbers != X).nnz == 0
    assert table.target.tolist() == [1, -1, 1]


def test_split_keeps_hostile_names_inside_its_folder(tmp_path, capsys):
    names = ["../up", "/root", "..", "a", "A", "con", "README", "a_2"]
    np.savez(tmp_path / "a.npz", X=np.ones((8, 1)), y=np.arange(8), task=names)
    command = ["data", "split", str(tmp_path / "a.npz"), "--out", str(tmp_path / "out")]
    assert main(command) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npz", "out"]
    assert sorted(each.target[0] for each in read_fleet(tmp_path / "out").values()) == [*range(8)]
    assert main(command) == 2
    assert "new or empty" in capsys.readouterr().err


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("aA./\\:_2~$é", min_size=1, max_size=4)))
def test_stems_are_plain_and_distinct(names):
    stems = file_stems(names).values()
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert not any(stem.startswith(".") or set(stem) & set("/\\:") for stem in stems)


def test_the_built_in_fleet_can_be_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["data", "split", "demo", "--out", "devices"]) == 0
    assert len(read_fleet(tmp_path / "devices")) == 24


@pytest.fixture
def mirror(tmp_path):
    """A local server with an archive laid out like UCI's."""
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w") as archive:
        for part, subject in (("train", 7), ("test", 2)):
            files = {
                "X": f"  1.5e-001 -{subject}\r\n" * 2,
                "y": "4\n1\n",
                "subject": f"{subject}\n" * 2,
            }
            for name, text in files.items():
                archive.writestr(f"UCI HAR Dataset/{part}/{name}_{part}.txt", text)
    with zipfile.ZipFile(tmp_path / "har.zip", "w") as archive:
        archive.writestr("UCI HAR Dataset.zip", inner.getvalue())
    (tmp_path / "cut.zip").write_bytes(inner.getvalue()[:200])
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_har(mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    out = tmp_path / "data" / "har.npz"

    def fetch(name):
        return main(["data", "fetch", "har", "--url", f"{mirror}/{name}", "--out", str(out)])

    assert (fetch("absent.zip"), fetch("cut.zip")) == (1, 1)
    assert not out.exists()
    assert fetch("har.zip") == 0
    assert capsys.readouterr().out == f"{out}\n"
    fleet = read_fleet(out)
    assert list(fleet) == ["2", "7"]
    assert fleet["7"].numbers == pytest.approx(np.array([[0.15, -7]] * 2))
    assert fleet["7"].target.tolist() == [4, 1]
    assert fetch("har.zip") == 2
