"""The table of Yang and Littwin (2023), from how each use of a parameter has grown."""

import math
from typing import NamedTuple

from .._errors import InputError
from ._family import Limit, Shapes
from ._parameterize_uses import WeightUse
from ._sites import Logits

# Ratios that differ by less than this are the same.
_CLOSE = 0.02


class Layout(NamedTuple):
    """A model at one width. `uses` leaves out the parameters that the outputs do not need."""

    width: int
    shapes: Shapes
    uses: dict[str, list[WeightUse]]
    logits: list[Logits]


class Rule(NamedTuple):
    """The initial size over that at the base width, and the factors around the optimizer."""

    role: str
    deviation: float = 1.0
    gradient: float = 1.0
    update: float = 1.0


class _Growth(NamedTuple):
    """Ratios to the base width: of the terms in a sum, of the sums that have their own weights,
    and of the layer's constant factor."""

    fan_in: float
    fan_out: float
    factor: float

    @property
    def role(self) -> str:
        if _is_one(self.fan_out):
            return "fixed" if _is_one(self.fan_in) else "readout"
        return "input" if _is_one(self.fan_in) else "hidden"


def rules_of(base: Layout, wide: Layout, limit: Limit) -> tuple[dict[str, Rule], float]:
    """Each parameter's rule, and the factor on the strength of weight decay."""
    growths = {path: _growths(path, base, wide) for path in base.shapes}
    everywhere = [growth for each in growths.values() for growth in each]
    readouts = [growth.fan_in for growth in everywhere if growth.role == "readout"]
    features = min(readouts, key=_distance, default=1.0)
    _require_summed_matrices(growths, base, wide)
    _require_steady_logits(base, wide, limit)
    rules = {
        path: _agreed(path, [_rule(growth, limit, features) for growth in each], base, wide)
        for path, each in growths.items()
    }
    return rules, features**-0.5 if limit == "kernel" else 1.0


def exponent(ratio: float, base: Layout, wide: Layout) -> float:
    return round(math.log(ratio) / math.log(wide.width / base.width), 2) + 0.0


def _is_one(ratio: float) -> bool:
    return math.isclose(ratio, 1.0)


def _distance(ratio: float) -> float:
    """From 1. A model may also be narrower than the base."""
    return abs(math.log(ratio))


def _growths(path: str, base: Layout, wide: Layout) -> list[_Growth]:
    before, after = base.uses.get(path), wide.uses.get(path)
    if before is None or after is None:
        return []
    entries = math.prod(wide.shapes[path]) / math.prod(base.shapes[path])
    if not before and not _is_one(entries):
        raise InputError(
            f"`{path}` is summed or multiplied with other weights before it meets the data, so "
            "its role cannot be told. Apply one array at a time, as `B @ (A @ x)` for "
            "`(B @ A) @ x`, and normalise activations in place of weights."
        )
    if [use.kind for use in before] != [use.kind for use in after]:
        raise InputError(
            f"`{path}` is used in other ways at width {wide.width} ({len(after)} uses) than at "
            f"{base.width} ({len(before)}). Replace a Python loop over heads by `jax.vmap`."
        )
    growths = []
    for old, new in zip(before, after, strict=True):
        fan_in = new.terms / old.terms
        growths.append(_Growth(fan_in, entries / fan_in, new.factor / old.factor))
        if _distance(entries / fan_in) > _distance(new.outputs / old.outputs) + _CLOSE:
            raise InputError(
                f"`{path}` grows along an axis that is neither summed over nor an axis of its "
                "result, as when layers are stacked `width` deep or run in a `while_loop`. Let "
                "`width` set only the layers' sizes, and loop with `lax.scan`."
            )
    return growths


def _rule(growth: _Growth, limit: Limit, features: float) -> Rule:
    """The table is for the weights times the layer's own factor, which is then divided out."""
    fan_in, fan_out, factor = growth
    deviation, update = fan_in**-0.5, 1 / fan_in
    if limit == "kernel":
        gradient = fan_out**0.5
        update /= fan_out**0.5
    else:
        # The gradient's norm is set at the readout, and spread over this layer's units.
        gradient = (fan_out * min(fan_out, features, key=_distance)) ** 0.5
        deviation = 1 / fan_in if growth.role == "readout" else deviation
    return Rule(growth.role, deviation / factor, gradient / factor, update / factor)


def _agreed(path: str, rules: list[Rule], base: Layout, wide: Layout) -> Rule:
    """One array has one size and one rate, which must suit all its uses."""
    if not rules:
        return Rule("fixed" if path in base.uses else "unused")
    first, *others = sorted(rules, key=lambda rule: rule.role == "readout")
    for other in others:
        if all(_distance(a / b) < _CLOSE for a, b in zip(first[1:], other[1:], strict=True)):
            continue
        if (first.role, other.role) == ("input", "readout"):
            power = exponent(other.update / first.update, base, wide)
            raise InputError(
                f"`{path}` is tied: it is both an embedding and the readout, and the two need "
                "different sizes. In the model's code, multiply the readout's result by "
                f"`(width / {base.width}) ** {power:g}`, or give the readout its own weights."
            )
        raise InputError(
            f"`{path}` is used in two places that need different scales (as {first.role} and as "
            f"{other.role} weights). Give each place its own array, or both the same factor."
        )
    return first._replace(role=" and ".join(dict.fromkeys(r.role for r in (first, *others))))


def _require_summed_matrices(growths: dict[str, list[_Growth]], base: Layout, wide: Layout) -> None:
    """An array that outgrows every sum is a matrix whose product was not seen."""
    fastest = max((_distance(g.fan_in) for each in growths.values() for g in each), default=0.0)
    for path, each in growths.items():
        axes = sum(a != b for a, b in zip(base.shapes[path], wide.shapes[path], strict=False))
        for use, growth in zip(base.uses.get(path, ()), each, strict=False):
            if axes > 1 and use.kind != "summed" and _distance(growth.fan_out) > fastest + _CLOSE:
                raise InputError(
                    f"`{path}` grows along {axes} axes, but is {use.kind} where it meets the data, "
                    "so its inputs cannot be told from its outputs. Multiply by the whole array "
                    "with `@` or `einsum`, outside any `lax.cond`, and select afterwards."
                )


def _require_steady_logits(base: Layout, wide: Layout, limit: Limit) -> None:
    """Queries and keys that learn become aligned, so their product grows as d and not as √d."""
    power, divisor = (0.5, "√d or d") if limit == "kernel" else (1.0, "d")
    for old, new in zip(base.logits, wide.logits, strict=False):
        growth = (new.terms / old.terms) ** power * new.factor / old.factor
        if exponent(growth, base, wide) > _CLOSE:
            makers = " and ".join(f"`{list(base.shapes)[number]}`" for number in old.makers)
            raise InputError(
                f"The attention logits{makers and f' from {makers}'} grow as width^"
                f"{exponent(growth, base, wide):g}, since a head's size d goes from {old.terms} "
                f"to {new.terms} and they are not divided by {divisor}. Keep the heads' size fixed "
                f"at {old.terms} and let their number grow, or divide the product by d in the "
                f"model's code: `(q @ k.T) * {old.terms}**0.5 / d`."
            )
