import itertools

import jax
import numpy as np
import pytest

from jaxcond import nn
from jaxcond._errors import InputError

KEY = jax.random.key(0)
IMAGE = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("padding", "pads", "mode"),
    [
        ("valid", [(0, 0), (0, 0)], "constant"),
        ("same", [(1, 1), (0, 1)], "constant"),
        ("circular", [(1, 1), (0, 1)], "wrap"),
    ],
)
def test_conv_is_a_scaled_sum_over_each_window(padding, pads, mode):
    layer = nn.Conv(2, 3, (3, 2), stride=(2, 1), padding=padding, w_std=1.5, b_std=0.5, key=KEY)
    padded, output = np.pad(IMAGE, [(0, 0), *pads], mode), np.asarray(layer(IMAGE))
    assert output.shape == ((3, 2, 5) if padding == "valid" else (3, 3, 6))
    for row, column in itertools.product(*map(range, output.shape[1:])):
        window = padded[:, 2 * row : 2 * row + 3, column : column + 2]
        expected = 1.5 * np.tensordot(layer.weight, window, 3) / 12**0.5 + 0.5 * layer.bias
        np.testing.assert_allclose(output[:, row, column], expected, atol=1e-5)


def test_layers_without_parameters():
    pooled = nn.AvgPool((2, 3))(IMAGE)
    assert pooled.shape == (2, 2, 2)
    assert pooled[1, 1, 0] == pytest.approx(IMAGE[1, 2:4, :3].mean(), abs=1e-6)
    np.testing.assert_allclose(nn.GlobalAvgPool()(IMAGE), IMAGE.mean(axis=(1, 2)), atol=1e-6)
    np.testing.assert_array_equal(nn.Flatten()(IMAGE), IMAGE.ravel())
    standard = (IMAGE - IMAGE.mean(axis=0)) / IMAGE.std(axis=0)
    np.testing.assert_allclose(nn.LayerNorm()(IMAGE), standard, atol=1e-4)
    np.testing.assert_allclose(nn.Residual([nn.Activation("abs")])(IMAGE), IMAGE + abs(IMAGE))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv(2, 3, 3, key=KEY), "`kernel_size` needs one entry"),
        (lambda: nn.Conv(2, 3, (3, 3), stride=(1,), key=KEY), "`stride`"),
        (lambda: nn.Conv(2, 3, (3, 3), padding="full", key=KEY), "`padding`"),
        (lambda: nn.Conv(6, 3, (3, 3), key=KEY)(IMAGE), "channels first"),
        (lambda: nn.Conv(2, 3, (7, 7), padding="valid", key=KEY)(IMAGE), "at least"),
        (lambda: nn.AvgPool((2,))(IMAGE), "AvgPool"),
        (lambda: nn.Residual(nn.Flatten())(IMAGE), "must keep"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
