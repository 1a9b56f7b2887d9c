import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import InputError, Report, policy

KEY = jax.random.key(0)
DISCOUNT, HORIZON, EPISODES = 0.7, 4, 60_000


def reset(key):
    return {"x": jax.random.normal(key), "time": 0}


def step(state, push, key):
    x = state["x"]
    return {"x": x + push, "time": state["time"] + 1}, -(x**2) - 0.1 * push**2, False


class Controller(eqx.Module):
    """The gain, and the log deviation."""

    weights: jax.Array

    def __call__(self, state):
        return -self.weights[0] * state["x"], self.weights[1]


class Misruled(Controller):
    def __call__(self, state):
        return -self.weights[0] * state["x"], jax.lax.stop_gradient(self.weights[1])


class Scaled(eqx.Module):
    factors: np.ndarray
    gamma_t: np.ndarray

    def __call__(self, actor, episodes, key):
        update = policy.reinforce(actor, episodes, DISCOUNT, gamma_t=self.gamma_t)
        return update.weights * self.factors


def scaled(*factors, gamma_t=True):
    return Scaled(np.array(factors, np.float32), np.array(gamma_t))


REGULATOR = policy.Simulator(reset, step, DISCOUNT, HORIZON)
ACTOR = Controller(jnp.array([0.3, -0.5]))


def closed_form(weights):
    gain, noise, variance, total = weights[0], jnp.exp(2 * weights[1]), 1.0, 0.0
    for time in range(HORIZON):
        total -= DISCOUNT**time * (variance + 0.1 * (gain**2 * variance + noise))
        variance = (1 - gain) ** 2 * variance + noise
    return total


def checked(estimator, **options):
    options = {"episodes": EPISODES, "tolerance": 0.15, "key": KEY} | options
    return policy.check(REGULATOR, ACTOR, estimator=estimator, **options)


def test_both_sides_agree_with_the_regulators_closed_form(tmp_path):
    report, exact = checked(scaled(1, 1)), np.asarray(jax.grad(closed_form)(ACTOR.weights))
    details = report.details
    assert (report.verdict, report.failed) == ("holds", ())
    assert np.all(np.abs(details.gradient - exact) < 4 * details.samples.reference_error)
    assert np.all(np.abs(details.update - exact) < 4 * details.samples.standard_error)
    assert details.objective == pytest.approx(float(closed_form(ACTOR.weights)), rel=0.25)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").verdict == "holds"


def test_a_multiple_breaks_unless_only_the_direction_counts():
    report = checked(scaled(3, 3))
    assert (report.verdict, report.details.cause) == ("breaks", "multiple")
    report = checked(scaled(3, 3), up_to_scale=True)
    assert report.verdict == "holds"
    assert report.details.multiple.value == pytest.approx(3, rel=0.1)
    assert checked(scaled(3, 1), up_to_scale=True).verdict == "breaks"
    assert checked(scaled(-3, -3), up_to_scale=True).failed == ("unbiased", "ascends")


def test_a_dropped_discount_is_named_and_an_unknown_fault_is_not():
    assert checked(scaled(1, 1, gamma_t=False)).details.cause == "no_gamma_t"
    report = checked(scaled(1, -1))
    assert (report.verdict, report.details.cause) == ("breaks", None)


def test_a_reference_too_noisy_for_the_tolerance_decides_nothing():
    assert checked(scaled(1, 1), tolerance=0.005).verdict == "undecided"


@pytest.mark.slow
def test_a_cut_is_named():
    report = checked(scaled(1, 1), steps=2)
    assert (report.verdict, report.details.cause, report.failed[0]) == ("breaks", "cut", "horizon")


@pytest.mark.slow
def test_the_reference_does_not_share_a_wrong_derivative_rule():
    assert policy.check(REGULATOR, Misruled(ACTOR.weights), episodes=EPISODES).verdict == "breaks"


