"""Small files that claim to be huge, and long lines."""

import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import scipy.io
import xlsxwriter
from arro3.core import Array

from fedmocha.core.errors import InputError
from fedmocha.tables.device import read_table
from support.tables import contents, parquet


def assert_refused_cheaply(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"{path.name}.*{message}"):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def far_workbook(path, cell, value):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet("rows")
        sheet.write_row(0, 0, ["a", "label"])
        sheet.write_row(1, 0, [1, 0])
        sheet.write(cell, value, book.add_format({"bold": True}))
    return path


def test_a_far_cell_is_refused_before_the_sheet_is_loaded(tmp_path):
    path = far_workbook(tmp_path / "a.xlsx", "Z1048576", " ")
    assert_refused_cheaply(path, "'rows' reaches row 1,048,576 and column 26 with only 5")


@pytest.mark.parametrize(("cell", "value"), [("XFD1048576", None), ("Z5000", " ")])
def test_far_formatting_and_a_near_space_do_no_harm(tmp_path, cell, value):
    path = far_workbook(tmp_path / "a.xlsx", cell, value)
    assert contents(read_table(path)) == {"a": [1], "target": [0]}


def test_a_far_cell_in_an_open_document(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr(
            "content.xml",
            '<table:table><table:table-row table:number-rows-repeated="999999"/><table:table-row>'
            '<table:table-cell table:number-columns-repeated="25"/>'
            '<table:table-cell office:value-type="float" office:value="1"/>',
        )
    assert_refused_cheaply(tmp_path / "a.ods", "row 1,000,000 and column 26")


def test_a_workbook_that_unpacks_without_end(tmp_path):
    path = far_workbook(tmp_path / "a.xlsx", "C1", None)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/more.xml", bytes(65 * 2**20))
    assert_refused_cheaply(path, "would unpack to over 64 MiB")


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        ("<f8", (100, 5_000_000), "too short for its shape"),
        ("<f8", (10**10, 0), "would unpack"),
        ("<U0", (10**10,), "would unpack"),
    ],
)
def test_an_npz_that_claims_what_it_lacks(tmp_path, dtype, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("X.npy", header.getvalue())
    assert_refused_cheaply(tmp_path / "a.npz", message)


def test_an_npz_of_very_many_zeros(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", X=np.zeros((70_000, 1000), bool), y=np.zeros(70_000))
    assert_refused_cheaply(tmp_path / "a.npz", "would unpack to over 512 MiB")


def test_sparse_rows_that_claim_too_many_columns(tmp_path):
    parts = {"X_data": [1.0], "X_indices": [0], "X_indptr": [0, 1], "X_shape": [1, 5 * 10**9]}
    np.savez(tmp_path / "a.npz", y=[1], **parts)
    assert_refused_cheaply(tmp_path / "a.npz", "5,000,000,000 columns, and the limit")


@pytest.mark.parametrize("lie", ["shape", "length"])
def test_a_mat_that_claims_what_it_lacks(tmp_path, lie):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"X": np.ones((3, 7))})
    head, body = path.read_bytes()[:128], path.read_bytes()[128:]
    if lie == "shape":
        body = body.replace(struct.pack("<ii", 3, 7), struct.pack("<ii", 300, 5_000_000))
    else:
        body = zlib.compress(body[:4] + struct.pack("<I", 2**31) + body[8:])
        body = struct.pack("<II", 15, len(body)) + body
    path.write_bytes(head + body)
    assert_refused_cheaply(path, "would unpack")


def test_parquet_that_grows_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("fedmocha.tables.parquet.FREE_ARRAYS", 2**20)
    zeros = Array.from_numpy(np.zeros(10**6))
    assert_refused_cheaply(parquet(tmp_path / "a.parquet", a=zeros, label=zeros), "would unpack")


@pytest.mark.parametrize("suffix", ["csv", "txt", "svm"])
def test_a_line_of_a_gigabyte(tmp_path, suffix):
    with (tmp_path / f"a.{suffix}").open("wb") as file:
        file.write(b"1 1:1" * 9)
        file.truncate(2**30)
    assert_refused_cheaply(tmp_path / f"a.{suffix}", "row 1 is past the limit of 16,777,216")


def test_too_many_columns_of_text(tmp_path):
    (tmp_path / "a.csv").write_text("1," * 2_000_001)
    assert_refused_cheaply(tmp_path / "a.csv", "columns, and the limit is 2,000,000")
