"""Rules for users' own layers."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ... import nn
from ..._errors import InputError
from ..._input.validation import one_of
from .rules.base import AbstractRule, Pairs, PerExample, Side, gap_of, root

# (layer, K₁₁, K₁₂, K₂₂, Θ₁₂) before the layer, to (K₁₂, Θ₁₂) after it.
KernelMap = Callable[[Any, Array, Array, Array, Array], tuple[Array, Array]]


class Registered(NamedTuple):
    kernel_map: KernelMap
    kind: str


REGISTERED: dict[type, Registered] = {}

_BUILT_IN = (
    *(getattr(nn, name) for name in nn.__all__),
    eqx.nn.Sequential,
    eqx.nn.MLP,
    eqx.nn.Linear,
)


def register_rule(layer_type: type, rule: KernelMap, *, kind: str = "nonlinear") -> None:
    """Gives `analytic` the rule for a layer of your own, which it then uses in place of the code.

    The layer must take one array with its channels first. It must treat each position alone, and
    all positions alike. `analytic` trusts the rule, so compare it once with `empirical` on a wide
    network.

    **Arguments:**

    - `layer_type`: the layer's class. Its subclasses are not included.
    - `rule`: a function `rule(layer, k11, k12, k22, ntk)` that returns `(k12, ntk)` after the
      layer. Before the layer, `k11` and `k22` are two examples' variances, `k12` is their
      covariance, and `ntk` is their tangent kernel. These are arrays of one shape, and the rule
      works entry by entry.
    - `kind`: what the layer does. `"nonlinear"`, the default, needs a Gaussian input. `"linear"`
      only rescales its input. `"weights"` mixes the channels with its own random weights of mean 0,
      which makes its output Gaussian.

    **Returns:** nothing. The rule applies from now on, in this process.

    **Example:**

    ```python
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    from jaxcond import nn, ntk


    class Square(eqx.Module):
        def __call__(self, x, *, key=None):
            return x**2


    def square_rule(layer, k11, k12, k22, tangent):
        return k11 * k22 + 2 * k12**2, 4 * k12 * tangent


    ntk.register_rule(Square, square_rule)
    keys = jax.random.split(jax.random.key(0))
    first = nn.Dense(2, 64, w_std=1, b_std=0, key=keys[0])
    last = nn.Dense(64, 1, w_std=1, b_std=0, key=keys[1])
    kernels = ntk.analytic(eqx.nn.Sequential([first, Square(), last]), jnp.ones((1, 2)))
    print(f"{kernels.ntk.item():.2f}")  # 7.00
    ```
    """
    if not isinstance(layer_type, type) or layer_type in _BUILT_IN:
        raise InputError(f"`layer_type` must be a class with no built-in rule, not {layer_type!r}.")
    if not callable(rule):
        raise InputError(f"`rule` must be a function of (layer, k11, k12, k22, ntk), not {rule!r}.")
    REGISTERED[layer_type] = Registered(
        rule, one_of("kind", kind, ("nonlinear", "linear", "weights"))
    )


@final
class UserRule(AbstractRule):
    arrays: PyTree
    rest: PyTree = eqx.field(static=True)
    kernel_map: KernelMap = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        return root(self._map(std**2, std**2, std**2, jnp.zeros_like(std))[0]), None

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        covariance, ntk = self._map(
            one.std**2, one.std * two.std - pairs.gap, two.std**2, pairs.ntk
        )
        return Pairs(gap_of(one.new_std, two.new_std, covariance), ntk)

    def _map(self, k11: Array, k12: Array, k22: Array, ntk: Array) -> list[Array]:
        layer = eqx.combine(self.arrays, self.rest)
        results = self.kernel_map(layer, *jnp.broadcast_arrays(k11, k12, k22, ntk))
        return [jnp.broadcast_to(jnp.asarray(part, k12.dtype), k12.shape) for part in results]
