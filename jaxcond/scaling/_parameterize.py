"""A user's own model and optimizer, rescaled at each width so that they have a chosen limit."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._errors import InputError
from .._input.validation import count
from .._network.inputs import is_structured
from .._network.network import Apply, Network
from .._network.parameters import as_complex, as_real, is_key, parameter_mask
from .._network.task import TaskOptions
from .._network.widened import network_on_device
from .._training.networks import MakeModel, Networks
from .._training.optimizers import Optimizer, checked_optimizer
from ._family import Limit, checked_limit, require_one_family, shapes_of
from ._parameterize_draws import Draws, own_ratio
from ._parameterize_optimizer import (
    Factors,
    FactorTable,
    is_complex_parts,
    names_of,
    scaled_optimizer,
)
from ._parameterize_rules import Layout, Rule, exponent, rules_of
from ._parameterize_uses import uses_by_number
from ._sites import scope_of

# The multiples of the base width that are tried, until `make_model` gives other shapes.
_PROBES = (2, 3, 4, 8, 0.5)


def parameterize(
    make_model: MakeModel,
    example: PyTree,
    *,
    base_width: int,
    limit: str = "feature_learning",
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> "Parameterization":
    """Rescales your model and optimizer at each width, so that they have muP or the kernel limit.

    It traces the model at two widths to find which axes of each parameter grow. At `base_width`
    nothing changes. At any other width it rescales the initial arrays, and the optimizer's
    gradients and updates (Yang and Littwin 2023).

    Some faults lie in the model's code, where no rescaling reaches them. For those it raises an
    `InputError` that names the edit.

    **Arguments:**

    - `make_model`: `make_model(width, key)` returns a model that maps one example to its outputs.
      The width may change the shapes of its parameters, but not which parameters it has.
    - `example`: one input of the model, such as `x[0]`. With `batched`, a batch.
    - `base_width`: the width at which you tune, and at which nothing changes.
    - `limit`: `"feature_learning"` (muP), the default, or `"kernel"`.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are the
      model's inexact arrays. Random weights that are not trained are rescaled at the start too.
    - `apply`: `apply(model, example)`, for a model that needs state or other arguments.
    - `batched`: whether the model, or `apply`, maps a whole batch. By default it maps one example.

    **Returns:**

    A `Parameterization`, whose methods `model` and `optimizer` give both at any width.

    **Example:**

    ```python
    import jax
    import optax
    from jaxcond import scaling

    x, _ = scaling.examples.regression()
    mup = scaling.parameterize(scaling.examples.mlp, x[0], base_width=32)
    model = mup.model(64, jax.random.key(0))
    optimizer = mup.optimizer(optax.adam(1e-2), 64)
    print(type(model).__name__, model.width_size)  # MLP 64
    ```
    """
    options = TaskOptions(trainable=trainable, apply=apply, batched=batched)
    x = example if batched else _batch_of(example)
    networks = Networks(make_model, x, None, options, jax.random.key(0))
    return Parameterization(
        networks, count("base_width", base_width), checked_limit("limit", limit)
    )


def _batch_of(example: PyTree) -> PyTree:
    def twice(leaf: Any) -> Any:
        return jnp.stack([leaf] * 2) if is_key(leaf) else np.stack([np.asarray(leaf)] * 2)

    return jax.tree.map(twice, example) if is_structured(example) else twice(example)


class _Survey(NamedTuple):
    """The user's model at one width. `arrays` are all its shapes, and `trained` those trained."""

    layout: Layout
    draws: Draws
    arrays: PyTree
    trained: PyTree
    output_shape: tuple[int, ...]


