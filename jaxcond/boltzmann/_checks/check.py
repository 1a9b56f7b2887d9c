import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, Shaped

from ..._device.memory import require_memory
from ..._device.precision import coarsest_dtype, float64_scope, to_float64, to_numpy
from ..._device.tiles import by_device
from ..._input.validation import count, host_generator, key_or_default, positive, real_array
from ..._jaxpr.compiling import repeated
from ...report import Condition, Report, Verdict
from .._machines.limits import require_chains, sweep_work
from .._machines.machine import AbstractMachine, checked_machine
from .._machines.patterns import Patterns, unit_names
from .._machines.penalty import pull
from .._machines.restricted import RBM
from .._sampling.modes import find_modes
from .._summed.exact import (
    QUICK_EFFORT,
    clamped_effort,
    clamped_phase,
    effort,
    free_phase,
    require_clamped,
    require_exact,
)
from .active_mode import no_active_mode
from .boundary import finite_optimum
from .chains import GROUPS, Chains, Phase
from .events import RESOLUTION, Chances, describe_event, event_chances, event_changes, scaled_gaps
from .results import CheckDetails

# An R-hat of about 1.1.
_MOST_STUCK = 0.2
_DEFAULT_SWEEPS, _LOOKS = 500, (1, 4, 16, 64)


