import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxcond import InputError, probes

KEY = jax.random.key(0)


def verdicts(estimator, exact, runs, **options):
    keys = jax.random.split(KEY, runs)
    return collections.Counter(
        probes.unbiased(estimator, exact, key=key, **options).verdict for key in keys
    )


def normal(key):
    return 1 + jax.random.normal(key, (300,))


def rare(key):
    return jax.random.bernoulli(key, np.geomspace(1e-4, 0.2, 40).astype(np.float32)) * 1.0


def mixed(key):
    return {"fixed": jnp.full(3, 0.1), "skewed": jax.random.exponential(key, (5,))}


def heavy(key):
    return jnp.exp(1.5 * jax.random.normal(key))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "exact"),
    [
        (normal, np.ones(300)),
        (rare, np.geomspace(1e-4, 0.2, 40)),
        (mixed, {"fixed": np.full(3, 0.1), "skewed": np.ones(5)}),
        (heavy, np.exp(1.5**2 / 2)),
    ],
    ids=["many coordinates", "rare events", "constant and skewed", "heavy tail"],
)
def test_false_alarms_keep_their_rate(estimator, exact):
    # The tolerance is tiny, so that the significance test alone stands in the way.
    runs, level = 400, 0.02
    found = verdicts(estimator, exact, runs, samples=400, tolerance=1e-6, level=level)
    assert found["breaks"] <= scipy.stats.binom.ppf(0.999, runs, level)
    assert found["holds"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 30])
def test_a_bias_just_past_the_tolerance_rarely_holds(size):
    def estimator(key):
        return 1.051 + jax.random.normal(key) * jnp.ones(size)

    runs = 400
    found = verdicts(estimator, np.ones(size), runs, samples=4000)
    assert found["holds"] <= scipy.stats.binom.ppf(0.999, runs, 0.01)


def test_enough_samples_decide_and_few_do_not():
    report = probes.unbiased(normal, np.ones(300), samples=4000, key=KEY)
    assert report.verdict == "holds" and report.details.bias.low == 0
    np.testing.assert_allclose(report.details.standard_error, 4000**-0.5, rtol=0.1)
    assert report.details.running_errors[-1] == pytest.approx(report.error) and report.plot().axes
    assert probes.unbiased(normal, np.ones(300), samples=100, key=KEY).verdict == "undecided"
    scaled = probes.unbiased(normal, np.full(300, 1.1), samples=400, key=KEY)
    assert (scaled.verdict, scaled.failed) == ("breaks", ("unbiased",))
    one = probes.unbiased(normal, np.where(np.arange(300) == 7, 3.0, 1.0), samples=400, key=KEY)
    assert (one.verdict, one.details.where) == ("breaks", "exact[7]")


UNITS = np.float32([5e4, 1, 1e-6, 1e-6])


def in_units(factors, noises, key):
    """The last coordinate's mean is zero."""
    sample = UNITS * (factors + noises * jax.random.normal(key, (4,)))
    return {"large": sample[:1], "small": sample[1:]}


def judged(factors, noises=(1, 1, 1, 1), samples=10_000):
    estimator = jax.tree_util.Partial(in_units, np.float32(factors), np.float32(noises))
    exact = {"large": UNITS[:1], "small": UNITS[1:] * [1, 1, 0]}
    return probes.unbiased(estimator, exact, samples=samples, key=KEY)


@pytest.mark.parametrize(
    ("factors", "where", "error"),
    [((1, -1, 1, 0), 0, 2), ((1, 1, 1.2, 0), 1, 0.2), ((1, 1, 1, 0.2), 2, 1)],
)
def test_a_small_wrong_coordinate_breaks_and_its_twin_holds(factors, where, error):
    report = judged(factors)
    assert (report.verdict, report.details.where) == ("breaks", f"exact['small'][{where}]")
    assert report.error == pytest.approx(error, abs=0.04)
    judged((1, 1, 1, 0)).assert_holds()


def test_a_noisy_small_leaf_does_not_borrow_the_precision_of_a_large_one():
    report = judged((1, 1, 1, 0), noises=(0.01, 20, 1, 1))
    assert report.verdict == "undecided" and "exact['small']" in report.reason


def test_a_constant_coordinate_breaks_only_where_no_key_can_change_it():
    def stuck(key):
        return (1e3 + jax.random.normal(key, (2,))) * jnp.array([1.0, 0.0])

    def waiting(key):
        return jnp.stack([1e3 + jax.random.normal(key), 1e4 * jax.random.bernoulli(key, 1e-7)])

    options = {"exact": np.array([1e3, 1e-3]), "samples": 1000, "key": KEY}
    assert probes.unbiased(stuck, **options).verdict == "breaks"
    assert probes.unbiased(waiting, **options).verdict == "undecided"


def test_what_is_left_where_terms_cancel_is_rounding():
    def estimator(key):
        noise = jax.random.uniform(key, (3,), minval=1, maxval=2)
        return jnp.stack([noise[0], jnp.abs(jnp.sum(noise / noise.sum()) - 1)])

    report = probes.unbiased(estimator, np.array([1.5, 0]), samples=4000, key=KEY)
    assert (
        report.verdict == "holds" and report.details.mean[1] > 10 * report.details.standard_error[1]
    )