@final
class Parameterization:
    """A model and an optimizer for every width, as `scaling.parameterize` returns them.

    Print it to see each parameter's role, and the powers of the width that rescale it.

    **Attributes:**

    - `base_width`: the width at which the model and the optimizer are unchanged.
    - `limit`: `"feature_learning"` or `"kernel"`.
    - `roles`: each parameter's role, by its path. The role is `"input"` if only the parameter's
      outputs grow with the width, `"readout"` if only its inputs do, `"hidden"` if both do, and
      `"fixed"` if neither does.

    **Arguments:**

    - `networks`, `base_width`, `limit`: internal. Call `scaling.parameterize` to make one.

    **Example:**

    ```python
    from jaxcond import scaling

    x, _ = scaling.examples.regression()
    mup = scaling.parameterize(scaling.examples.mlp, x[0], base_width=32)
    print(mup.roles["layers[1].weight"], mup.roles["layers[3].weight"])  # hidden readout
    ```
    """

    def __init__(self, networks: Networks, base_width: int, limit: Limit):
        self.base_width = base_width
        self.limit: Limit = limit
        self._networks = networks
        self._surveys: dict[int, _Survey] = {}
        self._multipliers: dict[int, dict[str, float]] = {}
        self._base = self._survey(base_width)
        self._probe = self._first_other_survey()
        self.roles = {path: rule.role for path, rule in self._rules(self._probe)[0].items()}
        if not any("readout" in role for role in self.roles.values()):
            raise InputError(
                "The model has no readout: no weights take a growing layer to a fixed size, so "
                "no array sets the outputs' scale. End the model with a linear layer."
            )

    def model(self, width: int, key: PRNGKeyArray) -> PyTree:
        """Draws the model at a width. You can pass this method wherever a `make_model` is needed.

        **Arguments:**

        - `width`, `key`: as for your own `make_model`.

        **Returns:**

        What your `make_model` returns, of the same class, with its arrays rescaled.
        """
        width = count("width", width)
        if width == self.base_width:
            return self._networks.make_model(width, key)
        if width not in self._multipliers:
            with jax.core.eval_context():
                self._multipliers[width] = self._initial_multipliers(self._survey(width))

        def scaled(path: Any, leaf: Any) -> Any:
            multiplier = self._multipliers[width].get(_text(path), 1.0)
            return leaf if multiplier == 1 else (leaf * multiplier).astype(leaf.dtype)

        model = self._networks.make_model(width, key)
        return as_complex(jax.tree.map_with_path(scaled, as_real(model)))

    def optimizer(self, inner: Optimizer, width: int) -> Optimizer:
        """Adapts an optimizer that was tuned at the base width to the model at another width.

        **Arguments:**

        - `inner`: the optax optimizer. It must treat each entry of a parameter alone, as SGD, Adam,
          AdamW and Lion do.
        - `width`: the width of the model that it will train.

        **Returns:**

        An optax optimizer. At the base width it is `inner` itself.
        """
        inner, width = checked_optimizer(inner), count("width", width)
        if width == self.base_width:
            return inner
        survey = self._survey(width)
        rules, decay = self._rules(survey)
        rows = []
        for path, node in jax.tree.leaves_with_path(survey.arrays, is_leaf=is_complex_parts):
            inside, leaf = jax.tree.leaves_with_path(node)[0]
            rule = rules.get(_text((*path, *inside)), Rule("unused"))
            factors = Factors(leaf.shape, rule.gradient, decay / rule.update, rule.update)
            rows.append((names_of(path), factors))
        table = FactorTable(width, decay_fades=decay != 1, rows=tuple(rows))
        return scaled_optimizer(inner, table, survey.trained)

    def __str__(self) -> str:
        layouts = self._base.layout, self._probe.layout
        rows = [("parameter", "role", "initial size", "gradient", "update")]
        rows += [
            (path, rule.role, *(f"{exponent(ratio, *layouts):g}" for ratio in rule[1:]))
            for path, rule in self._rules(self._probe)[0].items()
        ]
        lengths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, row, "<<>>>", lengths))  # Numbers to the right.
            for row in rows
        ]
        title = "Feature learning" if self.limit == "feature_learning" else "The kernel limit"
        return "\n".join([f"{title}, as powers of width / {self.base_width}:", *lines])

    def __repr__(self) -> str:
        return f"Parameterization(base_width={self.base_width}, limit={self.limit!r})"

    def _first_other_survey(self) -> _Survey:
        failures, same = [], {}
        for width in (math.ceil(multiple * self.base_width) for multiple in _PROBES):
            try:
                survey = self._survey(width)
            except Exception as error:
                failures.append(error)
                continue
            if survey.layout.shapes != self._base.layout.shapes:
                return survey
            same[width] = survey.layout.shapes
        require_one_family({self.base_width: self._base.layout.shapes} | same)
        raise InputError(
            f"`make_model` works at width {self.base_width}, but not at half of it nor at 2, "
            f"3, 4 or 8 times it. At {2 * self.base_width}: {failures[0]}"
        ) from failures[0]

    def _survey(self, width: int) -> _Survey:
        if width not in self._surveys:
            # The caller may be tracing, as when it maps `model` over keys.
            with jax.core.eval_context():
                self._surveys[width] = _survey_of(self._networks, width)
        return self._surveys[width]

    def _rules(self, survey: _Survey) -> tuple[dict[str, Rule], float]:
        base, wide = self._base.layout, survey.layout
        if wide.shapes != base.shapes:
            require_one_family({base.width: base.shapes, wide.width: wide.shapes})
        if survey.output_shape != self._base.output_shape:
            raise InputError(
                f"The outputs have shape {self._base.output_shape} at width {base.width} and "
                f"{survey.output_shape} at {wide.width}. End the model with a layer of fixed size."
            )
        return rules_of(base, wide, self.limit)

    def _initial_multipliers(self, survey: _Survey) -> dict[str, float]:
        base, multipliers = self._base, {}
        ratio = survey.layout.width / self.base_width
        powers = [ratio**power for power in (0, -0.5, -1, 0.5)]
        for path, rule in self._rules(survey)[0].items():
            uses, wanted = base.layout.uses.get(path), rule.deviation
            if not uses:
                continue
            is_entrywise = all(use.kind in ("added", "multiplied") for use in uses)
            if is_entrywise and wanted == 1 and base.draws.is_pattern(path):
                continue
            if base.draws.is_constant(path) and (self.limit == "kernel" or rule.role == "hidden"):
                # Equal weights add up, where random ones cancel.
                old, new = (each.layout.uses[path][0].terms for each in (base, survey))
                wanted *= (old / new) ** 0.5
            own = own_ratio(path, base.draws, survey.draws, [wanted, *powers])
            if own and not math.isclose(own, wanted, rel_tol=1e-5):
                multipliers[path] = wanted / own
        return multipliers


def _text(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _survey_of(networks: Networks, width: int) -> _Survey:
    networks.require_room(width)
    options, make = networks.options, functools.partial(networks.make_model, width)
    model = make(jax.random.key(0))
    draws = Draws(make, model)
    trained, (x,) = network_on_device(
        model, options.trainable, options.apply, options.batched, example=networks.x
    )
    output_shape = trained.output_shape("example", x)
    everything = Network.of(model, None, None)
    random = [path for path in shapes_of(everything) if draws.is_random(path)]
    chosen = jax.tree.map_with_path(
        lambda path, is_trained: is_trained or _text(path) in random,
        parameter_mask(model, options.trainable),
    )
    network = dataclasses.replace(Network.of(model, chosen, options.apply), table=trained.table)
    shapes, scope = shapes_of(network), scope_of(network, x)
    paths = list(shapes)
    uses = {paths[number]: each for number, each in uses_by_number(scope, len(paths)).items()}
    arrays = as_real(eqx.filter(model, eqx.is_inexact_array))
    layout = Layout(width, shapes, uses, scope.all_logits())
    return _Survey(layout, draws, _abstract(arrays), _abstract(trained.parameters), output_shape)


def _abstract(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
