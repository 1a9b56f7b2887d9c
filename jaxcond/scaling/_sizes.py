"""The readings of one run as sizes for each parameter, with the layers' constant factors."""

import collections
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ._sites import Kind, Scope, Site
from ._taps import Reading

BySteps = Float[np.ndarray, " steps"]


class Use(NamedTuple):
    """A parameter in one role. A tied embedding has two."""

    path: str
    kind: Kind


class Sizes(NamedTuple):
    """Root mean squares, after each step where they are arrays.

    - `update`: (W − W₀)·x over x. Dividing by x leaves out the faults of earlier layers.
    - `aligned_update`: the same if all terms of the sum had one sign.
    - `input`, `input_change`: x at the start, and how far it has moved, over that.
    - `gain`: W₀·x over x. `signless_gain` is that for random signs, which scatters less.
    - `drive_sum`, `drive_norm`: x times the sum of sizes, or the norm, of the gradient in W·x. The
      first does not depend on the width under feature learning, and the second in the kernel limit.
    - `coherence`: the update's effect on the loss, over that of random signs. Rounding alone leaves
      any for a parameter that the outputs do not depend on, such as the bias of attention's keys.
    - `outputs`, `inputs`: how many entries it gives and takes.
    """

    update: BySteps
    aligned_update: BySteps
    input: float
    input_change: float
    gain: float
    signless_gain: float
    drive_sum: BySteps
    drive_norm: BySteps
    coherence: float
    outputs: int
    inputs: int


class LogitSizes(NamedTuple):
    """Over the sizes of queries and keys: the logits at the start, and if the two were aligned."""

    start: float
    aligned: float
    terms: int


def sizes_of(scope: Scope, readings: Reading, paths: list[str]) -> dict[Use, Sizes]:
    found = collections.defaultdict(list)
    with np.errstate(all="ignore"):
        for place, site in enumerate(scope.all_sites()):
            own = jax.tree.map(lambda leaf, place=place: leaf[:, place], readings)
            # A branch that is not taken, or a value without a gradient, gives no reading.
            if own.rounds.all():
                found[Use(paths[site.number], site.kind)].append(_at_site(site, own))
        return {use: _together(each) for use, each in found.items()}


def _at_site(site: Site, reading: Reading) -> Sizes:
    rounds, terms = reading.rounds, site.terms
    given = np.sqrt(reading.input / rounds) / site.factor_before

    def over_input(square: np.ndarray) -> np.ndarray:
        return np.where(given == 0, 0, site.factor_after * np.sqrt(square / rounds) / given)

    features = reading.features
    moved = np.linalg.norm(features - features[:1], axis=1) / np.linalg.norm(features[0])
    return Sizes(
        update=over_input(reading.effect),
        aligned_update=over_input(reading.aligned),
        input=given[0],
        input_change=moved.max(),
        gain=over_input(reading.output)[0],
        signless_gain=over_input(reading.signless)[0],
        drive_sum=given * reading.pull_sum / terms / site.factor_after,
        drive_norm=given * np.sqrt(reading.pull_square / terms) / site.factor_after,
        coherence=np.nan_to_num(np.abs(reading.gain) / np.sqrt(reading.gain_square)).max(),
        outputs=site.size,
        inputs=site.input_size,
    )


def _together(each: list[Sizes]) -> Sizes:
    """For a parameter that is used several times, as in a loop written out."""
    sizes = jax.tree.map(lambda *values: np.sqrt(np.mean(np.square(values), axis=0)), *each)
    return sizes._replace(outputs=sum(one.outputs for one in each), inputs=each[0].inputs)


def logit_sizes(
    scope: Scope, readings: Reading, paths: list[str]
) -> dict[tuple[str, ...], LogitSizes]:
    """By the paths of the weights that make the queries and keys."""
    found = {}
    for place, logits in enumerate(scope.all_logits(), len(scope.all_sites())):
        with np.errstate(all="ignore"):
            start = logits.factor * np.sqrt(readings.output[0, place] / readings.input[0, place])
        makers = tuple(paths[number] for number in logits.makers)
        found[makers] = LogitSizes(start, logits.factor * logits.terms, logits.terms)
    return found
