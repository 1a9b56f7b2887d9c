"""What one checked run, or a comparison of two checkpoints, found."""

import dataclasses
import functools
from typing import Any, final

import numpy as np
from jaxtyping import Float, Int

from ...report import INLINE, AbstractDetails, Panel, Table, from_plain
from . import plots
from .scores import Scores, scores_table


def layer_table(changes: dict[str, float]) -> Table:
    largest = sorted(changes, key=changes.__getitem__, reverse=True)[:10]
    return Table.of_facts(
        "Kernel change by layer, largest first", {name: changes[name] for name in largest}
    )


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Directions:
    """The share of the initial residual that remains along eigen-directions of the kernel."""

    eigenvalues: Float[np.ndarray, " directions"]
    measured: Float[np.ndarray, "stored directions"]
    predicted: Float[np.ndarray, "stored directions"]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class RealRun:
    dtype: str
    steps: Int[np.ndarray, " stored"]
    outputs: Float[np.ndarray, "stored examples *outputs"]
    test_outputs: Float[np.ndarray, "stored tests *outputs"] | None
    losses: Float[np.ndarray, " stored"]
    learned: float | None
    diverged_at: int | None


@final
@dataclasses.dataclass(frozen=True, eq=False)
class DescentFacts:
    has_flow: bool
    loss_scale: float | None
    curvature: float
    nonlinearity: float
    learning_rate: float | None
    stability_limit: float | None
    sharpness_steps: Int[np.ndarray, " watched"] | None = None
    sharpness: Float[np.ndarray, " watched"] | None = None
    step_sizes: Float[np.ndarray, " watched"] | None = None


@final
@dataclasses.dataclass(frozen=True, eq=False)
class KernelFacts:
    condition_number: float | None
    unlearnable: float | None
    kernel_change: float
    layer_changes: dict[str, float]
    no_rule: str | None
    off_law: str | None
    uniform_inputs: int | None
    kernel_ratio: float | None = None
    sampled_width: int | None = None
    sampled_networks: int | None = None
    kernel_grows: bool | None = None


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    against: str
    output_groups: int = 1
    predicted: Float[np.ndarray, "stored examples *outputs"] | None = None
    test_predicted: Float[np.ndarray, "stored tests *outputs"] | None = None
    predicted_losses: Float[np.ndarray, " stored"] | None = None
    scores: dict[str, Scores] = dataclasses.field(default_factory=dict)
    movement: float | None = None
    error: float | None = None
    test_error: float | None = None
    budget: dict[str, float] = dataclasses.field(default_factory=dict)
    finite_width: float | None = None
    gaps: dict[str, Float[np.ndarray, " stored"]] = dataclasses.field(default_factory=dict)
    rounding: float | None = None
    sampling_error: float | None = None
    width_bias: float | None = None
    derivative_error: float | None = None
    directions: Directions | None = None


