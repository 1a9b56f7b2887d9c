import math

import numpy as np
from jaxtyping import ArrayLike, Float

from .._device.precision import epsilon
from .._errors import InputError
from .._input.validation import floating_array, positive
from .._stats.norms import peaks
from ..report import Condition, Report
from ._results import RefitDetails
from ._transform import Transform, relative_gap


def check_refit(
    responses: Float[ArrayLike, "examples units"],
    targets: Float[ArrayLike, "examples *readouts"],
    *,
    transform: Float[ArrayLike, "new_units units"],
    ridge: float,
    carry_penalty: bool = False,
    tolerance: float | None = None,
) -> Report:
    """Says whether ridge regression gives the same fit after the responses change coordinates.

    It fits weights w that minimise Σ(y − wᵀr)² + ridge·‖w‖², with no intercept. It then fits again
    on the responses r′ = Tr, and compares the fitted targets.

    **Arguments:**

    - `responses`: r, of shape (examples, units).
    - `targets`: y, of shape (examples,), or (examples, readouts) for several.
    - `transform`: the matrix T, of shape (new units, units).
    - `ridge`: the strength of the penalty, at least 0.
    - `carry_penalty`: whether the second fit has the penalty ridge·wᵀTTᵀw, which means the same as
      the first fit's. By default it has ridge·‖w‖² again.
    - `tolerance`: the largest error that still holds. By default it is √ε of the inputs' coarsest
      dtype: 1.5e-8 for float64, and 3.5e-4 for float32.

    **Returns:** a `Report` with `RefitDetails`. Its `error` is the largest relative change of the
    fitted targets, for any readout, example or direction of the responses.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import readout

    report = readout.check_refit(np.eye(2), [1, 1], transform=np.diag([10, 1]), ridge=1)
    print(report.verdict, report.failed[0])  # breaks penalty_carried
    ```
    """
    given = floating_array("responses", responses), floating_array("targets", targets)
    old, y = (np.asarray(part, np.float64) for part in given)
    if old.ndim != 2 or y.ndim not in (1, 2) or len(y) != len(old) or not (old.size and y.size):
        raise InputError(
            "`responses` must be (examples, units) and `targets` must have a row for each example, "
            f"but their shapes are {old.shape} and {y.shape}."
        )
    root = math.sqrt(positive("ridge", ridge, or_zero=True))
    change = Transform.of(transform, old.shape[1], tolerance, given)
    new = old @ change.matrix.T

    spreads = [1.0]

    def fit(design: np.ndarray, penalty_root: np.ndarray) -> np.ndarray:
        # As one least-squares problem, which does not square the condition number.
        stacked = np.vstack([design, root * penalty_root])
        # Scaled columns keep small units, but would change which of many exact fits is taken.
        units = peaks(stacked, axis=0) if root or len(y) >= design.shape[1] else np.ones((1, 1))
        zeros = np.zeros((len(penalty_root), *y.shape[1:]))
        weights, _, rank, values = np.linalg.lstsq(stacked / units, np.concatenate([y, zeros]))
        spreads.append(values[0] / values[rank - 1] if rank else 1.0)
        return (weights.T / units[0]).T

    first, carried = fit(old, np.eye(old.shape[1])), fit(new, change.matrix.T)
    second = carried if carry_penalty else fit(new, np.eye(new.shape[1]))
    details = RefitDetails(
        before=old @ first,
        after=new @ second,
        restored=new @ carried,
        weights_before=first,
        weights_after=change.matrix.T @ second,
        restored_error=relative_gap(new @ carried, old @ first),
    )
    found = change.change(first, second, old.T, epsilon(np.float64) * max(spreads))
    verdict, reason = change.judge(found, "the fit")
    if not details.before.any():
        verdict, reason = "undecided", "The fit is zero, so there is nothing to keep."
    stretch = np.linalg.norm(change.matrix.T @ change.matrix - np.eye(old.shape[1]), 2)
    penalty = "carried" if carry_penalty else "same"
    return Report.of(
        topic="readout",
        claim=f"Refitting on the transformed responses, with the {penalty} ridge penalty, gives "
        "the same fitted targets.",
        verdict=verdict,
        reason=reason,
        error=found.error,
        tolerance=change.tolerance,
        conditions={
            "invertible": change.invertible(),
            "penalty_carried": Condition.at_most(
                0.0 if carry_penalty or not root else float(stretch),
                change.tolerance,
                "sufficient",
                holds="The penalty means the same in both coordinates.",
                fails="T is not a rotation, so a fixed penalty favours the responses that it "
                "magnifies. Use the penalty TTᵀ, with `carry_penalty=True` or `--carry-penalty`.",
            ),
        },
        details=details,
        dtype=change.dtype,
        on_host=True,
        causes=("invertible",),
    )
