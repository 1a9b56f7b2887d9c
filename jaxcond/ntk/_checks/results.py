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
    """What one checked run showed. Each field of its four groups is an attribute of its own too.

    `run` is the real run, in its `dtype`:

    - `outputs`, `test_outputs` and `losses`, at the stored `steps`; `diverged_at`, a step.
    - `learned`: the share of the loss that training removed: of the loss of predicting 0, or of
      the initial loss if that is less.

    `descent` is the optimizer on the loss:

    - `learning_rate`, and the `stability_limit` of its product with `curvature`, which is λmax of
      the network's own kernel times the loss's curvature.
    - `sharpness`: the current kernel's λmax at `sharpness_steps`. `step_sizes` has the rate times
      the curvature there, or is `None` for an optimizer without a known limit.
    - `loss_scale`: c in c·½·Σ(f − y)², or `None` for another loss.
    - `has_flow`: whether the steps are plain ones on such a loss, and so near a gradient flow.
    - `nonlinearity`: the optimizer's largest departure from a linear one, at most 1.

    `kernel` is the tangent kernel:

    - `kernel_change`: ‖Θ_end − Θ₀‖/‖Θ₀‖, in the Frobenius norm; `layer_changes`, by layer.
    - `unlearnable`: the share of the squared residual in the kernel's null space. Like
      `condition_number`, it is `None` for a kernel too large to diagonalise.
    - `kernel_ratio`: the size of the network's own kernel, over that of the infinite-width one.
    - `no_rule` and `off_law`: why the model has no limit, or its weights are not a fresh draw.
    - `sampled_networks` and `sampled_width`: those of which a sampled reference is the mean.
      `kernel_grows` says that the kernel's size changes with the width, which is then the run's.
    - `uniform_inputs`: the fan-in of a first layer whose output is only roughly Gaussian.

    `comparison` is the run `against` its prediction. Sizes are shares of the predicted `movement`,
    over every step.

    - `predicted` and `test_predicted`, with their `error` and `test_error`, and `predicted_losses`.
    - `scores["network"]` and `scores["prediction"]`: at the last step, the `loss`, and where they
      apply the `accuracy`, `test_loss` and `test_accuracy`.
    - `budget`: the sizes of `initial_kernel`, `step_size` and `kernel_drift`; `gaps` has them at
      the stored steps, and `finite_width` is the size of the first and the last together.
    - `output_groups`: into how many groups of like size the outputs fall. Each is judged on its
      own movement, and the worst counts.
    - `rounding`: the size of the gap that rounding alone could make.
    - `sampling_error` and `width_bias`: the standard error of a sampled reference's prediction,
      and its distance from that of infinitely wide networks.
    - `derivative_error`: the share by which the model's derivative misses the slope of its values.
    - `directions`: the residual that remains along the kernel's main eigen-directions.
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
        def restore(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: restore(item) for name, item in value.items()}
            return np.array(value) if isinstance(value, list) else value

        fields = restore(from_plain(data))
        along = fields["directions"] and Directions(**fields["directions"])
        scores = {who: Scores(own) for who, own in fields.get("scores", {}).items()}
        return CheckDetails._of_fields(fields | {"directions": along, "scores": scores})

    def replace(self, **changes: Any) -> "CheckDetails":
        return CheckDetails._of_fields({name: getattr(self, name) for name in _GROUP_OF} | changes)

    def without_outputs(self) -> "CheckDetails":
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
    """In the Frobenius norm: ‖Θ₁ − Θ₀‖/‖Θ₀‖, ‖Θ₁‖/‖Θ₀‖, and the cosine between the kernels.

    `layer_changes` has the first of these for each layer's own part of the kernel.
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
