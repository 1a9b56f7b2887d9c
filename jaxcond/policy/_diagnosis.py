"""Naming the likely cause of a biased estimator."""

import numpy as np

from ._analysis import Vector


def likely_cause(
    mean: Vector, noise: float, gradient: Vector, cut: Vector, dropped: Vector
) -> tuple[str | None, str]:
    """A name and a sentence, if the `mean` is a known wrong update to within its `noise`.

    `cut` and `dropped` are the updates with and without γ^t, on the episodes that were sampled.
    """
    gap = float(np.linalg.norm(mean - gradient))

    def matches(candidate: Vector, slack: float = 0.0) -> bool:
        miss = float(np.linalg.norm(mean - candidate))
        return miss <= 3.5 * noise + slack * float(np.linalg.norm(mean)) and miss < gap / 2

    def miss(item: tuple) -> float:
        return float(np.linalg.norm(mean - item[-1]))

    exact = [
        ("cut", "It matches the gradient on cut episodes: raise `steps`, or bootstrap.", cut),
        ("no_gamma_t", "It matches the update without γ^t: weight step t's term by γ^t.", dropped),
    ]
    name, sentence, candidate = min(exact, key=miss)
    if matches(candidate, 1e-4):
        return name, sentence

    multiples = []
    for label, base in (("∇J", gradient), ("the update without γ^t", dropped)):
        factor = float(mean @ base / (base @ base)) if base.any() else 0.0
        multiples.append((label, factor, factor * base))
    # With few parameters both may fit, and the simpler story goes first.
    for slack, hedge in ((1e-4, "about"), (0.2, "roughly")):
        for label, factor, candidate in multiples if slack < 0.1 else sorted(multiples, key=miss):
            if matches(candidate, slack):
                cause = "a mean over steps in place of the sum, or a rescaled return"
                if factor < 0:
                    cause = "a wrong sign, such as the gradient of a loss"
                return "multiple", f"It is {hedge} {factor:.3g} times {label}: look for {cause}."
    return None, "Look for returns that are standardised, or paired with the wrong step."
