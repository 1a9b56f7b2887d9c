import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxcond import InputError, policy
from jaxcond.policy import MDP, LinearPolicy, MLPPolicy, TabularPolicy, examples

KEY = jax.random.key(0)
DISCOUNT = 0.7
PROCESS, TABLE = examples.random_mdp(DISCOUNT, key=KEY)


def handwritten(fault=None, discount=DISCOUNT):
    """REINFORCE as users write it, with one planted fault."""

    def estimator(actor, batch, key):
        t, mask = jnp.arange(batch.mask.shape[1]), batch.mask
        rewards = (
            jnp.roll(batch.rewards, -1, axis=1).at[:, -1].set(0)
            if fault == "shift"
            else batch.rewards
        )
        returns = rewards @ jnp.tril(discount ** jnp.abs(t[:, None] - t[None]))
        if fault in ("episode", "batch"):
            over = {"axis": 1 if fault == "episode" else None, "where": mask, "keepdims": True}
            returns = (returns - returns.mean(**over)) / (returns.std(**over) + 1e-6)
        weights = mask * returns * (1 if fault == "no_gamma_t" else discount ** t[None])
        lengths = {"padded_mean": len(t), "mean": mask.sum(axis=1, keepdims=True), "sign": -1}
        weights /= lengths.get(fault, 1)

        def surrogate(actor):
            logs = jax.nn.log_softmax(jax.vmap(jax.vmap(actor))(batch.states))
            return jnp.sum(weights * jnp.take_along_axis(logs, batch.actions[..., None], 2)[..., 0])

        return jax.tree.map(lambda leaf: leaf / len(mask), eqx.filter_grad(surrogate)(actor))

    return estimator


@pytest.mark.slow
def test_with_gamma_t_the_identity_holds_for_a_network():
    report = policy.check(PROCESS, MLPPolicy(6, 3, key=KEY), episodes=20_000, key=KEY)
    assert (report.verdict, report.failed, report.notes) == ("holds", (), ())
    assert report.details.samples.bias.low < 0.01 and len(report.plot().axes) == 2


def test_without_gamma_t_there_is_a_curl_or_a_descent():
    report = policy.check(*examples.not_a_gradient(), gamma_t=False)
    assert (report.verdict, report.failed) == ("breaks", ("unbiased", "conservative"))
    assert (report.error, report.details.asymmetry) == pytest.approx((0.5**0.5, 1 / 32))
    assert report.details.cosine == pytest.approx(3 / 10**0.5)
    text = report.text(verbose=True)
    assert text.count("relative bias") == 1 and "against the exact update" in text
    report = policy.check(*examples.wrong_direction(), gamma_t=False)
    assert report.failed == ("unbiased", "ascends") and report.details.cosine == -1


def test_a_cut_is_measured_and_a_horizon_is_not_one():
    mdp, start = examples.wrong_direction()
    report = policy.check(mdp, start, steps=3, episodes=100)
    assert (report.verdict, report.failed[:2]) == ("breaks", ("horizon", "unbiased"))
    assert report.details.cut_bias == pytest.approx(1)
    policy.check(PROCESS.cut_at(3), TABLE, steps=3, episodes=100).assert_holds()


@pytest.mark.slow
def test_what_never_ends_is_a_finding():
    report = policy.check(*examples.random_mdp(stop=0, key=KEY), gamma_t=False, episodes=10)
    assert (report.verdict, report.error, report.failed[0]) == ("breaks", np.inf, "horizon")
    assert "infinite" in report.reason
    corridor, _ = examples.short_corridor()
    report = policy.check(corridor, TabularPolicy([[0, -np.inf]] * 4))
    assert (report.verdict, report.failed[0]) == ("undecided", "horizon")
    assert "never ends" in report.reason and report.plot().axes


def test_a_masked_action_is_named_and_does_no_harm():
    masked = TabularPolicy(np.where(np.arange(3)[None] == 1, -np.inf, TABLE.logits))
    report = policy.check(PROCESS, masked, episodes=100)
    assert (report.verdict, report.failed) == ("holds", ("positive_probabilities",))


def test_a_stationary_policy_decides_nothing():
    flat = MDP(PROCESS.transitions, np.ones((6, 3)), PROCESS.start, 0.9, terminal=PROCESS.terminal)
    assert policy.check(flat, TABLE, episodes=100).verdict == "undecided"


