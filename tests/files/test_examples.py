import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from jaxcond import InputError
from jaxcond.files import read_examples


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(12, 3)), columns=["a", "b", "Out"])


@pytest.fixture
def read(tmp_path):
    def through_file(frame, target=("out",), saving=None, **options):
        frame.to_csv(tmp_path / "data.csv", **{"index": False, **(saving or {})})
        return read_examples(tmp_path / "data.csv", target=target, **options)

    return through_file


@pytest.fixture
def read_npz(tmp_path):
    def through_file(x, y, **options):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        return read_examples(tmp_path / "data.npz", **options)

    return through_file


def test_digits_are_classes_and_progression_is_numbers(read):
    digits = datasets.load_digits(as_frame=True)
    examples = read(digits.frame, ["target"])
    assert examples.classes == tuple(range(10))
    np.testing.assert_array_equal(examples.y, np.eye(10)[digits.target])
    np.testing.assert_array_equal(examples.x, digits.data.loc[:, digits.data.std() > 0])
    assert examples.x.dtype == np.float64
    assert read(digits.frame, ["target"], classes=False).y.shape == (1797, 1)
    diabetes = datasets.load_diabetes(as_frame=True)
    examples = read(diabetes.frame, ["target"])
    assert examples.classes is None
    np.testing.assert_array_equal(examples.y[:, 0], diabetes.target)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("", range(50, 38, -1)),
        ("Unnamed: 0", range(5, 17)),
        ("ID", [3, 3, *range(10)]),
        ("patient_id", range(100, 136, 3)),
        ("case", range(1, 13)),
        ("name", [f"car {i}" for i in range(12)]),
        ("site", ["north"] * 12),
        ("one", [1.0] * 12),
        ("empty", [""] * 12),
    ],
)
def test_useless_columns_are_dropped_with_a_note(read, frame, name, values):
    clean = read(frame)
    frame.insert(0, name, values)
    examples = read(frame)
    assert examples.features == ("a", "b")
    np.testing.assert_array_equal(examples.x, clean.x)
    assert "Dropped" in examples.notes[-1]


def test_short_header_of_r(read, frame):
    examples = read(frame, saving={"index": True, "index_label": False})
    np.testing.assert_array_equal(examples.x, frame[["a", "b"]])


def test_real_inputs_that_resemble_an_index_stay(read, frame):
    assert read(frame.rename(columns={"a": "Id", "b": "index"})).features == ("Id", "index")
    assert read(frame.assign(a=range(12)).drop(columns="b")).features == ("a",)


def test_several_targets_and_no_header(read, frame):
    examples = read(frame, ["OUT", "a"])
    assert examples.targets == ("Out", "a")
    np.testing.assert_array_equal(examples.y, frame[["Out", "a"]])
    np.testing.assert_array_equal(read(frame, ["3"], {"header": False}).y, frame[["Out"]])


def test_text_is_one_hot(read, frame):
    examples = read(frame.assign(b=["u", "None"] * 6, Out=["+", "-", "+"] * 4))
    assert examples.features == ("a", "b=None", "b=u")
    assert examples.classes == ("+", "-")
    assert examples.x[:2, 1:].tolist() == [[0, 1], [1, 0]]
    assert examples.y[:2].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"target": ()}, "--target.*'a', 'b', 'Out'"),
        ({}, {"target": ["c"]}, "no column 'c'.*'a', 'b', 'Out'"),
        ({}, {"target": ["a", "b"], "classes": True}, "needs one `--target`"),
        ({}, {"target": ["a", "b", "out"]}, "no input columns"),
        ({"Out": [1, 2, "l", *[1] * 9]}, {}, "line 4, column 3.*'l' is not a number.*--classes"),
        ({"Out": [f"{i} kg" for i in range(12)]}, {}, "do not look like classes"),
        ({"Out": ["cat", "dog", "Cat"] * 4}, {}, "line 4.*letter case"),
        ({"Out": ["cat", "dog", "NA", "NA", "NA", "NA"] * 2}, {}, "line 4.*missing.*too little"),
        ({"Out": ["cat", "dog"] * 6}, {"classes": False}, "--no-classes"),
        ({"b": ["cat", "dog", "cat."] * 4}, {}, "line 4.*final period"),
        ({"Out": 1}, {}, "in every example"),
        ({"b": [1, *[None] * 10, 2]}, {"ignore": ["a"]}, r"line 3, column 2 \('b'\).*missing"),
        ({"b": [1, np.inf, *range(10)]}, {}, "line 3, column 2.*not finite"),
        ({"b": [1, "2..5", *range(10)]}, {}, "line 3, column 2.*'2..5' is not a number"),
        ({"b": [f"note {i}" for i in range(12)]}, {"ignore": ["a"]}, "no input columns"),
        ({}, {"ignore": ["c"]}, "no column 'c' for `--ignore`"),
    ],
)
def test_table_faults_are_named(read, frame, columns, options, message):
    with pytest.raises(InputError, match=message):
        read(frame.assign(**columns), **options)


def test_npz_images_tokens_and_labels(read_npz):
    images = read_npz(np.ones((4, 2, 2), np.float32), ["b", "a", "b", "a"])
    assert (images.x.shape, images.x.dtype, images.classes) == ((4, 2, 2), float, ("a", "b"))
    assert images.y.argmax(axis=1).tolist() == [1, 0, 1, 0]
    tokens = read_npz(np.ones((4, 3), np.int32), np.eye(4))
    assert (tokens.x.dtype, tokens.y.shape, tokens.classes) == (np.int32, (4, 4), None)
    curve = read_npz([0.5, 1.5], [0.25, 2.25])
    assert (curve.x.tolist(), curve.y.tolist()) == ([[0.5], [1.5]], [[0.25], [2.25]])
    assert len(read_npz([0.5, 1.5], [b"\xe8", b"\xe9"]).classes) == 2
    assert read_npz([0.5, 1.5], [True, False]).classes == (False, True)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((3, 2)), np.ones(2), r"\(3, 2\).*\(2,\)"),
        (np.ones((0, 2)), np.ones(0), r"\(0, 2\)"),
        ([[1, 2], [np.nan, 3]], [0, 1], r"x\[1, 0\] is nan"),
        ([1, 2], [0, np.inf], r"y\[1\] is inf"),
        ([1j, 2], [0, 1], "complex"),
    ],
)
def test_npz_faults_are_named(read_npz, x, y, message):
    with pytest.raises(InputError, match=message):
        read_npz(x, y)
