import jax
import numpy as np
import pytest

from jaxcond._jaxpr import convolution


@pytest.mark.parametrize(
    ("examples", "space", "options", "patch_numbers"),
    [
        (7, (6, 5), {"window_strides": (2, 2), "padding": "SAME"}, 2**22),
        (2, (7, 8), {"window_strides": (3, 2), "padding": "VALID", "rhs_dilation": (1, 2)}, 2**22),
        (13, (9,), {"window_strides": (2,), "padding": [(-1, 4)]}, 400),
        (7, (5,), {"window_strides": (1,), "padding": [(3, -1)], "lhs_dilation": (3,)}, 2**22),
        (7, (5,), {"window_strides": (2,), "padding": [(1, 1)], "lhs_dilation": (3,)}, 2**22),
    ],
)
def test_values_and_gradients_match_those_of_xla(
    examples, space, options, patch_numbers, monkeypatch
):
    monkeypatch.setattr(convolution, "_PATCH_NUMBERS", patch_numbers)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((examples, 3, *space), np.float32)
    weight = rng.standard_normal((4, 3, *(3, 2)[: len(space)]), np.float32)

    def both_passes(x, weight):
        output, pull = jax.vjp(
            lambda *both: jax.lax.conv_general_dilated(*both, **options), x, weight
        )
        return output, *pull(output)

    found = jax.jit(convolution.for_loops(both_passes))(x, weight)
    for ours, theirs in zip(found, jax.jit(both_passes)(x, weight), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())
