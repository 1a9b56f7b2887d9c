"""A network's kernels at its start, in float64."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import jax
import numpy as np

from ..._device.precision import float64_scope, to_numpy
from ..._jaxpr.compiling import repeated
from ..._network.batched import Batched
from ..._network.network import Network
from ..._network.start import Start
from ..._network.task import Task
from .._finite.empirical import kernel_of
from .._limit.analytic import Kernels, Limit
from .._limit.model_reading import read_model
from .frozen import FrozenKernel
from .operators import DenseOperator, LimitOperator, NetworkOperator

# Up to this many rows a kernel is a matrix with all its modes; beyond, it is only a product.
DENSE_ROWS = 2048
_JOINT_EXAMPLES = 256


@final
@dataclasses.dataclass(frozen=True, eq=False)
class SampledKernel:
    """The `mean` kernel of some fresh `networks` of one `width`, with what shows its error.

    `group_means` scatter by sampling. `narrower` is the mean at a smaller width, and `bias_share`
    of its difference from `mean` is the bias. A kernel that stands for its own width has none.
    """

    mean: FrozenKernel
    width: int
    networks: int
    group_means: tuple[FrozenKernel, ...]
    narrower: FrozenKernel | None
    bias_share: float


@final
@dataclasses.dataclass(frozen=True, eq=False)
class NetworkKernels:
    """The network's `own` kernel, and the `limit` that it is compared with, if any.

    That is the infinite-width kernel, one that the user gave, or the mean of the `sampled` ones.
    """

    own: FrozenKernel
    limit: FrozenKernel | None
    sampled: SampledKernel | None = None

    @property
    def reference(self) -> FrozenKernel:
        """The kernel from which the prediction is made."""
        return self.limit or self.own

    @property
    def ratio(self) -> float | None:
        """The size of the own kernel, as a multiple of the limit's."""
        return self.own.sample / self.limit.sample if self.limit and self.limit.sample > 0 else None


# Once at each end of a run, and wherever its sharpness is watched.
@repeated(14)
def _precise_kernel(start: Start, network: Network, *inputs: Any) -> np.ndarray:
    return start.precisely(kernel_of, network, *inputs)


def own_kernel(task: Task, start: Start) -> FrozenKernel:
    if _fits_densely(task, start.f0[0].size):
        return _dense(task, start, functools.partial(_precise_kernel, start, task.network))
    batched = start.precisely.convert(Batched(task.network, task.all_inputs()))
    return FrozenKernel(NetworkOperator(batched), start.f0.size)


def limit_kernel(task: Task, start: Start) -> FrozenKernel:
    if _fits_densely(task, 1):
        return _dense(task, start, lambda *x: limit_matrices(task.network, *x).ntk)
    limit = Limit.of(task.network, read_model(task.network, task.x))
    with float64_scope():
        inputs = jax.device_put(np.asarray(task.all_inputs()))
        operator = LimitOperator(limit, inputs, start.f0[0].size)
        return FrozenKernel(operator.with_tiles(), start.f0.size)


def limit_matrices(network: Network, x1: Any, x2: Any = None) -> Kernels:
    """Read in the network's own dtype, whose constants and dropout masks are the real ones."""
    limit = Limit.of(network, read_model(network, x1))
    with float64_scope():
        return to_numpy(limit(*to_numpy((x1, x2)), np.float64))


def _fits_densely(task: Task, per_example: int) -> bool:
    tests = 0 if task.x_test is None else len(task.x_test)
    rows, all_rows = len(task.x) * per_example, (len(task.x) + tests) * per_example
    return rows <= DENSE_ROWS and all_rows <= 8 * DENSE_ROWS


def _is_joint(task: Task) -> bool:
    """Whether one kernel of all the inputs costs less than compiling a second, for the tests."""
    return task.x_test is not None and len(task.x_test) <= len(task.x) <= _JOINT_EXAMPLES


def kernel_matrix(task: Task, kernel: Callable[..., Any]) -> np.ndarray:
    """The training rows and then the test rows."""
    if _is_joint(task):
        matrix = np.asarray(kernel(inputs := task.all_inputs()))
        return matrix[:, : len(matrix) * len(task.x) // len(inputs)].copy()
    tests = [] if task.x_test is None else [kernel(task.x_test, task.x)]
    return np.vstack([kernel(task.x), *tests])


def training_kernel(task: Task, start: Start, network: Network) -> np.ndarray:
    """That of another `network` on the training inputs, by the program that `own_kernel` used."""
    kernel = functools.partial(_precise_kernel, start, network)
    return kernel_matrix(task, kernel)[: start.f0.size] if _is_joint(task) else kernel(task.x)


def _dense(task: Task, start: Start, kernel: Callable[..., Any]) -> FrozenKernel:
    return FrozenKernel(DenseOperator(kernel_matrix(task, kernel)), start.f0.size)