def test_a_correct_estimator_holds():
    report = policy.check(PROCESS, TABLE, estimator=handwritten(), batch_size=4, key=KEY)
    assert (report.verdict, report.failed) == ("holds", ())
    assert report.conditions["ascends"].holds


@pytest.mark.parametrize(
    ("fault", "batch_size", "phrase"),
    [
        ("no_gamma_t", 1, "matches the update without γ^t"),
        ("padded_mean", 1, "mean over steps"),
        ("mean", 1, "biased"),
        ("sign", 1, "wrong sign"),
        ("episode", 1, "not known"),
        ("batch", 4, "biased"),
        ("shift", 1, "not known"),
    ],
)
def test_planted_faults_are_caught(fault, batch_size, phrase):
    options = {"episodes": 40_000, "batch_size": batch_size, "key": KEY}
    report = policy.check(PROCESS, TABLE, estimator=handwritten(fault), **options)
    assert (report.verdict, report.failed[0]) == ("breaks", "unbiased")
    assert phrase in report.conditions["unbiased"].message
    assert (report.details.cause is None) == ("not known" in report.reason)
    assert fault != "sign" or "ascends" in report.failed


def chain(rewards, discount):
    """State t comes at step t, whatever is done."""
    states = np.eye(len(rewards) + 1)
    moves = np.repeat(np.vstack([states[1:], states[-1]])[:, None], 2, axis=1)
    return MDP(moves, np.vstack([rewards, [0, 0]]), states[0], discount, terminal=states[-1])


def first_and_last(discount, last=1.0):
    rewards, features = np.zeros((40, 2)), np.zeros((41, 2, 2))
    rewards[[0, 39], 1], features[[0, 39], 1] = (1, last), np.eye(2)
    return chain(rewards, discount), LinearPolicy(features, np.zeros(2, np.float32))


class Rescaled(eqx.Module):
    """REINFORCE at γ = ½, with each parameter's share times its factor."""

    factors: np.ndarray

    def __call__(self, actor, batch, key):
        return policy.reinforce(actor, batch, 0.5).weights * self.factors


@pytest.mark.parametrize(
    ("factor", "verdict", "error"),
    [(1, "holds", 0), (2.0**39, "breaks", 1), (-1, "breaks", 2), (0, "breaks", 1)],
    ids=["right", "without γ^t", "flipped", "missing"],
)
def test_a_late_choice_is_judged_on_its_own_scale(factor, verdict, error):
    estimator = Rescaled(np.float32([1, factor]))
    report = policy.check(*first_and_last(0.5), estimator=estimator, episodes=20_000)
    assert (report.verdict, report.error) == (verdict, pytest.approx(error, abs=0.05))
    assert report.details.steps >= 40
    # The last choice pays 1 with chance ½, after 39 discounts.
    assert report.details.gradient[1] == pytest.approx(0.5**39 / 4, rel=1e-9, abs=0)


def test_a_reward_that_never_came_is_no_bias():
    transitions = np.zeros((3, 2, 3))
    transitions[:, :, 2], transitions[0, 0] = 1, (0, 1e-7, 1 - 1e-7)
    mdp = MDP(transitions, [[0, 1], [1e8, 1e8], [0, 0]], [1, 0, 0], 0.5, terminal=[0, 0, 1])
    start = LinearPolicy([[[0], [1]], [[0], [0]], [[0], [0]]], [0.0])
    report = policy.check(mdp, start, estimator=Rescaled(np.float32([1])), episodes=2000)
    assert report.verdict == "undecided" and "not typical" in report.reason


def test_an_exact_update_is_judged_by_its_parts():
    problem = first_and_last(0.99, last=1e-3)
    report = policy.check(*problem, gamma_t=False, episodes=20_000)
    assert (report.verdict, report.details.cause) == ("breaks", "no_gamma_t")
    assert report.error == pytest.approx(0.99**-39 - 1) and "weights[1]" in report.reason
    policy.check(*problem, episodes=20_000).assert_holds()


