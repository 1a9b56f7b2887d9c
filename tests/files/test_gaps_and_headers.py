import numpy as np
import pandas as pd
import pytest

from jaxcond import InputError
from jaxcond.files import read_binary, read_design, read_examples, read_table


@pytest.fixture
def save(tmp_path):
    def write(content):
        text = (
            content.replace("|", "\n") if isinstance(content, str) else content.to_csv(index=False)
        )
        (tmp_path / "t.csv").write_text(text)
        return tmp_path / "t.csv"

    return write


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["a", "b", "y"])


def test_rows_with_gaps_and_mostly_empty_columns_are_dropped(save, frame):
    frame.loc[3, "a"] = frame.loc[7, "y"] = np.nan
    whole = frame.assign(rare=frame["b"].where(frame.index < 30))
    examples = read_examples(save(whole), target=["y"])
    np.testing.assert_allclose(np.hstack([examples.x, examples.y]), frame.dropna(), rtol=1e-12)
    assert "'rare', which lacks 270 of 300" in examples.notes[1]
    assert examples.notes[2].endswith("300 rows for missing values in 'y', 'a': lines 5, 9.")


def test_a_fault_keeps_its_line_after_rows_are_dropped(save, frame):
    frame.loc[3, "a"], frame.loc[7, "b"] = np.nan, np.inf
    with pytest.raises(InputError, match="line 9, column 2"):
        read_examples(save(frame), target=["y"])


def test_names_are_dropped_and_cost_no_rows(save, frame):
    names = ["Ann", "ann", None, *(f"person {i}" for i in range(297))]
    tickets = [f"PC {i}" if i % 4 == 0 else str(1000 + i) for i in range(300)]
    examples = read_examples(save(frame.assign(name=names, ticket=tickets)), target=["y"])
    assert (examples.features, len(examples.x)) == (("a", "b"), 300)
    assert "'name'" in examples.notes[1] and "'ticket'" in examples.notes[2]


@pytest.mark.parametrize("levels", [[f"state {i}" for i in range(50)], ["2", "3", "4", "5more"]])
def test_categories_are_one_hot(save, frame, levels):
    column = np.resize(levels, 300)
    examples = read_examples(save(frame.assign(c=column)), target=["y"], ignore=["A,b"])
    np.testing.assert_array_equal(examples.x, pd.get_dummies(column))


def test_the_rarest_of_very_many_levels_share_a_column(save, frame):
    column = [*(f"rare {i}" for i in range(3)), *np.resize([f"c{i}" for i in range(99)], 297)]
    examples = read_examples(save(frame.assign(c=column)), target=["y"], ignore=["a", "b"])
    assert examples.x.shape == (300, 100)
    pooled = examples.x[:, examples.features.index("c=(3 others)")]
    assert np.flatnonzero(pooled).tolist() == [0, 1, 2]


def test_binary_rows_with_gaps(save):
    data = read_binary(save("u,v,n|1,yes,2|0,,3|0,no,4|?,no,5|1,no,6"), weights="n")
    assert data.rows.tolist() == [[1, 1], [0, 0], [1, 0]]
    assert data.weights.tolist() == [2, 4, 6]
    with pytest.raises(InputError, match="Write 0 for off"):
        read_binary(save("u,v|1,1|1,|1,1|,1|1,1"))


def test_trials_without_a_response_are_dropped(save):
    trials = read_design(save("a1,b1,a2,b2,resp|p,u,q,v,1|q,u,p,v,|q,v,p,u,0"))
    assert trials.first.tolist() == [["p", "u"], ["q", "v"]]
    assert trials.chose_first.tolist() == [True, False]
    assert trials.notes[0].endswith("line 3.")


def test_an_ignored_column_is_not_read(save):
    path = save("k,p,q,price|a,1,2,$5|b,3,5,€5")
    assert list(read_design(path, ignore=["price"]).table) == ["p", "q"]


@pytest.mark.parametrize(
    "text",
    [
        "rare,low,left|a,low,left|b,high,right|a,low,right",
        "1.5,unknown,red|2.5,3,red|3.5,4,blue|4.5,5,red",
        ",2.5,1.5,3.5|1.5,2,3,4|2.5,3,4,5|0.5,1,1,1",
        "?,?,k|1,2,k|3,4,m|5,6,m",
        ",2,red|1,3,red|2,4,blue|3,5,red",
    ],
)
def test_a_first_row_that_looks_like_the_others_is_data(save, text):
    assert len(read_table(save(text))) == 4


@pytest.mark.parametrize("text", ["p,q|a,b|c,d", ",2,3|1,4,5|2,6,7", "1,x|2,3|4,5"])
def test_a_doubtful_header_is_noted_and_can_be_overruled(save, text):
    frame = read_table(save(text))
    assert len(frame) == 2 and "`--no-header`" in frame.attrs["notes"][0]
    assert len(read_table(save(text), header=False)) == 3
