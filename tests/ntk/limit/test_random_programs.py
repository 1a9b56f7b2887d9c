"""Random programs, valid and not: every kernel that is returned is that of wide networks.

For more seeds, run `python -m tests.ntk.limit.test_random_programs FIRST LAST` from the root.
"""

import collections
import dataclasses
import math
import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import gelu, relu, sigmoid, softmax

from jaxcond import InputError, ntk

from .programs import GRAPHS, LINES, MASKS, convolve, drop, layer_norm, mixed, standardise
from .wide_networks import assert_is_the_limit

SEEDS = range(18)
X = {"line": LINES, "graph": GRAPHS, "mask": MASKS}


def window_means(h):
    return lax.reduce_window(h, 0.0, lax.add, (3, 1), (1, 1), "SAME") / 2


def attend(net, queries, keys, values, power=1.0):
    return softmax(queries @ keys.T / net.width**power) @ values


def twice(net, first, second):
    weights = net.normal(net.width, net.width) / math.sqrt(2 * net.width)
    return first @ weights + second @ weights


def there_and_back(net, h):
    weights = net.normal(net.width, net.width) / math.sqrt(net.width)
    return jnp.tanh(h @ weights) @ weights.T


# A step takes the net, the example, the last array and an earlier one, and keeps their shape.
# These have a rule when the last array comes straight from fresh weights.
VALID = {
    "relu": lambda net, x, h, old: relu(h),
    "tanh": lambda net, x, h, old: jnp.tanh(1.5 * h),
    "gelu": lambda net, x, h, old: gelu(h),
    "shifted cosine": lambda net, x, h, old: jnp.cos(h + 0.5),
    "affine": lambda net, x, h, old: 0.5 - 0.8 * h,
    "pool": lambda net, x, h, old: window_means(h),
    "index": lambda net, x, h, old: h[np.array([4, 4, 0, 2, 1])],
    "graph": lambda net, x, h, old: x["graph"] @ h + 0.5 * h,
    "mask": lambda net, x, h, old: jnp.where(x["mask"][:, None], h, 0),
    "convolve": lambda net, x, h, old: convolve(net, h),
    "depthwise": lambda net, x, h, old: convolve(net, h, groups=net.width),
    "skip": lambda net, x, h, old: 0.7 * (h + old),
    "residual": lambda net, x, h, old: 0.7 * (h + net.dense(relu(h))),
    "gate": lambda net, x, h, old: h * sigmoid(2 * net.dense(old)),
    "concatenate": lambda net, x, h, old: net.dense(jnp.concatenate([relu(h), old], -1)),
    "shared weights": lambda net, x, h, old: twice(net, h, old[::-1]),
    "dropout": lambda net, x, h, old: drop(net.take(net.next_key), h),
    "standardise": lambda net, x, h, old: standardise(h),
    "layer norm": lambda net, x, h, old: layer_norm(net, h),
    "attention": lambda net, x, h, old: attend(net, jnp.tanh(h), jnp.tanh(h), net.dense(h)),
}
# These have a limit, which the rules may or may not cover.
DOUBTFUL = {
    "times an earlier array": lambda net, x, h, old: h * jnp.tanh(old),
    "times another position": lambda net, x, h, old: h * jnp.tanh(h[::-1]),
    "larger of two": lambda net, x, h, old: jnp.maximum(h, old[::-1]),
    "transposed weights": lambda net, x, h, old: there_and_back(net, h),
    "neighbouring units": lambda net, x, h, old: 0.7 * (h + jnp.roll(old, 1, -1)),
    "centred": lambda net, x, h, old: h - h.mean(-1, keepdims=True),
    "scaled by a mean": lambda net, x, h, old: h * jnp.cos((h * old).mean(-1, keepdims=True)),
    "no gradient": lambda net, x, h, old: 0.7 * (lax.stop_gradient(h) + old),
}
INVALID = {
    "sort": lambda net, x, h, old: jnp.sort(h, -1),
    "max over positions": lambda net, x, h, old: h - h.max(0),
    "unequal units": lambda net, x, h, old: jnp.tanh(h * jnp.linspace(0, 3, net.width)),
    "running sum": lambda net, x, h, old: jnp.tanh(h.cumsum(-1)),
    "random attention": lambda net, x, h, old: attend(net, net.dense(h), net.dense(h), h, 0.5),
}
STEPS = {"dense": lambda net, x, h, old: net.dense(h), **VALID, **DOUBTFUL, **INVALID}


@dataclasses.dataclass(frozen=True)
class RandomProgram:
    """Each step's name, with the index of the earlier array that it may use."""

    steps: tuple[tuple[str, int], ...]

    def __call__(self, net, x):
        arrays = [net.dense(x["line"])]
        for name, earlier in self.steps:
            arrays.append(STEPS[name](net, x, arrays[-1], arrays[earlier]))
        return mixed(arrays[-1])


def compose(seed):
    """A program, and whether it must be "returned", must be "refused", or may be either."""
    rng = np.random.default_rng(seed)
    expected = ("returned", "either", "either", "returned", "either", "refused")[seed % 6]
    if expected == "either":
        names = list(rng.choice(["dense"] * 6 + [*VALID, *VALID, *DOUBTFUL], rng.integers(2, 6)))
    else:
        first, second = rng.choice(list(VALID), 2)
        names = [first, "dense", second]
    if expected == "refused":
        names.insert(rng.integers(len(names) + 1), rng.choice(list(INVALID)))
    earlier = [int(rng.integers(max(1, index))) for index in range(len(names))]
    return RandomProgram(tuple(zip(map(str, names), earlier, strict=True))), expected


def outcome(seed):
    program, expected = compose(seed)
    try:
        assert_is_the_limit(lambda model: ntk.analytic(model, X), program, X)
    except InputError as refusal:
        assert expected != "returned", f"{program} was refused: {refusal}"
        assert re.search(r"(programs|wide_networks)\.py:\d+", str(refusal)), refusal
        return "refused"
    except AssertionError as error:
        raise AssertionError(f"{program} has a wrong kernel.\n{error}") from None
    assert expected != "refused", f"{program} has no rule, but got a kernel."
    return "returned"


@pytest.mark.slow
def test_random_programs_are_right_or_refused_in_fair_shares():
    tally = collections.Counter(map(outcome, SEEDS))
    assert tally["returned"] >= 0.4 * len(SEEDS)
    assert tally["refused"] >= 0.2 * len(SEEDS)


if __name__ == "__main__":
    tally = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            tally[outcome(seed)] += 1
        except AssertionError as error:
            tally["failed"] += 1
            print(f"Seed {seed}: {error}", flush=True)
    print(dict(tally))
    sys.exit(tally["failed"] > 0)
