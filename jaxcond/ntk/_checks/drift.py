import collections
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..._device.memory import require_memory
from ..._device.precision import coarsest_dtype, on_device
from ..._errors import InputError
from ..._input.validation import positive
from ..._jaxpr.compiling import repeated
from ..._network.network import Apply, Network
from ..._network.parameters import with_randomness_of
from ..._network.room import require_model_room
from ..._network.widened import Widened, network_on_device
from ...report import Condition, Report
from .._finite.empirical import kernel_of
from .._finite.layer_kernels import layer_kernels
from .output_groups import groups_by_size
from .results import DriftDetails

_SHOWN_ENTRIES, LAYER_EXAMPLES = 2000, 128


def relative_change(before: Any, after: Any) -> float:
    """Infinite if the second kernel overflowed, and NaN if the first is zero."""
    before, after = np.asarray(before), np.asarray(after)
    if not np.isfinite(after).all():
        return math.inf
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(after - before) / np.linalg.norm(before))


def worst_change(before: np.ndarray, after: np.ndarray, examples: int) -> float:
    """Of the whole kernel, or of the part that belongs to outputs much smaller than the others."""
    sizes = np.sqrt(np.abs(before.diagonal()).reshape(examples, -1).sum(axis=0))
    blocks = [np.ix_(*[np.tile(group, examples)] * 2) for group in groups_by_size(sizes).T[1:]]
    parts = [relative_change(before[block], after[block]) for block in blocks]
    return max([relative_change(before, after), *parts])


def spread_sample(x: Any, most: int) -> Any:
    if len(x) <= most:
        return x
    return np.asarray(x)[np.linspace(0, len(x) - 1, max(most, 1)).astype(int)]


def _layers_in_order(network: Network, x: Any) -> collections.OrderedDict:
    # JAX would sort a plain dict.
    return collections.OrderedDict(layer_kernels(network, x))


def layer_changes(precisely: Widened, before: Network, after: Network, x: Any) -> dict[str, float]:
    """On a sample of the examples. A layer whose kernel is always zero has not changed."""
    sample = spread_sample(x, LAYER_EXAMPLES)
    first, last = (precisely(_layers_in_order, network, sample) for network in (before, after))
    changes = {name: relative_change(first[name], last[name]) for name in first}
    return {name: 0.0 if math.isnan(change) else change for name, change in changes.items()}


@repeated()
def drift(
    before: PyTree,
    after: PyTree,
    x: PyTree,
    *,
    tolerance: float = 0.05,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> Report:
    """Says whether the tangent kernel is the same at two checkpoints, however they were trained.

    The report's `error` is ‖Θ_after − Θ_before‖/‖Θ_before‖, in the Frobenius norm. Outputs over ten
    times smaller than the largest are also judged on their own part of the kernel.

    **Arguments:**

    - `before`: the model at the first checkpoint. It maps one example to its outputs.
    - `after`: the same model at a later checkpoint. Any random keys inside it are replaced by those
      of `before`, so that dropout is the same.
    - `x`: the examples on which the kernel is computed, one in each row. It may be a tuple or dict
      of such arrays.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.

    **Returns:** a `Report` with `DriftDetails`.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    trained = jax.tree.map(lambda weight: 1.5 * weight, model)
    report = ntk.drift(model, trained, x)
    print(report.verdict, report.failed)  # breaks ('constant_kernel',)
    ```
    """
    tolerance = positive("tolerance", tolerance)
    network, (inputs,) = network_on_device(before, trainable, apply, batched, x=x)
    if not any(map(eqx.is_array, jax.tree.leaves(after))):
        raise InputError("`after` must be a checkpoint of the same model, but it holds no array.")
    after = with_randomness_of(before, after)
    networks = [network, on_device(Network.of(after, trainable, apply, network.table))]
    shapes = [[leaf.shape for leaf in jax.tree.leaves(each.parameters)] for each in networks]
    if shapes[0] != shapes[1]:
        raise InputError(
            "`before` and `after` must be checkpoints of one model, but their parameters have "
            f"shapes {shapes[0]} and {shapes[1]}."
        )
    rows = networks[0].kernel_rows("x", inputs)
    require_memory(
        40 * rows**2, f"Comparing kernels of {rows:,} rows", "Use fewer examples.", on_host=True
    )
    require_model_room(networks[0])
    precisely = Widened.of(networks[0], inputs)
    first, last = (precisely(kernel_of, network, inputs) for network in networks)
    if not np.isfinite(first).all():
        raise InputError("The kernel of `before` is not finite. Look for NaN in its parameters.")

    change = worst_change(first, last, len(inputs))
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(first), np.linalg.norm(last)
        growth, alignment = norms[1] / norms[0], np.vdot(first, last) / norms[0] / norms[1]
    shown = np.random.default_rng(0).integers(first.size, size=min(first.size, _SHOWN_ENTRIES))
    entries = np.stack([first.flat[shown], last.flat[shown]])
    by_layer = layer_changes(precisely, networks[0], networks[1], inputs)
    if math.isnan(change):
        verdict, reason = "undecided", "The kernel is zero at both checkpoints."
    elif not np.isfinite(last).all():
        verdict, reason = "breaks", "The second checkpoint's kernel is not finite: it diverged."
    else:
        verdict = "holds" if change <= tolerance else "breaks"
        reason = f"The kernel moved by {100 * change:.3g}% of its norm."
    constant = Condition.at_most(
        change,
        tolerance,
        "exact",
        holds="The two kernels are close. That says nothing of the path between them.",
        fails="The kernel moved, so a prediction from the first one no longer applies. A wider "
        "network or a smaller learning rate moves it less.",
    )
    return Report.of(
        topic="ntk",
        compared="one checkpoint's kernel against another's",
        claim=f"The tangent kernel on {len(inputs)} examples is the same at both checkpoints, "
        f"to within {100 * tolerance:.3g}% of its norm.",
        verdict=verdict,
        reason=reason,
        error=None if math.isnan(change) else change,
        tolerance=tolerance,
        conditions={"constant_kernel": constant},
        details=DriftDetails(change, float(growth), float(alignment), by_layer, entries),
        dtype=coarsest_dtype(networks[0].parameters),
    )
