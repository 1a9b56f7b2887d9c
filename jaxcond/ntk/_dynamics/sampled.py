"""A reference where no rule applies: the mean of real kernels over fresh networks."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from ..._device.memory import require_memory
from ..._errors import InputError
from ..._network.batched import activations_per_example
from ..._network.task import Task
from ..._network.widened import Widened
from ..._stats.estimate import Estimate
from ..._training.networks import Networks
from .._finite.empirical import kernel_of
from .frozen import FrozenKernel
from .kernels import DENSE_ROWS, SampledKernel, kernel_matrix
from .operators import DenseOperator

# The networks fall into this many groups, whose means show how far the whole mean may be off.
GROUPS = 8
# Networks are drawn in rounds, until the mean has this relative error or a cap is reached.
_ROUND, _MOST_ROUNDS, _WANTED_ERROR = 32, 4, 0.01
# A large width is this many times a run's and at least `_LARGE`, where that is affordable. It is
# never less than twice the run's.
_WIDER, _LARGE = 4, 256
# An affordable network has up to so many parameters, and its kernel takes about so many products.
_MOST_PARAMETERS, _MOST_WORK = 2**23, 2**33
# Powers of the width. A kernel whose size changes by less than the first is nearing a limit, and
# one that changes by more than the second is not.
_LEAST_GROWTH, _PLAIN_GROWTH = 0.1, 0.5
_PROBES = 8
# Matrices held at once: the groups of two widths, and each group's eigenvectors.
_COPIES = 5 * GROUPS
_MOST_AUTOMATIC_ENTRIES, _CACHED_ENTRIES = 2**23, 2**26


class KernelSample(NamedTuple):
    """Kernels of fresh networks of one width. A sketch is a kernel times a few fixed vectors."""

    group_means: Float[np.ndarray, "groups all_rows rows"]
    sketches: Float[np.ndarray, "networks numbers"]


def relative_distances(
    sketches: Float[np.ndarray, "networks numbers"],
) -> Float[np.ndarray, " networks"]:
    """Of each kernel from the mean of all, in about the Frobenius norm."""
    mean = sketches.mean(axis=0)
    return np.linalg.norm(sketches - mean, axis=1) / (np.linalg.norm(mean) or math.inf)


def exponent_between(narrow: np.ndarray, wide: np.ndarray, ratio: float) -> Estimate:
    """p in mean ∝ width^p, from positive values at two widths that differ by `ratio`."""
    variance = sum(each.var(ddof=1) / each.mean() ** 2 / len(each) for each in (narrow, wide))
    change, freedom = math.log(wide.mean() / narrow.mean()), min(len(narrow), len(wide)) - 1
    return Estimate.around(change / math.log(ratio), variance**0.5 / math.log(ratio), freedom)


@final
class Sampler:
    """Draws networks whose keys no run has.

    The reference for a width does not depend on which other widths and seeds are run, so a
    directory can resume with more of them.
    """

    def __init__(self, networks: Networks, widest: int):
        # A run folds its width into the key, and no width is 0.
        self.fresh = dataclasses.replace(networks, key=jax.random.fold_in(networks.key, 0))
        self._widest = widest
        self._parameters = functools.cache(self._count_parameters)
        self._activations = functools.cache(self._count_activations)
        self._samples: dict[int, KernelSample] = {}
        self._sketches: dict[int, np.ndarray] = {}
        self._between = functools.lru_cache(1)(self._reference_between)

    def hindrance(self, width: int, task: Task) -> str | None:
        """Why `"auto"` does not sample a reference for this network, or for the widest."""
        try:
            largest = max(self.widths_for(each)[1] for each in (width, self._widest))
            if self._parameters(largest) == self._parameters(width):
                return "Nor is a kernel sampled, since the model does not grow with its width."
        except InputError as error:
            return str(error)
        if math.prod(_kernel_shape(task)) > _MOST_AUTOMATIC_ENTRIES:
            return 'A kernel of so many outputs is sampled only with `against="sampled"`.'
        return None

    def widths_for(self, width: int) -> tuple[int, int]:
        """A narrower width and the large one. Both are multiples, which suits a model's heads."""
        large = 2 * width
        while large < max(_WIDER * width, _LARGE) and self._cost(2 * large, width) <= 1:
            large *= 2
        return max(width, large // _WIDER), large

    def _cost(self, width: int, measured_at: int) -> float:
        """As a share of what is affordable. No network of this width is built for it."""
        parameters = self._parameters(width)
        activations = self._activations(measured_at) * width / measured_at
        work = activations * min(width, parameters / width)
        return max(parameters / _MOST_PARAMETERS, work / _MOST_WORK)

    def reference(self, width: int) -> SampledKernel:
        """For the runs of this width."""
        narrower, large = self.widths_for(width)
        return self._between(
            *((None, width) if self._grows(narrower, large) else (narrower, large))
        )

    def _grows(self, narrower: int, large: int) -> bool:
        """Whether the kernel's size changes with the width, up or down, and nears no limit."""
        if not (self.sketches(narrower).any() and self.sketches(large).any()):
            return False
        growth = self._growth(narrower, large)
        if growth.low <= _LEAST_GROWTH and growth.high >= -_LEAST_GROWTH:
            return False
        if abs(growth.value) > _PLAIN_GROWTH or large == 2 * narrower:
            return True
        first, second = (self._growth(each, 2 * each) for each in (narrower, large // 2))
        # Near a limit, the exponent halves as the width doubles. That of a growth does not fall.
        # Taking a bias for growth would hide it, so halving must be ruled out.
        may_halve = second.low <= first.high / 2 and second.high >= first.low / 2
        return not may_halve and abs(second.value) > 0.75 * abs(first.value)

    def _growth(self, narrow: int, wide: int) -> Estimate:
        before, after = (np.linalg.norm(self.sketches(each), axis=1) for each in (narrow, wide))
        return exponent_between(before, after, wide / narrow)

    def _reference_between(self, narrower: int | None, width: int) -> SampledKernel:
        sample = self._sample(width)
        return SampledKernel(
            mean=_frozen(sample.group_means.mean(axis=0)),
            width=width,
            networks=len(sample.sketches),
            group_means=tuple(map(_frozen, sample.group_means)),
            narrower=_frozen(self._sample(narrower).group_means.mean(axis=0)) if narrower else None,
            # With a bias of c/width, this share of the two means' difference is the wider's bias.
            bias_share=narrower / (width - narrower) if narrower else 0.0,
        )

    def sketches(self, width: int) -> Float[np.ndarray, "networks numbers"]:
        """Those of this width's sample. They are small, so all are kept."""
        if width not in self._sketches:
            self._sketches[width] = self._sample(width).sketches
        return self._sketches[width]

    def _sample(self, width: int) -> KernelSample:
        """The samples that were used last are kept, as far as memory allows."""
        sample = self._samples[width] = self._samples.pop(width, None) or self._draw(width)
        while len(self._samples) > max(2, _CACHED_ENTRIES // sample.group_means.size):
            del self._samples[next(iter(self._samples))]
        return sample

    def _draw(self, width: int) -> KernelSample:
        """One network is held at a time."""
        rounds = int(np.clip(1 / self._cost(width, width), 1, _MOST_ROUNDS))
        task = self.fresh.task(width, 0)
        shape, precisely = _kernel_shape(task), Widened.of(task.network, task.x)
        require_memory(
            8 * _COPIES * math.prod(shape),
            f"Sampling kernels of {shape[0]:,} × {shape[1]:,} entries",
            'Use fewer examples, or `against="linearized"`.',
            on_host=True,
        )
        probes = np.random.default_rng(0).normal(size=(shape[1], _PROBES))
        sums, sketches = np.zeros((GROUPS, *shape)), []
        for index in range(rounds * _ROUND):
            task = self.fresh.task(width, index) if index else task
            # As for a run's own kernel, so that the two share a compiled program.
            matrix = kernel_matrix(task, functools.partial(precisely, kernel_of, task.network))
            if not np.isfinite(matrix).all():
                raise InputError(
                    f"The kernel of a fresh network of width {width} is not finite: the model's "
                    "gradient is NaN or infinite on some example."
                )
            sums[index % GROUPS] += matrix
            sketches.append(np.ravel(matrix @ probes))
            if len(sketches) % _ROUND == 0 and _is_enough(np.array(sketches)):
                break
        return KernelSample(sums / (len(sketches) / GROUPS), np.array(sketches))

    def _count_activations(self, width: int) -> int:
        """In one backward pass for each row of the kernel."""
        task = self.fresh.task(width, 0)
        return activations_per_example(task.network, task.x) * _kernel_shape(task)[0]

    def _count_parameters(self, width: int) -> int:
        make_model, key = self.fresh.make_model, self.fresh.key
        try:
            try:
                model: Any = eqx.filter_eval_shape(make_model, width, key)
            except jax.errors.JAXTypeError:
                # It computes with concrete values.
                model = make_model(width, key)
        except Exception as error:
            raise InputError(
                f"A sampled kernel needs networks of width {width}, where `make_model` raised "
                f"{type(error).__name__}: {str(error).rstrip('.')}."
            ) from error
        return sum(math.prod(getattr(leaf, "shape", (0,))) for leaf in jax.tree.leaves(model))


class Sampling(NamedTuple):
    """A sampler, for the runs of one width."""

    sampler: Sampler
    width: int

    def hindrance(self, task: Task) -> str | None:
        return self.sampler.hindrance(self.width, task)

    def reference(self) -> SampledKernel:
        return self.sampler.reference(self.width)


def _kernel_shape(task: Task) -> tuple[int, int]:
    outputs = math.prod(task.shown_shape)
    return len(task.all_inputs()) * outputs, len(task.x) * outputs


def _is_enough(sketches: Float[np.ndarray, "networks numbers"]) -> bool:
    variance = float(np.mean(relative_distances(sketches) ** 2))
    return variance / (len(sketches) - 1) <= _WANTED_ERROR**2


def _frozen(matrix: Float[np.ndarray, "all_rows rows"]) -> FrozenKernel:
    rows = matrix.shape[1]
    return FrozenKernel(DenseOperator(matrix), rows, diagonalise=rows <= DENSE_ROWS)
