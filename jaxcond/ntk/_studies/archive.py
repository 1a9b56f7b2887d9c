"""How a sweep's runs are stored, and recognised when it resumes."""

import contextlib
import math
from typing import Any, final

import numpy as np

from ..._device.precision import epsilon
from ..._errors import InputError
from ..._network.task import Task
from ..._training.directory import Directory, Mismatch
from ..._training.fingerprint import fingerprint
from ..._training.resume import AbstractArchive
from ..._training.signatures import probe_model, probe_settings, sample_of
from ...report import to_plain
from .._checks.output_groups import OutputGroups
from .._checks.results import CheckDetails
from .study import Study, is_of_linearized_network

# An optimizer may depend on the width, and a resumed sweep may have other widths.
_PROBED_WIDTH = 64


def why_begun_linearized(directory: Directory) -> str | None:
    """The reason for which `"auto"` began this directory against the linearisation, if it did.

    Such a sweep goes on in the same way, even if `"auto"` has another reference for it by now.
    """
    if {directory.signature(width).get("against") for width in directory.widths} != {"linearized"}:
        return None
    for place in directory.places:
        # A damaged run is made again.
        with contextlib.suppress(InputError, KeyError):
            return directory.load(place)[0]["no_rule"]
    return "The sweep's directory was begun in that way."


@final
class SweepArchive(AbstractArchive[list[CheckDetails]]):
    """For a study that trains in one way."""

    def __init__(self, study: Study):
        self.experiment = self._study = study
        self._problems, (self._training,) = study.problems, study.trainings

    def pack(self, result: list[CheckDetails]) -> dict[str, Any]:
        return to_plain(result[0])

    def unpack(self, data: dict[str, Any]) -> list[CheckDetails]:
        return [CheckDetails.from_plain(data)]

    def settings(self, width: int) -> dict[str, Any]:
        first, steps = self._problems.first(width), self._training.steps
        optimizer = self._problems.optimizer_at(_PROBED_WIDTH)
        return to_plain(
            probe_settings(self._problems.networks, first.task, first.start, optimizer, steps)
        )

    def signature(self, width: int) -> dict[str, Any]:
        first = self._problems.first(width)
        product = first.kernels.own.times(np.random.default_rng(0).normal(size=first.start.f0.size))
        own = {
            "against": self._problems.chosen(width, first.requested),
            "kernel": sample_of(product),
        }
        return to_plain(probe_model(first.task, first.start) | own)

    def fingerprint(self, width: int, task: Task) -> str | None:
        # A registered rule is code too, and shows only in the kernel that it gives.
        limit = self._problems.first(width).kernels.limit
        return fingerprint(
            task, self._problems.optimizer_at(width), limit and np.float32(limit.sample)
        )

    def is_wanted(self, result: list[CheckDetails]) -> bool:
        """Runs that were made without a prediction show only that another kind is needed."""
        return self._training.is_linear or is_of_linearized_network(result[0])

    def reach(self, result: list[CheckDetails]) -> float:
        return result[0].movement or 0

    def agree(self, stored: list[CheckDetails], fresh: list[CheckDetails]) -> bool:
        (old,), (new,) = stored, fresh
        if _may_have_another_limit(old):
            return _is_close(old.losses[0], new.losses[0], new)
        if old.diverged_at is not None or new.diverged_at is not None:
            # Overflow amplifies rounding, so only the first steps can be compared.
            is_alike = (old.diverged_at is None) == (new.diverged_at is None)
            return is_alike and _is_close(old.losses[:2], new.losses[:2], new)
        rounding = max(10 * (new.rounding or 0), 100 * epsilon(new.dtype))
        is_same_kind = (
            len({(run.output_groups, run.against, run.predicted is None) for run in (old, new)})
            == 1
        )
        errors = ["error", "test_error"] if is_same_kind else []
        shares = [[getattr(run, name) for name in ("kernel_change", *errors)] for run in (old, new)]
        return (
            _is_close(old.losses, new.losses, new, rounding * abs(new.losses[0]))
            and (not is_same_kind or _is_close(old.movement, new.movement, new))
            and _is_close(shares[0], shares[1], new, rounding)
        )

    def completed(
        self, width: int, task: Task, stored: list[CheckDetails]
    ) -> list[CheckDetails] | None:
        (run,), problem = stored, self._problems.of(width, task)
        if not _is_close(run.losses[0], problem.start.loss_at(problem.start.rows), run):
            raise Mismatch("another model or loss")
        if _may_have_another_limit(run):
            return None
        if run.output_groups != OutputGroups.of(problem).members.shape[1]:
            return None
        changes = {"kernel_ratio": problem.kernels.ratio}
        if run.diverged_at is None:
            changes["learned"] = problem.start.share_learned(run.losses[-1])
        if run.learning_rate is not None and (response := self._study.plans(width)[0].response):
            changes["learning_rate"] = response.learning_rate
            changes["stability_limit"] = response.stability_limit
        return [run.replace(**changes)]


def _may_have_another_limit(run: CheckDetails) -> bool:
    """Stored runs may have assumed a law that their weights did not follow, and set their learning
    rate by it. Unless its fingerprint is unchanged, such a run is replaced by a fresh one."""
    return bool(run.off_law or run.uniform_inputs)


def _is_close(stored: object, fresh: object, run: CheckDetails, floor: float = 0.0) -> bool:
    pair = np.array([stored, fresh], np.float64)
    return np.allclose(pair[0], pair[1], math.sqrt(epsilon(run.dtype)), floor, equal_nan=True)
