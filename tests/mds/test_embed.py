import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from scipy.spatial.distance import pdist, squareform

from jaxcond import InputError, mds


def cloud(points, axes, seed=0):
    return np.random.default_rng(seed).normal(size=(points, axes))


def centred(squares):
    centring = np.eye(len(squares)) - 1 / len(squares)
    return -centring @ squares @ centring / 2


@pytest.mark.parametrize("seed", range(5))
def test_a_shift_or_rotation_leaves_the_gram_matrix_alone(seed, x64):
    x = cloud(9, 3, seed)
    moved = x @ np.linalg.qr(cloud(3, 3, seed + 10))[0] + 100 * cloud(1, 3, seed + 20)
    expected = (x - x.mean(0)) @ (x - x.mean(0)).T
    np.testing.assert_allclose(mds.gram(pdist(moved), kind="distance"), expected, atol=1e-11)
    found = mds.embed(pdist(x) ** 2, kind="squared", dimensions=3).coordinates
    np.testing.assert_allclose(mds.procrustes(found, moved).coordinates, moved, atol=1e-10)
    assert mds.procrustes(found, 3 * moved, scale=True).scale == pytest.approx(3)


def test_gram_is_an_array_function(compilations):
    d = np.array([300, 400, 500], np.int16)
    expected = centred(squareform(d.astype(float)) ** 2)
    np.testing.assert_allclose(mds.gram(d, kind="distance"), expected, atol=0.05)
    compilations.clear()
    mds.gram(2 * d, kind="distance")
    assert not compilations
    batch = jax.jit(jax.vmap(lambda d: mds.gram(d, kind="distance")))(np.stack([d, d]))
    np.testing.assert_allclose(batch[1], expected, atol=0.05)
    slope = jax.grad(lambda d: mds.gram(d, kind="distance").trace())(d.astype(float))
    np.testing.assert_allclose(slope, 2 * d / 3, rtol=1e-5)


def hidden_negative():
    return squareform(pdist(cloud(500, 3)) ** 2 - 3e-6 * pdist(cloud(500, 1, 1)) ** 2)


LARGE = {
    "cube": lambda: squareform(pdist(np.indices((8, 8, 8)).reshape(3, -1).T)) ** 2,
    "ring": lambda: mds.examples.ring_road(500) ** 2,
    "simplex": lambda: 1 - np.eye(500),
    "coincident": lambda: np.zeros((500, 500)),
    "full rank": lambda: squareform(pdist(cloud(500, 3))),
    "noise": lambda: squareform(np.random.default_rng(0).uniform(size=500 * 499 // 2)),
    "hidden negative": hidden_negative,
}


@pytest.mark.parametrize("name", LARGE)
def test_the_iteration_finds_repeated_and_barely_negative_eigenvalues(name):
    squares = LARGE[name]()
    gram = centred(squares)
    exact, found = linalg.eigvalsh(gram), mds.embed(squares, kind="squared", dimensions=3)
    close = {"rtol": 0, "atol": 1e-8 * exact[-1]}
    np.testing.assert_allclose(found.eigenvalues, exact[:-4:-1], **close)
    np.testing.assert_allclose(found.min_eigenvalue, exact[0], **close)
    np.testing.assert_allclose(gram @ found.coordinates, found.coordinates * exact[:-4:-1], **close)


@pytest.mark.parametrize("points", [12, 450])
def test_corrections_match_their_published_formulas(points):
    d = squareform(pdist(cloud(points, 3), "cityblock"))
    blocks = [[0 * d, 2 * centred(d**2)], [-np.eye(points), -4 * centred(d)]]
    constants = {
        "cailliez": linalg.eigvals(np.block(blocks)).real.max(),
        "lingoes": -linalg.eigvalsh(centred(d**2))[0],
    }
    for correction, constant in constants.items():
        found = mds.embed(d, kind="distance", correction=correction)
        assert found.constant == pytest.approx(constant, rel=1e-6)
        assert found.min_eigenvalue > -1e-8 * found.eigenvalues[0]


def test_a_frame_keeps_its_labels_whatever_the_order_of_its_columns():
    frame = pd.DataFrame(squareform([3, 4, 5]), index=[*"abc"], columns=[*"abc"])
    found = mds.embed(frame[[*"cab"]], kind="distance")
    assert found.labels == ("a", "b", "c")
    np.testing.assert_allclose(pdist(found.coordinates), [3, 4, 5])


@pytest.mark.parametrize(
    ("d", "message"),
    [
        ([3, np.nan, 5], r"d\[0, 2\].*missing"),
        ([3, 4, -3], r"d\[1, 2\].*negative"),
        ([[0, 1], [1, 2]], r"d\[1, 1\].*diagonal"),
        ([[0, 0.5], [0.9, 0]], "0.40.*symmetrize"),
        (np.triu(squareform([3, 4, 5])), "triangle"),
        ([1, 2], "shape"),
        ([3e200, 4e200, 5e200], "unit"),
    ],
)
def test_bad_distances_are_named(d, message):
    with pytest.raises(InputError, match=message):
        mds.embed(d, kind="distance")


def test_asymmetry_is_accepted_as_rounding_or_on_request():
    d = squareform(np.float32([3, 4, 5]))
    d[0, 1] = np.nextafter(d[0, 1], np.float32(4))
    assert mds.check(d, kind="distance").failed == ()
    found = mds.embed([[0.1, 0.5], [0.9, 0]], kind="distance", symmetrize=True)
    np.testing.assert_allclose(pdist(found.coordinates), [0.7])
