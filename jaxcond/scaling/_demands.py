"""What a limit demands of each trend, which parameters are at fault, and the regime."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, final

from ._family import LIMITS, Limit
from ._layers import Layer, Trends
from ._trend import Demand, Trend

Regime = Literal["feature_learning", "kernel", "unstable", "frozen", "mixed"]
Cause = Literal["initial_sizes", "attention_logits", "own_updates"]

# The exponents of a hidden layer's own update, and the largest of the readout's gain.
_HIDDEN_UPDATE = {"feature_learning": 0.0, "kernel": -0.5}
_READOUT_GAIN = {"feature_learning": -0.5, "kernel": 0.0}


class Fault(NamedTuple):
    """`measured` is the exponent found, and the mend multiplies by width^−`excess`.

    One that `is_late` showed only after the first update, when others may have caused it.
    """

    path: str
    cause: Cause
    measured: float
    target: float
    excess: float
    is_late: bool = False


def all_hold(demands: Iterable[Demand]) -> bool | None:
    outcomes = {demand.holds for demand in demands}
    return False if False in outcomes else None if None in outcomes else True


@final
class Demands:
    """Those of one limit, by the path that each is about, under the name of their condition."""

    def __init__(self, trends: Trends, limit: Limit, tolerance: float):
        self._trends, self._tolerance = trends, tolerance
        self._limit: Limit = limit
        layers = trends.layers
        self._moving = [layer for layer in layers if layer.use.path not in trends.still]
        self.gains = [(layer.use.path, self._gain(layer)) for layer in layers]
        self.inputs = [
            (layer.use.path, Demand(layer.input, 0, tolerance, is_needed=False)) for layer in layers
        ]
        self.logits = [(makers, self._logits(*each)) for makers, each in trends.logits.items()]
        self.updates = [
            (layer.use.path, demand) for layer in self._moving for demand in self._updates(layer)
        ]
        # What the features add through a small readout fades. The readout's own update remains.
        is_carried = any(layer.role == "readout" for layer in self._moving)
        sides = "at most" if is_carried and self._gradients_start_small else "equal"
        self.output = Demand(trends.output_change, 0, tolerance, sides)
        features = [layer.input_change for layer in layers if layer.role == "readout"]
        self.features = [
            Demand(trend, _HIDDEN_UPDATE[limit], tolerance, "at most", trend is not None)
            for trend in features
        ]

    def by_condition(self) -> dict[str, list[Demand]]:
        named = {
            "initial_sizes": [*self.gains, *self.inputs],
            "attention_logits": self.logits,
            "own_updates": self.updates,
        }
        found = {name: [demand for _, demand in each] for name, each in named.items() if each}
        return found | {"total_change": [self.output, *self.features]}

    @property
    def hidden_layers_move(self) -> bool:
        return any(layer.role == "hidden" for layer in self._moving)

    @property
    def holds(self) -> bool | None:
        # With only the readout trained, the features stay exactly as they are.
        if self._moving and not self.hidden_layers_move and self._limit == "feature_learning":
            return False
        return all_hold(demand for each in self.by_condition().values() for demand in each)

    def _gain(self, layer: Layer) -> Demand:
        is_needed = not layer.starts_at_zero
        if layer.role == "readout":
            return Demand(
                layer.gain, _READOUT_GAIN[self._limit], self._tolerance, "at most", is_needed
            )
        if layer.role == "hidden" and layer.use.kind != "added":
            return Demand(layer.gain, 0, self._tolerance, "equal", is_needed)
        return Demand(layer.gain, 0, self._tolerance, "at most", is_needed=False)

    def _logits(self, start: Trend | None, aligned: Trend | None) -> Demand:
        """Queries and keys that learn become aligned. In the kernel limit they do not."""
        if self._limit == "kernel":
            return Demand(start, 0, self._tolerance, "at most", start is not None)
        return Demand(aligned, 0, self._tolerance)

    def _of_update(self, layer: Layer, trend: Trend | None) -> Demand:
        target = _HIDDEN_UPDATE[self._limit] if layer.role == "hidden" else 0
        is_layer = layer.use.kind in ("summed", "looked up") and self._limit == "feature_learning"
        if layer.role == "fixed" and not is_layer:
            # An output's bias may have no gradient to speak of, as when the targets have mean 0.
            return Demand(trend, 0, self._tolerance, "at most", is_needed=False)
        return Demand(trend, target, self._tolerance)

    @property
    def _gradients_start_small(self) -> bool:
        """Behind a small readout, or small logits. They reach their size as those are trained."""
        readouts = [layer for layer in self._trends.layers if layer.role == "readout"]
        bound = _READOUT_GAIN[self._limit]
        starts = [Demand(layer.gain, bound, self._tolerance) for layer in readouts]
        starts += [Demand(start, 0, self._tolerance) for start, _ in self._trends.logits.values()]
        return any(layer.starts_at_zero for layer in readouts) or any(
            each.is_below for each in starts
        )

    def _is_only_diluted(self, layer: Layer) -> bool:
        """A readout's update has a random part that fades with the width. Where the targets have
        little to do with the features, that part is the larger in narrow networks."""
        has_size = all(self._of_update(layer, trend).holds for trend in layer.aligned)
        grows = any(self._of_update(layer, trend).is_above for trend in (layer.first, layer.final))
        return layer.role == "readout" and has_size and not grows

    def _updates(self, layer: Layer) -> list[Demand]:
        first, final = self._of_update(layer, layer.first), self._of_update(layer, layer.final)
        if self._is_only_diluted(layer):
            return [self._of_update(layer, trend) for trend in layer.aligned]
        own = self._of_update(layer, layer.given_gradient[self._limit])
        if self._gradients_start_small and layer.follows_gradient and own.holds:
            return [own, *(each._replace(sides="at most") for each in (first, final))]
        return [first, final]

    def faults(self) -> list[Fault]:
        """Worst first. A parameter that only inherits a fault is not among them."""
        gains = [
            _fault(path, "initial_sizes", demand)
            for path, demand in self.gains
            if demand.holds is False
        ]
        logits = [
            _fault(path, "attention_logits", demand)
            for paths, demand in self.logits
            if demand.holds is False
            for path in paths
        ]
        updates = [fault for layer in self._moving if (fault := self._first_update_fault(layer))]
        if not (gains or logits or updates):
            late = ((path, demand) for path, demand in self.updates if demand.holds is False)
            updates = [
                _fault(path, "own_updates", demand)._replace(is_late=True) for path, demand in late
            ]
        follows = any(layer.follows_gradient for layer in self._moving)

        def rank(fault: Fault) -> tuple[bool, float, bool]:
            # A wrong start changes every gradient, and an optimizer that follows their size passes
            # that on, in part by ways that cannot be taken out.
            is_update = fault.cause == "own_updates"
            return follows and is_update, -round(2 * abs(fault.excess)), is_update

        return sorted(
            [*gains, *logits, *updates],
            key=lambda fault: (rank(fault), -abs(fault.measured - fault.target)),
        )

    def _first_update_fault(self, layer: Layer) -> Fault | None:
        if self._is_only_diluted(layer):
            return None
        seen = self._of_update(layer, layer.first)
        own = self._of_update(layer, layer.given_gradient[self._limit])
        if not (seen.is_above and own.is_above or seen.is_below and own.is_below):
            return None
        return _fault(layer.use.path, "own_updates", seen)._replace(excess=own.round_excess)


def _fault(path: str, cause: Cause, demand: Demand) -> Fault:
    return Fault(path, cause, demand.target + demand.excess, demand.target, demand.round_excess)


def regime_of(
    trends: Trends, expect: Limit, tolerance: float, diverges_when_wide: bool
) -> Regime | None:
    """`None` if the intervals do not tell."""
    layers = trends.layers
    sizes = [trends.output_change, *(start for start, _ in trends.logits.values())]
    sizes += [
        trend for layer in layers for trend in (layer.first, layer.final, layer.gain, layer.input)
    ]
    if diverges_when_wide or any(Demand(trend, 0, tolerance).is_above for trend in sizes):
        return "unstable"
    demands = {limit: Demands(trends, limit, tolerance) for limit in LIMITS}
    for limit in sorted(LIMITS, key=lambda limit: limit != expect):
        if demands[limit].holds:
            return limit
    hidden = [
        Demand(layer.final, 0, tolerance)
        for layer in layers
        if layer.role == "hidden" and layer.final
    ]
    if Demand(trends.output_change, 0, tolerance).is_below and all(
        demand.is_below for demand in hidden
    ):
        return "frozen"
    learning = demands["feature_learning"]
    if any(demand.is_above for _, demand in learning.logits) and any(
        demand.holds for demand in hidden
    ):
        return "unstable"
    return "mixed" if all(each.holds is False for each in demands.values()) else None