@pytest.mark.parametrize(("slope", "failed"), [(1.0, ()), (2.0, ("derivative_rule", "unbiased"))])
def test_the_values_of_a_policy_judge_its_derivative_rule(slope, failed):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))

    class Ruled(eqx.Module):
        logits: np.ndarray

        def __call__(self, state):
            return same(jnp.asarray(self.logits))[state]

    report = policy.check(chain([[0, 1]], 0.5).cut_at(1), Ruled(np.zeros((2, 2))), episodes=100)
    assert (report.failed, report.error) == (failed, pytest.approx(slope - 1))


def test_a_baseline_that_includes_its_own_episode_is_named():
    def centred(actor, batch, key):
        rewards = batch.rewards - batch.rewards.mean(axis=0, keepdims=True)
        return policy.reinforce(actor, batch._replace(rewards=rewards), 0.5)

    report = policy.check(*first_and_last(0.5), estimator=centred, batch_size=4, episodes=20_000)
    assert report.details.cause == "multiple" and report.error == pytest.approx(1 / 4, abs=0.02)
    assert "batch's mean" in report.reason and "steps" not in report.reason


def test_absurd_sizes_are_refused_at_once():
    for call in (
        lambda: examples.gridworld(size=10_000),
        lambda: examples.random_mdp(states=10**7, key=KEY),
        lambda: PROCESS.cut_at(10**12),
        lambda: policy.compare(PROCESS, TABLE, training_steps=10**12),
    ):
        with pytest.raises(InputError, match=r"limit|GB"):
            call()


@pytest.mark.slow
def test_false_alarms_on_a_rare_reward_keep_their_rate():
    mdp = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.99)
    options = {"estimator": handwritten(discount=0.99), "episodes": 300, "steps": 100}
    runs, start = 200, TabularPolicy(np.zeros((16, 4)))
    verdicts = [
        policy.check(mdp, start, key=key, **options).verdict for key in jax.random.split(KEY, runs)
    ]
    assert verdicts.count("breaks") <= scipy.stats.binom.ppf(0.999, runs, 0.01)
    assert "holds" not in verdicts


@pytest.mark.slow
def test_each_form_lowers_the_variance():
    details = policy.compare(*examples.short_corridor(), key=KEY).details
    variances = [by_update["with γ^t"] for by_update in details.variances.values()]
    assert variances[:4] == sorted(variances[:4], reverse=True) and variances[4] > 0


@pytest.mark.slow
def test_the_variances_are_those_of_reinforce():
    details = policy.compare(PROCESS, TABLE, training_steps=1, key=KEY).details
    steps, values = details.updates["with γ^t"].steps, policy.values(PROCESS, TABLE)
    batch = policy.rollout(PROCESS, TABLE, episodes=8000, steps=steps, key=jax.random.key(1))
    singles = jax.tree.map(lambda part: part[:, None], batch)
    forms = {
        "reward-to-go": {},
        "whole trajectory": {"form": "trajectory"},
        "GAE(0.9)": {"baseline": values, "gae_lambda": 0.9},
    }

    def variance(**options):
        update = jax.vmap(lambda one: policy.reinforce(TABLE, one, DISCOUNT, **options))
        return float(np.var(update(singles).logits, axis=0).sum())

    for name, options in forms.items():
        assert details.variances[name]["with γ^t"] == pytest.approx(variance(**options), rel=0.15)
    dropped = details.variances["reward-to-go"]["without γ^t"]
    assert dropped == pytest.approx(variance(gamma_t=False), rel=0.15)


def test_a_gross_asymmetry_needs_no_estimate_of_rounding(compilations):
    report = policy.check(*examples.random_mdp(states=5, actions=2, key=KEY), gamma_t=False)
    assert report.conditions["conservative"].holds is False
    assert compilations and not any("rounding" in name for name in compilations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": lambda actor, batch, key: jnp.zeros(3)}, "like the policy"),
        ({"estimator": 3}, "function"),
        ({"episodes": 5, "batch_size": 4}, "two batches"),
        ({"episodes": 10**12}, "limit"),
        ({"steps": 10**9}, "limit"),
        ({"level": 2}, "level"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        policy.check(PROCESS, TABLE, **options)


def test_the_other_update_compiles_nothing_new(compilations):
    problem = examples.not_a_gradient()
    assert policy.check(*problem, gamma_t=False).verdict == "breaks"
    compilations.clear()
    assert policy.check(*problem).verdict == "holds"
    assert compilations == []
