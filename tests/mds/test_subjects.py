import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist, squareform

from jaxcond import InputError, mds

PLACES = np.random.default_rng(0).normal(size=(8, 2))
PLANE, RING = pdist(PLACES), squareform(mds.examples.ring_road(8))


def noisy(d, subjects, spread, seed=1):
    return np.abs(d + spread * np.random.default_rng(seed).normal(size=(subjects, len(d))))


def test_spectra_and_agreement():
    stack = noisy(PLANE, 6, 0.02)
    stack[4] = pdist(PLACES[::-1])
    stack[2] *= 3
    details = mds.check_subjects(stack, kind="distance").details
    centring = np.eye(8) - 1 / 8
    for d, spectrum in zip(stack, details.spectra, strict=True):
        expected = np.linalg.eigvalsh(-centring @ squareform(d**2) @ centring / 2)[::-1]
        np.testing.assert_allclose(spectrum, expected, atol=1e-9)
    assert details.alignment_errors[4] > 0.5 > 0.2 > np.delete(details.alignment_errors, 4).max()
    assert np.corrcoef(pdist(details.aligned[2]), PLANE)[0, 1] > 0.99


def test_a_precise_plane_holds_and_a_ring_breaks():
    assert mds.check_subjects(noisy(PLANE, 20, 0.03), kind="distance").verdict == "holds"
    report = mds.check_subjects(noisy(RING, 10, 0.3) ** 2, kind="squared")
    assert (report.verdict, report.failed) == ("breaks", ("euclidean",))
    truth = mds.check(RING, kind="distance").details.min_eigenvalue
    for test in report.details.lowest.values():
        assert test.bound < truth and test.held_out == pytest.approx(truth, rel=0.25)


def test_the_direction_that_noise_makes_lowest_is_not_a_finding():
    d = pdist(np.random.default_rng(0).normal(size=(30, 2)))
    reports = [mds.check_subjects(noisy(d, 9, 0.3, seed), kind="distance") for seed in range(10)]
    assert all(report.details.eigenvalues[-1] < -1 for report in reports)
    assert {report.verdict for report in reports} == {"undecided"}


def test_one_bent_average_is_not_a_finding():
    line = pdist(np.arange(4.0)[:, None])
    uneven = noisy(line, 300, 0.01) + np.outer([-2, 2] * 150, [0, 0, 1, 0, 0, 0])
    own_maps = [pdist(PLACES * weights) for weights in [[1, 0.1], [0.1, 1]] * 150]
    for stack, bent in ((uneven, "mean squares"), (own_maps, "mean distances")):
        report = mds.check_subjects(stack, kind="distance")
        assert report.details.lowest[bent].p_value < 0.01 and report.verdict != "breaks"


def test_rounding_that_all_subjects_share_is_not_a_finding():
    d = 2 * pdist(np.random.default_rng(0).normal(size=(12, 2)))
    assert mds.check_subjects(noisy(d, 60, 0.15).round(), kind="distance").verdict == "undecided"
    assert mds.check_subjects(noisy(RING, 30, 0.4).round(), kind="distance").verdict == "breaks"


def test_a_far_point_hides_no_ring():
    d = np.pad(squareform(RING), (0, 1), constant_values=300)
    d[-1, -1] = 0
    assert mds.check_subjects(noisy(squareform(d), 4, 1), kind="distance").verdict != "holds"


def test_negative_squares_and_coinciding_points():
    squares = PLANE**2 + np.random.default_rng(0).normal(size=(9, len(PLANE)))
    assert list(mds.check_subjects(squares, kind="squared").details.lowest) == ["mean squares"]
    assert mds.check_subjects(np.zeros((3, 4, 4)), kind="distance").verdict == "undecided"


def test_frames_are_matched_by_label():
    labels = list("abcdefgh")
    frames = [pd.DataFrame(squareform(d), labels, labels) for d in noisy(PLANE, 3, 0.01)]
    frames[1] = frames[1].iloc[::-1, ::-1]
    details = mds.check_subjects(dict(zip("xyz", frames, strict=True)), kind="distance").details
    assert details.subjects == tuple("xyz") and details.alignment_errors.max() < 0.05
    frames[2] = frames[2].rename(index={"a": "A"}, columns={"a": "A"})
    with pytest.raises(InputError, match="only one has 'A'"):
        mds.check_subjects(frames, kind="distance")


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([PLANE] * 2, "3 or more"),
        (mds.examples.ring_road(6), "one square matrix"),
        ([PLANE, PLANE, [3, 4, 5]], "8 against 3"),
        ([PLANE, PLANE, PLANE * np.nan], r"matrices\[2\]"),
        (3, "not a list"),
    ],
)
def test_bad_matrices(matrices, message):
    with pytest.raises(InputError, match=message):
        mds.check_subjects(matrices, kind="distance")