def test_an_event_that_was_never_seen_decides_nothing():
    def lottery(key):
        return 1e7 * jax.random.bernoulli(key, 1e-7)

    for exact in (1.0, 0.0):
        assert probes.unbiased(lottery, exact, samples=1000, key=KEY).verdict == "undecided"


def test_constants_a_zero_target_and_nan():
    probes.unbiased(lambda key: jnp.ones(2), np.ones(2), samples=10, key=KEY).assert_holds()
    assert probes.unbiased(lambda key: jnp.ones(2), [1, 2], samples=10, key=KEY).verdict == "breaks"
    probes.unbiased(jax.random.normal, 0.0, samples=20_000, key=KEY).assert_holds()
    broken = probes.unbiased(lambda key: jnp.log(jax.random.normal(key)), 1.0, samples=50, key=KEY)
    assert broken.verdict == "breaks"


def test_the_chunk_does_not_change_the_result():
    first, second = (
        probes.unbiased(normal, np.ones(300), samples=101, key=KEY, chunk=chunk).details
        for chunk in (7, None)
    )
    np.testing.assert_allclose(first.mean, second.mean, rtol=1e-6)
    assert first.p_value == pytest.approx(second.p_value, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 1}, "samples"),
        ({"exact": np.ones(3)}, "shaped like"),
        ({"level": 2}, "level"),
        ({"samples": 10**12}, "limits"),
        ({"estimator": 3}, "function"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(InputError, match=message):
        probes.unbiased(
            **{"estimator": normal, "exact": np.ones(300), "samples": 10, "key": KEY} | change
        )


def gaussian(mean, spread, key):
    return mean + spread * jax.random.normal(key, mean.shape)


def around(mean, spread=1.0):
    mean = np.array(mean, np.float32)
    return jax.tree_util.Partial(gaussian, mean, np.full_like(mean, spread))


def compared(estimator, exact, **options):
    return probes.unbiased(estimator, exact, samples=20_000, key=KEY, **options)


def test_a_second_estimator_is_drawn_independently_and_its_error_counts():
    report = compared(around([1, 2]), around([1, 2]))
    assert report.verdict == "holds"
    assert report.details.noise == pytest.approx((4 / 20_000 / 5) ** 0.5, rel=0.05)
    assert report.details.reference_error == pytest.approx(20_000**-0.5, rel=0.05)
    assert compared(around([1.2, 2.4]), around([1, 2])).verdict == "breaks"


@pytest.mark.parametrize("up_to_scale", [False, True])
@pytest.mark.parametrize(
    "reference",
    [around([1, 0.01], 30), around([1, 0.01], [0.1, 1]), around([1, np.nan])],
    ids=["noisy", "noisy in a small coordinate", "not finite"],
)
def test_a_poor_reference_never_gives_holds(reference, up_to_scale):
    report = compared(around([1, 0.01], 0.001), reference, up_to_scale=up_to_scale)
    assert report.verdict == "undecided"


def jackpot(key):
    return 1 + 1e7 * jax.random.bernoulli(key, 1e-7, (2,))


@pytest.mark.parametrize("mean", [1, 2])
def test_one_sides_noise_does_not_hide_that_the_other_saw_no_event(mean):
    assert compared(around([mean, mean]), jackpot).verdict == "undecided"
    assert compared(jackpot, around([mean, mean])).verdict == "undecided"


@pytest.mark.parametrize("exact", [np.array([1.0, 2.0]), around([1, 2])], ids=["exact", "sampled"])
def test_up_to_scale_asks_for_a_positive_factor(exact):
    report = compared(around([300, 600], 100), exact, up_to_scale=True)
    assert report.verdict == "holds"
    assert report.details.multiple.value == pytest.approx(300, rel=0.02)
    turned = compared(around([2, 1]), exact, up_to_scale=True)
    assert turned.verdict == "breaks" and turned.error == pytest.approx(0.6, abs=0.03)
    assert compared(around([-1, -2]), exact, up_to_scale=True).verdict == "breaks"
    assert compared(around([2, -1]), exact, up_to_scale=True).verdict == "breaks"
    assert compared(around([0, 0]), exact, up_to_scale=True).verdict != "holds"


def test_up_to_scale_sees_a_small_coordinate_and_needs_a_direction():
    flipped = compared(around([5, -0.005], [1, 0.001]), [1, 0.001], up_to_scale=True)
    assert flipped.verdict == "breaks"
    assert compared(around([1, 1]), [0, 0], up_to_scale=True).verdict == "undecided"


@pytest.mark.parametrize(("mean", "verdict"), [(3, "holds"), (-3, "breaks"), (1e-4, "undecided")])
def test_in_one_dimension_only_the_sign_is_left(mean, verdict):
    assert compared(around(mean), 1.0, up_to_scale=True).verdict == verdict


def test_a_models_gradient_is_a_value_although_it_can_be_called():
    layer = eqx.nn.Linear(1, 1, key=KEY)
    report = probes.unbiased(lambda key: layer, layer, samples=10, key=KEY)
    assert report.verdict == "holds" and report.details.reference is None


@pytest.mark.slow
@pytest.mark.parametrize("up_to_scale", [False, True])
def test_a_noisy_reference_in_many_dimensions_raises_few_false_alarms(up_to_scale):
    both = around(np.ones(1000), 5)
    counts = verdicts(both, both, 100, samples=400, up_to_scale=up_to_scale)
    assert counts["breaks"] <= scipy.stats.binom.ppf(0.99, 100, 0.01) and not counts["holds"]
