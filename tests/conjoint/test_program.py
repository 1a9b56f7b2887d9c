import numpy as np
import pytest
from scipy import sparse

from jaxcond.conjoint._program import _separating


@pytest.mark.parametrize("is_possible", [True, False])
def test_gaps_outside_the_first_sample_count_too(is_possible):
    gaps = np.random.default_rng(0).normal(size=(5000, 6))
    gaps *= np.sign(gaps.sum(axis=1, keepdims=True))
    gaps[2] = gaps[1] if is_possible else -gaps[1]
    point = _separating(sparse.csr_array(gaps))
    assert (point is not None) == is_possible
    assert point is None or (gaps @ point).min() > 1 - 1e-5
