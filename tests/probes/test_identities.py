import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import InputError, probes


def test_a_gradient_on_a_pytree_and_a_lost_factor():
    def f(point):
        return jnp.sum(point["w"] ** 2) * point["b"]

    def claimed(point, factor=2):
        return {"w": factor * point["w"] * point["b"], "b": jnp.sum(point["w"] ** 2)}

    x = {"w": np.array([[1.0, -3.0]]), "b": 2}
    report = probes.gradient(f, claimed, x)
    assert report.verdict == "holds" and report.error < 1e-15 and report.tolerance < 1e-7
    wrong = probes.gradient(f, lambda point: claimed(point, 1), x)
    assert (wrong.verdict, wrong.error, wrong.details.where) == ("breaks", 0.5, "x['w'][0, 1]")
    assert wrong.plot().axes


def test_a_multiple_is_named_and_modules_are_taken():
    model = eqx.nn.MLP(2, "scalar", 3, 1, activation=jnp.tanh, key=jax.random.key(0))

    def f(model):
        return model(jnp.ones(2))

    probes.gradient(f, eqx.filter_grad(f), model).assert_holds()
    report = probes.gradient(f, eqx.filter_grad(lambda model: -f(model)), model)
    assert "-1 times" in report.conditions["gradient"].message


def test_float32_constants_widen_the_tolerance():
    matrix = jax.random.normal(jax.random.key(0), (4, 4))
    both = matrix + matrix.T
    report = probes.gradient(lambda x: x @ matrix @ x, lambda x: both @ x, np.arange(4.0))
    assert report.verdict == "holds" and report.environment["dtype"] == "float32"


def test_stationary_points_and_nan_never_hold():
    def bowl(x):
        return jnp.sum((x - 0.1) ** 2)

    assert probes.gradient(bowl, lambda x: 7 * (x - 0.1), np.full(2, 0.1)).verdict == "undecided"
    assert probes.gradient(bowl, lambda x: x * np.nan, np.ones(2)).verdict == "breaks"
    assert probes.gradient(jnp.sqrt, lambda x: x, -1.0).verdict == "undecided"


def test_one_wrong_coordinate_in_many_is_found():
    x = jnp.linspace(1, 2, 10**5)
    report = probes.gradient(lambda x: jnp.sum(x**2) / 2, lambda x: x.at[777].mul(1.01), x)
    assert (report.verdict, report.details.where) == ("breaks", "x[777]")

    def field(x):
        return jnp.sin(x) + jnp.roll(x, 1) + jnp.roll(x, -1)

    probes.conservative(field, x).assert_holds()
    report = probes.conservative(lambda x: field(x).at[5].add(0.1 * x[99]), x)
    assert report.verdict == "breaks" and set(report.details.where.split(" and ")) == {
        "x[5]",
        "x[99]",
    }


@pytest.mark.parametrize("size", [3, 50])
@pytest.mark.parametrize("seed", range(2))
def test_gradients_are_conservative_and_added_rotations_are_not(seed, size):
    generator = np.random.default_rng(seed)
    matrix, x = generator.normal(size=(size, size)), generator.normal(size=size)
    field = jax.grad(lambda x: jnp.sum(jnp.tanh(matrix @ x)))
    probes.conservative(field, x).assert_holds()
    turned = probes.conservative(lambda x: field(x) + 1e-4 * (matrix - matrix.T) @ x, x)
    assert (turned.verdict, turned.failed) == ("breaks", ("symmetric_jacobian",))


def test_a_field_that_is_symmetric_only_at_the_given_point():
    assert probes.conservative(lambda p: (-(p[1] ** 3), p[0] ** 3), (0.0, 0.0)).verdict == "breaks"
    probes.conservative(lambda x: jnp.array([1.0, 2.0]), np.zeros(2)).assert_holds()
    assert probes.conservative(jnp.zeros_like, np.ones(2)).verdict == "undecided"


def spring(t, state, damping=0.0):
    return {"q": state["p"], "p": -state["q"] - damping * state["p"]}


def test_a_closed_form_solves_its_equation():
    def solution(t, rate=1.0):
        return {"q": jnp.sin(rate * t), "p": jnp.cos(rate * t)}

    times = np.linspace(0, 5, 11)
    probes.solves(solution, spring, times).assert_holds()
    fast = probes.solves(lambda t: solution(t, 1.001), spring, times)
    assert fast.verdict == "breaks" and fast.error == pytest.approx(1e-3, rel=1e-2)
    assert (
        probes.solves(lambda t: 1 + 0 * t, lambda t, a: a * (1 - a), times).verdict == "undecided"
    )


def test_energy_is_conserved_until_there_is_damping_or_forcing():
    def energy(state):
        return state["q"] ** 2 + state["p"] ** 2

    # At rest and at t = 0, neither the damping nor the forcing shows.
    rest = {"q": 1.0, "p": 0.0}
    probes.conserved(energy, spring, rest).assert_holds()
    assert probes.conserved(energy, lambda t, s: spring(t, s, 0.1), rest).verdict == "breaks"
    forced = probes.conserved(energy, lambda t, s: spring(t, s) | {"p": jnp.sin(t) - s["q"]}, rest)
    assert forced.verdict == "breaks"
    probes.conserved(lambda x: x[1], lambda t, x: x * np.array([1, 0]), np.ones(2)).assert_holds()


def test_orders():
    sizes = 2.0 ** -np.arange(2, 8)
    centred = np.abs((np.exp(sizes) - np.exp(-sizes)) / (2 * sizes) - 1)
    report = probes.order(sizes, centred, expected=2)
    assert report.verdict == "holds" and report.plot().axes
    assert probes.order(sizes, centred, expected=1).failed == ("exponent",)
    noisy = centred * np.exp(np.random.default_rng(0).normal(size=6))
    for errors in (noisy, 0 * centred, np.nan * centred):
        assert probes.order(sizes, errors, expected=2).verdict == "undecided"
    assert probes.order(sizes[:2], centred[:2], expected=2).verdict == "undecided"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probes.gradient(jnp.sin, jnp.cos, np.ones(2)), "scalar"),
        (lambda: probes.gradient(jnp.sum, jnp.sum, np.ones(2)), "shaped like"),
        (lambda: probes.gradient(np.sin, np.cos, 1.0), "traceable"),
        (lambda: probes.gradient(jnp.sum, jnp.cos, np.array([1, np.nan])), r"x\[1\]"),
        (lambda: probes.conservative(lambda x: {"b": x["a"]}, {"a": 1.0}), "shaped like"),
        (lambda: probes.conservative(jnp.sin, "text"), "real numbers"),
        (lambda: probes.solves(jnp.exp, lambda t, a: a, []), "times"),
        (lambda: probes.order([1, 2], [1], expected=1), "sizes"),
        (lambda: probes.order([1, 2], [1, -1], expected=1), "magnitudes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("last_rate", [1.0, 1.01])
def test_the_last_coordinate_of_a_long_state_is_judged_at_the_start(last_rate):
    start, rates = np.linspace(1, 2, 9000), np.append(np.ones(8999), last_rate)
    report = probes.solves(lambda t: start * jnp.exp(-rates * t), lambda t, state: -state, [0.0])
    assert report.verdict == ("holds" if last_rate == 1 else "breaks")
    assert report.error == pytest.approx(last_rate - 1, abs=1e-9)
