import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxcond import InputError
from jaxcond.files import (
    _packed,
    read_binary,
    read_design,
    read_dissimilarities,
    read_examples,
    read_table,
)

ENDINGS = [".csv.gz", ".csv.bz2", ".csv.xz", ".zip", ".xlsx"]
FRAME = pd.DataFrame({"a": [1.234, 2.5, -3e-9], "b": [1, 2, 4], "kind": ["x, y", "é", "x, y"]})


def save(frame, path, index=False):
    (frame.to_excel if path.suffix == ".xlsx" else frame.to_csv)(path, index=index)
    return path


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_reader_takes_packed_files(tmp_path, ending):
    path = tmp_path / f"table{ending}"
    assert read_table(save(FRAME, path)).to_dict("list") == FRAME.to_dict("list")
    assert read_examples(path, target=["a"]).y[:, 0].tolist() == FRAME["a"].tolist()
    bits = pd.DataFrame({"u": [0, 1, 1], "v": [True, False, True]})
    np.testing.assert_array_equal(read_binary(save(bits, path)).rows, bits.astype(bool))
    square = pd.DataFrame([[0, 3, 4.125], [3, 0, 5], [4.125, 5, 0]], [*"abc"], [*"abc"])
    assert read_dissimilarities(save(square, path, index=True)).to_dict() == square.to_dict()
    assert read_design(path).table.to_dict() == square.to_dict()


def test_a_workbook_as_people_lay_it_out(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["What this is about"])
    sheet = book.create_sheet("Data")
    for row in (["Trial"], [], ["dry\nmass", "typed"], [1.234, "0,5"], [2.345, "1,5"]):
        sheet.append([None, *row])
    book.save(tmp_path / "book.xlsx")
    frame = read_table(tmp_path / "book.xlsx")
    assert frame.to_dict("list") == {"dry mass": [1.234, 2.345], "typed": [0.5, 1.5]}
    assert frame.attrs["notes"][:2] == (
        "Read the sheet 'Data', and not 'Sheet'.",
        "Skipped the title above line 3.",
    )
    sheet["XFD1048576"] = 1
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="spans more than"):
        read_table(tmp_path / "book.xlsx")


def test_an_archive_holds_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("data/", "")
        archive.writestr("data/t.csv", "a,b\n1,2\n")
        archive.writestr("__MACOSX/data/._t.csv", "\x00")
    assert read_table(tmp_path / "t.zip").to_dict("list") == {"a": [1], "b": [2]}
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("u.csv", "a,b\n3,4\n")
    with pytest.raises(InputError, match="'data/t.csv', 'u.csv'"):
        read_table(tmp_path / "t.zip")


@pytest.mark.parametrize("ending", ENDINGS)
def test_oversized_and_damaged_files_are_refused(tmp_path, monkeypatch, ending):
    path = save(FRAME, tmp_path / f"table{ending}")
    with monkeypatch.context() as patch:
        patch.setattr(_packed, "MOST_UNPACKED_BYTES", 20)
        with pytest.raises(InputError, match="more than the limit"):
            read_table(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="is damaged"):
        read_table(path)


def test_unpacking_stops_at_the_limit(tmp_path, monkeypatch):
    # The damage at the end is never reached.
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"1,2\n" * 10**6)[:-30])
    monkeypatch.setattr(_packed, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="more than the limit"):
        read_table(tmp_path / "t.gz")
