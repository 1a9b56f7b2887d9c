"""A grid of runs that hosts share, and that goes on from a directory."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic

from .._errors import InputError
from .._network.task import Task
from .directory import Anchor, Directory, Mismatch
from .grid import AbstractExperiment, Result, run_places
from .hosts import Hosts
from .networks import Place
from .train import Progress


class AbstractArchive(abc.ABC, Generic[Result]):
    """How a topic stores the results of its `experiment`, and recognises them later."""

    experiment: AbstractExperiment[Result]

    @abc.abstractmethod
    def pack(self, result: Result) -> dict[str, Any]: ...

    @abc.abstractmethod
    def unpack(self, data: dict[str, Any]) -> Result: ...

    @abc.abstractmethod
    def settings(self, width: int) -> dict[str, Any]:
        """Plain data on what all widths share."""

    @abc.abstractmethod
    def signature(self, width: int) -> dict[str, Any]:
        """Plain data on a width's first network."""

    @abc.abstractmethod
    def fingerprint(self, width: int, task: Task) -> str | None: ...

    @abc.abstractmethod
    def agree(self, stored: Result, fresh: Result) -> bool:
        """To within what another device's rounding does to a run."""

    @abc.abstractmethod
    def reach(self, result: Result) -> float:
        """How far a run went. An edit is most likely to show in the one that went furthest."""

    @abc.abstractmethod
    def is_wanted(self, result: Result) -> bool:
        """A result of the same run may still be of another kind, and is then made again."""

    @abc.abstractmethod
    def completed(self, width: int, task: Task, stored: Result) -> Result | None:
        """A result without a fingerprint as it would be made today, or `None` to make it again.

        Raises `Mismatch` if it plainly is not this task's.
        """


def run_shared(
    archive: AbstractArchive[Result],
    places: Sequence[Place],
    hosts: Hosts,
    directory: Directory | None,
    progress: Progress | None,
) -> dict[Place, Result]:
    """Every host gets all results. They are those of a fresh run, or the directory is refused."""
    try:
        return _run_share(archive, places, hosts, directory, hosts.watching(progress))
    except BaseException:
        # The others would wait for this one's results.
        hosts.leave()
        raise


def _run_share(
    archive: AbstractArchive[Result],
    places: Sequence[Place],
    hosts: Hosts,
    directory: Directory | None,
    progress: Progress | None,
) -> dict[Place, Result]:
    def shared(own: dict[Place, Result]) -> dict[Place, Result]:
        if hosts.count == 1:
            return own
        lists = hosts.gather([[*place, archive.pack(result)] for place, result in own.items()])
        return {(width, seed): archive.unpack(data) for part in lists for width, seed, data in part}

    def begin_width(width: int) -> None:
        if directory is not None and width not in directory.widths:
            directory.begin_width(width, archive.signature(width))

    try:
        stored = shared({} if directory is None else _resume(archive, places, hosts, directory))
    except Mismatch as difference:
        raise InputError(
            f"{directory and directory.path} holds a sweep with {difference}, and was left as it "
            "is. Use that sweep's settings, or name another directory."
        ) from None
    own = [place for place in places if place not in stored][hosts.index :: hosts.count]
    made = {}
    for (width, seed), task, result in run_places(archive.experiment, own, progress, begin_width):
        made[width, seed] = result
        if directory is not None:
            directory.save((width, seed), archive.pack(result), archive.fingerprint(width, task))
    return stored | shared(made)


def _resume(
    archive: AbstractArchive[Result], places: Sequence[Place], hosts: Hosts, directory: Directory
) -> dict[Place, Result]:
    """The stored results among `places`.

    A run whose fingerprint has changed is repeated. Of those that have none, the start of each is
    compared, and one at each width is repeated.
    """
    experiment, widths = archive.experiment, {width for width, _ in places}

    def anchor_at(width: int) -> Anchor:
        return [width, archive.fingerprint(width, experiment.task(width, 0))]

    def load(places: Iterable[Place]) -> Iterator[tuple[Place, Result, str | None]]:
        for place in places:
            # A run that is missing or damaged is made again.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                data, mark = directory.load(place)
                yield place, archive.unpack(data), mark

    def repeated(place: Place, task: Task, stored: Result) -> Result:
        (fresh,) = experiment.run(place[0], {place[1]: task}, 1, None)
        if not archive.agree(stored, fresh):
            raise Mismatch(
                "another model, loss or optimizer (a stored run was repeated, and differed)"
            )
        return fresh

    anchor = hosts.gather(anchor_at(max(widths)))[0]
    directory.claim(archive.settings(max(widths)), anchor)
    # With no width in common, one stored width still shows whether the model is the same.
    for width in [width for width in directory.widths if width in widths] or directory.widths[:1]:
        directory.require_model(width, archive.signature(width))

    found = list(load(places))
    unmarked = sorted((archive.reach(result), place) for place, result, mark in found if not mark)
    witnesses = {place[0]: place for _, place in unmarked}.values()
    trusted, renewed = {}, {}
    for place, result, mark in found:
        task = experiment.task(*place)
        if place in witnesses:
            result = repeated(place, task, result)
        elif mark is None:
            result = archive.completed(place[0], task, result)
        elif (current := archive.fingerprint(place[0], task)) != mark:
            result, renewed[place] = repeated(place, task, result), current
        if result is not None and archive.is_wanted(result):
            trusted[place] = result

    # With no run in common, this must still be the sweep that began the directory.
    began = directory.anchor
    if not trusted and not (began and (began == anchor or began == anchor_at(began[0]))):
        if witness := next(load(directory.places), None):
            repeated(witness[0], experiment.task(*witness[0]), witness[1])
        elif began:
            raise Mismatch("another model, loss or optimizer")
    for place in renewed.keys() & trusted.keys():
        directory.save(place, archive.pack(trusted[place]), renewed[place])
    return trusted
