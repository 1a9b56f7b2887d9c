"""What a finished run shows besides its gaps."""

import math

import numpy as np
from jaxtyping import PyTree

from ..._device.precision import float64_scope
from ..._network.network import Network
from ..._network.objective import starting_gradient
from ..._network.start import Start
from .._dynamics.kernels import DENSE_ROWS, training_kernel
from .._dynamics.operators import DenseOperator
from .._dynamics.spectrum import Modes
from .._finite.empirical import kernel_of
from .._limit.model_reading import read_model
from .drift import layer_changes, relative_change, spread_sample
from .problem import Problem
from .results import Directions, KernelFacts

_SHOWN_DIRECTIONS = 6


def kernel_facts(problem: Problem, parameters: PyTree | None) -> KernelFacts:
    """`parameters` are the trained ones, or `None` if the run diverged."""
    network, start, kernels = problem.task.network, problem.start, problem.kernels
    condition_number = unlearnable = None
    if (whole := kernels.reference.whole) is not None:
        with float64_scope():
            gradient = starting_gradient(start.objective, start.f0)
        with np.errstate(all="ignore"):
            condition_number = float(whole.spectrum.condition_number())
            unlearnable = float(whole.spectrum.unlearnable(gradient))
    change, by_layer = math.inf, {}
    if parameters is not None:
        change = _kernel_change(problem, network.at(parameters))
        by_layer = layer_changes(start.precisely, network, network.at(parameters), problem.task.x)
    reading = read_model(network, problem.task.x) if problem.has_infinite_width else None
    return KernelFacts(
        condition_number=condition_number,
        unlearnable=unlearnable,
        kernel_change=change,
        layer_changes=by_layer,
        no_rule=problem.no_rule,
        off_law=reading.off_law if reading else None,
        uniform_inputs=reading.uniform_inputs if reading else None,
        kernel_ratio=kernels.ratio,
        sampled_width=kernels.sampled and kernels.sampled.width,
        sampled_networks=kernels.sampled and kernels.sampled.networks,
        kernel_grows=kernels.sampled and kernels.sampled.narrower is None,
    )


def _kernel_change(problem: Problem, trained: Network) -> float:
    """On a sample of the examples, where the kernel is too large to hold."""
    task, start, operator = problem.task, problem.start, problem.kernels.own.operator
    if isinstance(operator, DenseOperator):
        before = np.asarray(operator.matrix)[: start.f0.size]
        return relative_change(before, training_kernel(task, start, trained))
    x = spread_sample(task.x, DENSE_ROWS // start.f0[0].size)
    return relative_change(*(start.precisely(kernel_of, at, x) for at in (task.network, trained)))


def directions(
    start: Start, modes: Modes | None, outputs: np.ndarray, predicted: np.ndarray
) -> Directions | None:
    """Residuals along the eigen-directions in which most is learned."""
    if modes is None or not np.isfinite(predicted).all():
        return None
    spectrum, size = modes.spectrum, start.f0.size
    first = spectrum.coordinates(-start.residual)
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.linalg.norm(spectrum.coordinates((predicted[-1] - start.rows)[:size]), axis=1)
        chosen = np.sort(np.argsort(-moved)[:_SHOWN_DIRECTIONS])[::-1]
        chosen = chosen[np.any(first[chosen] != 0, axis=1) & (spectrum.values[chosen] > 0)]
        weights = first[chosen] / np.sum(first[chosen] ** 2, axis=1, keepdims=True)
        readers = np.einsum("rm,mc->rcm", spectrum.vectors[:, chosen], weights).reshape(size, -1)
        remaining = [(rows[:, :size] - start.y[None]) @ readers for rows in (outputs, predicted)]
    return Directions(np.asarray(spectrum.values[chosen]), *remaining)