_GROUPS = {"run": RealRun, "descent": DescentFacts, "kernel": KernelFacts, "comparison": Comparison}
_GROUP_OF = {
    field.name: name for name, kind in _GROUPS.items() for field in dataclasses.fields(kind)
}


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """What one checked run showed. It is the `details` of a report from `check`.

    The fields lie in four groups, but you can read each directly: `details.losses` is
    `details.run.losses`. Arrays over time have a row for each of the stored `steps`. Single numbers
    such as `error` cover every step. Below, f is the outputs, Θ the tangent kernel and λmax its
    largest eigenvalue.

    **Attributes:**

    - `run`: the real training run.
    - `descent`: the optimizer and the loss.
    - `kernel`: the tangent kernel.
    - `comparison`: the run beside its prediction.

    The fields of `run`:

    - `steps`: the steps at which outputs were stored, from 0 to the last. There are at most about
      64, spaced logarithmically.
    - `outputs`: the training outputs, of shape `(stored steps, examples, *outputs)`.
    - `test_outputs`: the same for `x_test`, or `None` without it.
    - `losses`: the loss at each stored step.
    - `learned`: the share of the loss that training removed. It is a share of the loss of
      predicting 0, or of the initial loss if that is less. It is `None` if the run diverged.
    - `diverged_at`: the first step whose outputs were not finite, or `None`.
    - `dtype`: the name of the least precise dtype of the parameters and outputs.

    The fields of `descent`:

    - `learning_rate`: the optimizer's measured rate, at the peak of its schedule. It is `None` for
      an optimizer without a kernel formula, such as Adam.
    - `curvature`: λmax at the start, of the network's own kernel times the loss's Hessian in the
      outputs. Under the default loss it is λmax of Θ.
    - `stability_limit`: the value that `learning_rate * curvature` must stay below, which is 2 for
      plain descent. It is `None` where `learning_rate` is.
    - `sharpness`, `sharpness_steps`: λmax of the current kernel, and the steps at which it was
      measured. There are at most 12.
    - `step_sizes`: the learning rate times the curvature at those steps, or `None` where
      `learning_rate` is.
    - `loss_scale`: c, if the loss is c·½·Σ(f − y)². It is `None` for any other loss.
    - `has_flow`: whether the run is plain full-batch descent on such a loss, and so is near a
      gradient flow.
    - `nonlinearity`: the optimizer's largest departure from a linear one, from 0 to 1.

    The fields of `kernel`:

    - `kernel_change`: ‖Θ_end − Θ₀‖/‖Θ₀‖, in the Frobenius norm. It is ∞ if the run diverged.
    - `layer_changes`: a dict from each layer's name to the same ratio for its own part of the
      kernel, on up to 128 examples.
    - `condition_number`: the largest eigenvalue of the reference's kernel, over its smallest. It is
      `None` for a kernel too large to diagonalise.
    - `unlearnable`: the share of the squared initial residual that lies in that kernel's null
      space, and so cannot be learned. It is `None` where `condition_number` is.
    - `kernel_ratio`: the size of the network's own kernel, over that of the reference's. It is
      `None` against the linearisation.
    - `no_rule`: a sentence on why `"auto"` did not take the infinite-width kernel, or `None`.
    - `off_law`: a sentence on why the weights do not look freshly drawn, or `None`.
    - `uniform_inputs`: the fan-in of a first layer whose output is only roughly Gaussian, or
      `None`.
    - `sampled_networks`, `sampled_width`: the number and the width of the networks that a sampled
      kernel averages. Both are `None` for other references.
    - `kernel_grows`: whether a sampled kernel's size changes with the width, so that it was sampled
      at the run's own width. It is `None` for other references.

    The fields of `comparison` follow. Each error or size is a share of the predicted movement, and
    is `None` or empty if the prediction does not move.

    - `against`: the reference that was used: `"infinite_width"`, `"linearized"`, `"sampled"` or
      `"given_kernel"`.
    - `predicted`, `test_predicted`, `predicted_losses`: the prediction's counterparts of `outputs`,
      `test_outputs` and `losses`.
    - `movement`: the largest distance of the predicted training outputs from their start.
    - `error`: the size of the largest gap between the run and the prediction. It is the report's
      error.
    - `test_error`: the same on `x_test` alone, or `None` without it.
    - `budget`: a dict with the sizes of the gap's terms, `"initial_kernel"`, `"step_size"` and
      `"kernel_drift"`. Against the linearisation it has only the last.
    - `gaps`: a dict with the size of each term, and of `"error"`, at each stored step.
    - `finite_width`: the size of the terms `"initial_kernel"` and `"kernel_drift"` together.
    - `scores`: how well `scores["network"]` and `scores["prediction"]` fit at the last step. Each
      has `loss`, `test_loss`, `accuracy` and `test_accuracy`. The test scores need `y_test`, and
      the accuracies need targets that are classes. Otherwise they are `None`.
    - `output_groups`: the number of groups of like size into which the outputs fall. Each group is
      judged on its own movement, and the worst counts.
    - `rounding`: the size of the gap that rounding alone could make.
    - `sampling_error`, `width_bias`: the standard error of a sampled kernel's prediction, and its
      estimated distance from that of infinitely wide networks. Both are `None` for other
      references.
    - `derivative_error`: the share by which the model's derivative misses the slope of its values,
      or `None` if that could not be measured.
    - `directions`: the share of the initial residual that remains along up to six eigenvectors of
      the kernel, those in which most is learned. It has their `eigenvalues`, and the `measured` and
      the `predicted` shares, each of shape `(stored steps, directions)`. It is `None` where the
      prediction has no such directions, as under a loss that is not squared.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    details = ntk.check(model, x, y, steps=100).details
    print(details.against, details.steps[-1])  # infinite_width 100
    print(max(details.budget, key=details.budget.get))  # initial_kernel
    print(details.scores["network"].loss < details.losses[0])  # True
    ```
    """

    run: RealRun = dataclasses.field(metadata=INLINE)
    descent: DescentFacts = dataclasses.field(metadata=INLINE)
    kernel: KernelFacts = dataclasses.field(metadata=INLINE)
    comparison: Comparison = dataclasses.field(metadata=INLINE)

    def __getattr__(self, name: str) -> Any:
        if name not in _GROUP_OF:
            raise AttributeError(f"CheckDetails has no attribute {name!r}")
        return getattr(getattr(self, _GROUP_OF[name]), name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_GROUP_OF]

    @staticmethod
    def _of_fields(fields: dict[str, Any]) -> "CheckDetails":
        groups = {group: {} for group in _GROUPS}
        for name, value in fields.items():
            groups[_GROUP_OF[name]][name] = value
        return CheckDetails(*(kind(**groups[group]) for group, kind in _GROUPS.items()))

    @staticmethod
    def from_plain(data: dict[str, Any]) -> "CheckDetails":
        """Internal: rebuilds the details of a stored run."""

        def restore(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: restore(item) for name, item in value.items()}
            return np.array(value) if isinstance(value, list) else value

        fields = restore(from_plain(data))
        along = fields["directions"] and Directions(**fields["directions"])
        scores = {who: Scores(own) for who, own in fields.get("scores", {}).items()}
        return CheckDetails._of_fields(fields | {"directions": along, "scores": scores})

    def replace(self, **changes: Any) -> "CheckDetails":
        """Internal: a copy in which some fields are changed."""
        return CheckDetails._of_fields({name: getattr(self, name) for name in _GROUP_OF} | changes)

    def without_outputs(self) -> "CheckDetails":
        """Internal: a copy without the stored outputs, which saves memory in a sweep."""
        names = ("outputs", "predicted", "test_outputs", "test_predicted")
        arrays = {name: getattr(self, name) for name in names}
        return self.replace(**{name: a[:0].copy() for name, a in arrays.items() if a is not None})

    def panels(self) -> list[Panel]:
        panels = [functools.partial(plots.losses, self)]
        if self.gaps:
            panels.append(functools.partial(plots.gaps, self))
        if self.sharpness is not None and len(self.sharpness):
            panels.append(functools.partial(plots.sharpness, self))
        if self.directions is not None:
            panels.append(functools.partial(plots.directions, self.steps, self.directions))
        return panels

    def facts(self) -> dict[str, object]:
        """Internal: the rows of the report's table of the run."""
        is_scaled = self.loss_scale not in (None, 1.0)
        return {
            "steps": int(self.steps[-1]) if self.diverged_at is None else None,
            "diverged at step": self.diverged_at,
            "learning rate": self.learning_rate,
            "loss, as a multiple of ½·Σ(f − y)²": self.loss_scale if is_scaled else None,
            "share of the targets learned": self.learned,
            "kernel change ‖Θ_end − Θ₀‖/‖Θ₀‖": self.kernel_change,
            "kernel's condition number": self.condition_number,
            "error on the test inputs": self.test_error,
        }

    def tables(self) -> list[Table]:
        layers = [layer_table(self.layer_changes)] if self.layer_changes else []
        scores = [scores_table("At the last step", self.scores)] if self.scores else []
        return [*scores, Table.of_facts("The run", self.facts()), *layers]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class DriftDetails(AbstractDetails):
    """How two checkpoints' kernels differ. It is the `details` of a report from `drift`.

    Θ₀ is the first checkpoint's tangent kernel, and Θ₁ is the second's. Norms are Frobenius norms.

    **Attributes:**

    - `kernel_change`: ‖Θ₁ − Θ₀‖/‖Θ₀‖, or the same for a group of much smaller outputs if that is
      worse. It is the report's error.
    - `growth`: ‖Θ₁‖/‖Θ₀‖.
    - `alignment`: the cosine between the two kernels. It is 1 if the kernel was only rescaled.
    - `layer_changes`: a dict from each layer's name to the change of its own part of the kernel, on
      up to 128 examples.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    trained = jax.tree.map(lambda weight: 1.5 * weight, model)
    details = ntk.drift(model, trained, x).details
    print(details.growth > 1, list(details.layer_changes))  # True ['layers[0]', 'layers[2]']
    ```
    """

    kernel_change: float
    growth: float
    alignment: float
    layer_changes: dict[str, float]
    _entries: Float[np.ndarray, "2 shown"]

    def panels(self) -> list[Panel]:
        return [functools.partial(plots.kernel_entries, self._entries)]

    def tables(self) -> list[Table]:
        facts = {"growth ‖Θ₁‖/‖Θ₀‖": self.growth, "cosine between Θ₀ and Θ₁": self.alignment}
        return [Table.of_facts("The kernels", facts), layer_table(self.layer_changes)]