@pytest.mark.slow
def test_a_table_wrapped_as_a_simulator_has_the_tables_gradient():
    mdp, actor = policy.examples.random_mdp(0.6, states=3, actions=2, key=KEY)
    moves, rewards = jnp.log(jnp.asarray(mdp.transitions)), jnp.asarray(mdp.rewards)

    def table_step(state, action, key):
        after = jax.random.categorical(key, moves[state, action])
        return after, rewards[state, action], after == 2

    report = policy.check(policy.Simulator(lambda key: 0, table_step, 0.6, 5), actor)
    exact = np.ravel(policy.exact_gradient(mdp.cut_at(5), actor).logits)
    details = report.details
    assert report.verdict == "holds"
    assert np.all(np.abs(details.gradient - exact) <= 4 * details.samples.reference_error + 1e-7)


def countdown(state, action, key):
    return state - 1, 1, state == 1


def test_episodes_end_when_done_and_the_last_state_is_never_differentiated():
    class Root(eqx.Module):
        weight: jax.Array

        def __call__(self, state):
            return jnp.full(2, self.weight / state), 0.0

    actor, process = Root(jnp.array(1.0)), policy.Simulator(lambda key: 2.0, countdown, 0.5, 3)
    drawn = policy.rollout(process, actor, episodes=3, steps=4, key=KEY)
    assert drawn.states[0].tolist() == [2, 1, 0, 0]
    assert drawn.rewards[0].tolist() == drawn.mask[0].tolist() == [1, 1, 0, 0]
    assert drawn.terminated[0].tolist() == [0, 1, 0, 0]
    # With V(s) = s, the weights γ^t·(G_t − V) are −1/2 and 0.
    update = policy.reinforce(actor, drawn, 0.5, baseline=lambda state: state)
    scores = (np.asarray(drawn.actions)[:, 0] - 0.5).sum(axis=1) / 2
    assert float(update.weight) == pytest.approx(-scores.mean() / 2, abs=1e-6)
    with pytest.raises(InputError, match="function"):
        policy.reinforce(actor, drawn, 0.5, baseline=np.zeros(3))


@pytest.mark.parametrize(
    ("wrong_step", "actor", "message"),
    [
        (lambda state, action, key: (state, 0.0), ACTOR, "three things"),
        (lambda state, action, key: (state["x"], 0.0, False), ACTOR, "like that of `reset`"),
        (lambda state, action, key: (state, jnp.ones(2), False), ACTOR, "one number"),
        (lambda state, action, key: (state, float(action), False), ACTOR, "pure JAX"),
        (step, lambda state: state["x"], "logits"),
        (step, lambda state: (state["x"], jnp.zeros(3)), "log deviation"),
        (step, lambda state: (state["x"], jnp.nan), "NaN"),
    ],
)
def test_a_malformed_simulator_or_policy_is_refused(wrong_step, actor, message):
    process = policy.Simulator(reset, wrong_step, 0.5, 2)
    with pytest.raises(InputError, match=message):
        policy.rollout(process, actor, episodes=1, steps=1, key=KEY)


def test_exact_functions_refuse_a_simulator():
    with pytest.raises(InputError, match="Simulator"):
        policy.objective(REGULATOR, ACTOR)


@pytest.mark.slow
def test_a_tables_exact_update_is_judged_by_its_angle():
    mdp, actor = policy.examples.not_a_gradient()
    report = policy.check(mdp, actor, gamma_t=False, up_to_scale=True)
    # ∇J is along (1, 1) and the update along (1, 2).
    assert (report.verdict, report.details.cause) == ("breaks", "no_gamma_t")
    assert report.error == pytest.approx(10**-0.5)
    assert dataclasses.astuple(report.details.multiple) == pytest.approx((1.5,) * 3)


@pytest.mark.slow
def test_a_tables_estimator_is_judged_by_its_direction():
    mdp, actor = policy.examples.not_a_gradient(DISCOUNT)
    same, dropped, negated = (
        policy.check(mdp, actor, estimator=estimator, up_to_scale=True)
        for estimator in (scaled(4, 4), scaled(4, 4, gamma_t=False), scaled(-1, -1))
    )
    assert same.verdict == "holds" and same.details.multiple.value == pytest.approx(4, rel=0.03)
    assert (dropped.verdict, dropped.details.cause) == ("breaks", "no_gamma_t")
    assert (negated.verdict, negated.error) == ("breaks", 1)
