"""What Mash and MEGA write, and other lists of pairs."""

import itertools

import numpy as np
import pandas as pd
import pytest

from jaxcond import InputError
from jaxcond.files import read_dissimilarities

NAMES = ["Q_1.fna", "B_2.fna", "X_3.fna", "A_4.fna", "M_5.fna"]
PLACES = np.array([0, 1, 3, 7, 15]) / 64
D = np.abs(np.subtract.outer(PLACES, PLACES))
ALL, ONCE = list(itertools.product(range(5), repeat=2)), list(itertools.combinations(range(5), 2))


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "d.txt").write_text(text)
        return read_dissimilarities(tmp_path / "d.txt", **options)

    return run


def listing(form, pairs=ONCE, names=NAMES):
    cells = [{"a": names[i], "b": names[j], "d": D[i, j]} for i, j in pairs]
    return "".join(form.format(row=row, **cell) + "\n" for row, cell in enumerate(cells))


def mash_rows(end):
    return "".join("\t".join([NAMES[i], *map(str, D[i, : end(i)])]) + "\n" for i in range(5))


def mega(side, per_block=5, errors=None, head=True):
    text = f"#mega\n!Title: a, b;\n!Format DataType=Distance DataFormat={side} NTaxa=5;\n"
    text = text + "!Description\n  No. of Sites : 812\n;\n\n" if head else "Title: a\n\n"
    text += "".join(f"[{i + 1:2}] #{name}\n" for i, name in enumerate(NAMES))
    for start in range(0, 5, per_block):
        block = range(start, min(start + per_block, 5))
        text += "\n[ " + " ".join(str(j + 1) for j in block) + " ]\n"
        for i in range(5):
            text += f"[{i + 1:2}] "
            for j in block:
                if j < i if side == "LowerLeft" else j > i:
                    text += f" {D[i, j]}" + " [0.009]" * (errors == "beside")
                elif i != j:
                    text += "[0.009 ]" * (errors == "opposite")
            text += "\n"
    return text if head else text + "\nTable. Estimates of divergence\nThere were 812 positions.\n"


FORMS = {
    "mash dist": listing("{a}\t{b}\t{d}\t3.1e-45\t{row}/1000", ALL),
    "mash triangle -E": listing("{b}\t{a}\t{d}\t0\t{row}/1000"),
    "mash dist -t": "\t".join(["#query", *NAMES]) + "\n" + mash_rows(lambda i: 5),
    "mash triangle": "\t5\n" + mash_rows(lambda i: i),
    "mash triangle, with its messages": "\t5\n" + mash_rows(lambda i: i) + "Max p-value: 0\n",
    "mega columns": "Title: a\n\nSpecies 1Species 2Distance\n"
    + listing("{a} {b}  {d}")
    + "\nTable.",
    "mega columns as csv": "Species 1,Species 2,Dist,Std. Err\n" + listing("{a},{b},{d},0.009"),
    "mega as csv": ",".join(["", *NAMES]) + "\n" + mash_rows(lambda i: i).replace("\t", ","),
    "mega by hand": "#MEGA\n!Format\n DataType=distance\n DataFormat=upperright;\n"
    + "".join(f"#{name}\n" for name in NAMES)
    + listing("{d}"),
    "the value first": "km,one,other\n" + listing("{d},{a},{b}"),
    "an empty column": listing("{a},,{b},{d},0.5"),
    "a named value": "row,one,other,sites,distance,note\n" + listing("{row},{a},{b},812,{d},ok"),
    **{
        f"mega {side} {block} {errors} {head}": mega(side, block, errors, head)
        for side in ("LowerLeft", "UpperRight")
        for block in (2, 5)
        for errors in (None, "beside", "opposite")
        for head in (True, False)
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_gives_the_square(read, form):
    frame = read(FORMS[form])
    assert sorted(frame.index) == sorted(NAMES)
    np.testing.assert_array_equal(frame.loc[NAMES, NAMES], D)


def test_numbered_points_with_further_columns(read):
    frame = read(listing("{a} {b} {d} 0.5 {row}", names=range(1, 6)))
    np.testing.assert_array_equal(frame, D)
    assert "values in '3', and left out '4', '5'" in frame.attrs["notes"][1]


def test_names_with_spaces_in_megas_columns(read):
    names = ["Homo sapiens", "Pan", "Mus m. domesticus", "Rat 2", "Bos"]
    frame = read("Species 1  Species 2  Distance\n" + listing("{a:18}{b:18} {d}", names=names))
    np.testing.assert_array_equal(frame.loc[names, names], D)


def test_ignore_takes_columns_and_points(read):
    frame = read("a,b,sites,km\n" + listing("{a},{b},812,{d}"), ignore=["sites,q_1.fna"])
    np.testing.assert_array_equal(frame, D[1:, 1:])
    with pytest.raises(InputError, match="no point 'Z'"):
        read(FORMS["mash triangle"], ignore=["Z"])


def test_halves_that_differ_around_an_empty_diagonal_are_noted(read):
    assert "standard errors" in read(",a,b,c\na,,.1,.2\nb,3,,.1\nc,4,5,\n").attrs["notes"][-1]


def test_a_point_with_gaps_is_dropped(read):
    values = D.copy()
    values[0, 2:4] = values[2:4, 0] = np.nan
    frame = read(pd.DataFrame(values, NAMES, NAMES).to_csv())
    np.testing.assert_array_equal(frame, D[1:, 1:])
    assert frame.attrs["notes"][-1] == "Dropped 1 of the 5 points for missing values: 'Q_1.fna'."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (mega("LowerLeft").replace(" 0.125", ""), "10 pairs, but holds 9"),
        (mega("LowerLeft").replace("0.125", "0.l25"), "'0.l25' is not a number"),
        (listing("{a}\tother {b}\t{d}\t0\t1/1000", ALL), "is missing"),
        ("#mega\n!Format DataType=DNA;\n#a ACGT\n#b ACGA\n", "holds sequences"),
        (listing("{a},{b},{d},0,{row}").replace("0.125", "0.l25"), "'0.l25' is not a number"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