@repeated()
def check(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    key: PRNGKeyArray | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    penalty: float = 0,
    tolerance: float = 0.01,
    level: float = 0.01,
    exact: bool | None = None,
    chains: int = 512,
    sweeps: int | None = None,
) -> Report:
    """Says whether a machine has finished learning: do its moments match the data's?

    The moments give the chance that each unit is on, and that an edge's two units have each of
    their four joint values. Each such chance is compared between the data (*clamped*) and the model
    (*free*). The gap is scaled so that a rare event must match more closely than a common one.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `data`: rows of 0 and 1, of shape (rows, visible units).
    - `key`: the chains' random key. By default a fixed one.
    - `weights`: the count or the probability of each row, of shape (rows,). By default each row
      counts once.
    - `penalty`: the L2 penalty that `fit` was given, 0 by default. The check then tests for the
      penalised optimum.
    - `tolerance`: the largest scaled gap that still holds, 0.01 by default. For a chance near ½,
      the scaled gap is the plain difference.
    - `level`: how often sampling may cause a wrong verdict, 0.01 by default.
    - `exact`: whether to sum the model's moments exactly, or to sample them. By default they are
      summed up to 32 units, or for an RBM of like cost.
    - `chains`: the number of Gibbs chains, where the moments are sampled. By default 512.
    - `sweeps`: each chain discards this many sweeps, and then measures as many. By default 500, and
      the measuring goes on while the verdict is open.

    **Returns:** a `Report` with `CheckDetails`. Its `error` is the largest scaled gap.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    print(boltzmann.check(pair, rows, weights=counts).verdict)  # breaks
    model = boltzmann.fit(pair, rows, weights=counts)
    print(boltzmann.check(model, rows, weights=counts).verdict)  # holds
    ```
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    penalty = positive("penalty", penalty, or_zero=True)
    chains = count("chains", chains, least=GROUPS)
    length = _DEFAULT_SWEEPS if sweeps is None else count("sweeps", sweeps, least=20)
    patterns, rows = Patterns.counted(data, weights, checked_machine(model).visible)
    require_checkable(model, patterns, exact, chains, length)
    names, generator = unit_names(data, model.units), host_generator(key_or_default(key))
    precise = to_float64(model)
    vector = np.asarray(real_array("model.to_vector()", precise.to_vector()))

    free_size, clamped_size = _chain_counts(model, patterns, exact, chains)
    is_exact = not free_size + clamped_size
    modes = None if is_exact else find_modes(model, generator)
    most = by_device(cpu=10**12, accelerator=10**14) if sweeps is None and not is_exact else 0
    work = length * sweep_work(model, free_size + clamped_size)
    looks = tuple(look for look in _LOOKS if look == 1 or 0 < look * work <= most)

    def start(size: int | None) -> Chains:
        assert modes is not None
        return Chains(model, patterns, modes, size, length, generator)

    def summed(function: Callable, *arguments: Patterns) -> tuple[float, Phase]:
        with float64_scope():
            value, statistics = to_numpy(function(precise, *arguments))
        return float(value), Phase(statistics, event_chances(model, statistics))

    log_sum, free = (None, start(free_size // GROUPS)) if free_size else summed(free_phase)
    score, clamped = (None, start(None)) if clamped_size else summed(clamped_phase, patterns)
    judge = functools.partial(_judge, rows=rows, tolerance=tolerance, level=level / len(looks))
    free_chains = free if isinstance(free, Chains) else None
    pulls = event_changes(model, pull(model, vector, penalty / rows))
    clamped, free = _measure(clamped, free, pulls, looks, judge, rows)
    verdict = judge(clamped, free)
    mixing = _mixing(None if is_exact else max(free.stuck, clamped.stuck))
    quiet = free_chains and no_active_mode(free_chains, rows, bool(mixing.holds))

    gaps = _observed_gaps(clamped, free, rows)
    worst = int(gaps.argmax())
    where, event = describe_event(model, names, worst, clamped.chances[worst], free.chances[worst])
    finding = f"The largest scaled gap is {gaps[worst]:.3g}, at {where}: {event}."
    if penalty:
        finding += f" The penalty asks for a difference of {abs(pulls[worst]):.3g}."
    if not mixing.holds:
        verdict, finding = "undecided", f"{finding} But the chains did not mix."
    elif verdict == "undecided":
        kept = judge(clamped, free._replace(left_out=0.0))
        finding += (
            " The samples leave it open whether all are within the tolerance. Raise `chains`."
            if kept == "undecided"
            else f" But modes that trap a chain may hold up to {free.left_out:.2g} of the mass."
        )
    if quiet is not None and not quiet.holds:
        verdict = "undecided" if verdict == "holds" else verdict
        finding += " The model has a second, highly active mode."

    likelihood = None if log_sum is None or score is None else score - log_sum
    details = CheckDetails(
        clamped=clamped.mean,
        free=free.mean,
        standard_errors=None if is_exact else np.hypot(clamped.error, free.error),
        where=where,
        names=names,
        kl=None if likelihood is None else max(-likelihood - patterns.entropy, 0.0),
        log_likelihood=likelihood,
        # The entropies and log Z cancel, which leaves the parameters times the gap in moments.
        pythagorean_residual=float(vector @ (clamped.mean - free.mean))
        if is_exact and not model.hidden
        else None,
        weights=np.asarray(precise.weights if isinstance(precise, RBM) else precise.couplings()[0]),
        biases=vector[-model.units :],
        penalty=penalty,
        _model=model,
        _data=patterns,
    )
    matching = Condition.of_verdict(
        verdict,
        gaps[worst],
        tolerance,
        "The samples do not settle it.",
        holds=f"The {'penalised ' * bool(penalty)}likelihood's gradient is close to zero.",
        fails=f"The moments differ most at {where}. Fit with more `steps`, or with the "
        "exact `method`.",
    )
    return Report.of(
        topic="boltzmann",
        claim=_claim(model, penalty, tolerance),
        verdict=verdict,
        reason=finding,
        error=gaps[worst],
        tolerance=tolerance,
        conditions={
            "moments_match": matching,
            "finite_optimum": finite_optimum(model, patterns, names, penalty > 0),
            "mixing": mixing,
            **({} if quiet is None else {"no_active_mode": quiet}),
        },
        details=details,
        dtype=np.float64 if is_exact else jax.dtypes.canonicalize_dtype(coarsest_dtype(model)),
        causes=("no_active_mode", "mixing", "finite_optimum"),
        notes=["With hidden units, a stationary point need not be the best fit."]
        * bool(model.hidden),
    )


def _claim(model: AbstractMachine, penalty: float, tolerance: float) -> str:
    within = f"to within {tolerance:g}, each on its own scale."
    if penalty:
        return (
            f"The model is {'a stationary point' if model.hidden else 'the optimum'} of the "
            f"likelihood with an L2 penalty of {penalty:g}: its moments differ from the data's by "
            f"the penalty's gradient, {within}"
        )
    meaning = (
        "a stationary point of the likelihood"
        if model.hidden
        else "the best fit that its edges allow"
    )
    return (
        f"The model is {meaning}: its moments (how often each unit and each joined pair is on) "
        f"match the data's {within}"
    )


def _chain_counts(
    model: AbstractMachine, data: Patterns, exact: bool | None, chains: int
) -> tuple[int, int]:
    """The chains of the free and of the clamped phase, or 0 where the phase is summed exactly."""
    sums_free = exact or (exact is None and effort(model) <= QUICK_EFFORT)
    sums_clamped = exact or not model.hidden or clamped_effort(model, data) <= QUICK_EFFORT - 4
    return (
        0 if sums_free else GROUPS * -(-chains // GROUPS),
        0 if sums_clamped else GROUPS * len(data.rows),
    )


def require_checkable(
    model: AbstractMachine,
    data: Patterns,
    exact: bool | None = None,
    chains: int = 512,
    sweeps: int = _DEFAULT_SWEEPS,
) -> None:
    free, clamped = _chain_counts(model, data, exact, chains)
    if not free:
        with float64_scope():
            require_exact(to_float64(model))
    if not clamped:
        require_clamped(model, data)
    remedy = "Use fewer units, rows, `chains` or `sweeps`."
    require_chains(model, free + clamped, 2 * sweeps, remedy)
    needed = 800 * model.edge_count + 120 * (free + clamped) * model.units
    require_memory(needed, f"Checking {model.edge_count:,} edges", remedy, on_host=True)


def _measure(
    clamped: Chains | Phase,
    free: Chains | Phase,
    pulls: Chances,
    looks: tuple[int, ...],
    judge: Callable[[Phase, Phase], Verdict],
    rows: float,
) -> list[Phase]:
    """Both phases, at the first look that settles the verdict."""
    phases, unfollowed = [], free if isinstance(free, Chains) else None

    def measured(side: Chains | Phase, look: int, pull: Chances) -> Phase:
        phase = side.phase(look) if isinstance(side, Chains) else side
        # A pull is added to the side that should be lower, so that no chance falls below 0.
        return phase._replace(pull=np.maximum(pull, 0))

    for look in looks:
        phases = [measured(clamped, look, -pulls), measured(free, look, pulls)]
        if max(phase.stuck for phase in phases) > _MOST_STUCK:
            # Chains that have not mixed by the second look will not get there by going on.
            if look > 1:
                break
            continue
        if unfollowed is not None and judge(*phases) == "breaks":
            wanted, seen = (phase.chances for phase in phases)
            event = int(
                np.argmax(_observed_gaps(*phases, rows=rows) * (wanted > seen + RESOLUTION))
            )
            unfollowed.follow(event, seen[event])
            phases[1], unfollowed = measured(free, look, pulls), None
        if judge(*phases) != "undecided":
            break
    return phases


def _observed_gaps(clamped: Phase, free: Phase, rows: float) -> Chances:
    """Give or take one draw, since a count of 0 would be infinitely far from any chance."""
    slack = 0 if free.draws is None else 1 / free.draws
    nearest = np.clip(clamped.compared, free.compared - slack, free.compared + slack)
    return scaled_gaps(clamped.compared, nearest, rows)


def _mixing(stuck: float | None) -> Condition:
    if stuck is None:
        return Condition(True, None, None, "assumption", "The moments are exact, so no chain ran.")
    return Condition.at_most(
        stuck,
        _MOST_STUCK,
        holds="Chains from the data, from fixed starts and from the heaviest modes found agree.",
        fails="Chains stay near where they started, so their averages are not the model's moments. "
        "Call `boltzmann.check` with more `sweeps`, or with `exact=True` if the model is small.",
    )


def _judge(clamped: Phase, free: Phase, rows: float, tolerance: float, level: float) -> Verdict:
    # Any one event can break the claim, while all must hold: only the first is many tests.
    (low, high), others = (
        phase.interval(level / 2 / len(free.chances)) for phase in (clamped, free)
    )
    nearest = np.clip(others[0], low, high)
    if np.max(scaled_gaps(nearest, np.clip(nearest, *others), rows)) > tolerance:
        return "breaks"
    (low, high), others = (phase.interval(level) for phase in (clamped, free))
    widest = np.maximum(scaled_gaps(low, others[1], rows), scaled_gaps(high, others[0], rows))
    return "holds" if widest.max() <= tolerance else "undecided"
