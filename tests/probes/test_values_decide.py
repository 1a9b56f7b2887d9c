"""Derivative rules that are wrong, missing or at a kink."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import InputError, probes

X = jnp.array([0.4, 0.9, 1.7])


@jax.custom_vjp
def reverse_cube(x):
    return x**3


reverse_cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (cotangent * x**2,))


@jax.custom_jvp
def forward_cube(x):
    return x**3


forward_cube.defjvps(lambda tangent, _, x: tangent * x**2)


@jax.custom_jvp
def foreign_cube(x):
    return jax.pure_callback(lambda x: np.asarray(x) ** 3, jax.typeof(x), x)


foreign_cube.defjvps(lambda tangent, _, x: tangent * x**2)


def stopped_cube(x):
    return x * jax.lax.stop_gradient(x**2)


@pytest.mark.parametrize(
    ("cube", "name"),
    [
        (reverse_cube, "`custom_vjp` of `reverse_cube`"),
        (forward_cube, "`custom_jvp` of `forward_cube`"),
        (foreign_cube, "`custom_jvp` of `foreign_cube`"),
        (stopped_cube, "`stop_gradient`"),
    ],
)
def test_a_wrong_rule_is_overruled_and_named(cube, name):
    truth = probes.gradient(lambda x: cube(x).sum(), lambda x: 3 * x**2, X)
    assert (truth.verdict, truth.failed) == ("holds", ("derivative_rule",))
    assert name in truth.conditions["derivative_rule"].message
    rule = probes.gradient(lambda x: cube(x).sum(), lambda x: x**2, X)
    assert rule.failed == ("gradient", "derivative_rule") and rule.error == pytest.approx(2 / 3)


def test_the_other_probes_overrule_it_too():
    assert probes.solves(reverse_cube, lambda t, a: 3 * t**2, X).verdict == "holds"
    assert probes.solves(reverse_cube, lambda t, a: t**2, X).verdict == "breaks"
    report = probes.conservative(lambda v: jnp.array([reverse_cube(v[1]), v[0] * v[1] ** 2]), X[:2])
    assert report.failed == ("symmetric_jacobian", "derivative_rule")
    for factor, verdict in ((3, "holds"), (1, "breaks")):
        report = probes.conserved(
            lambda s: reverse_cube(s[0]) - s[1],
            lambda t, s, factor=factor: jnp.array([1, factor * s[0] ** 2]),
            X[:2],
            times=[0, 1],
        )
        assert report.verdict == verdict and "derivative_rule" in report.failed


@pytest.mark.parametrize("cube", [forward_cube, foreign_cube])
def test_one_wrong_rule_among_many_coordinates(cube):
    def f(x):
        return x @ x + cube(x[123])

    report = probes.gradient(f, jax.grad(f), np.linspace(1, 2, 500))
    assert (report.verdict, report.details.where) == ("breaks", "x[123]")


def test_a_callback_keeps_its_float64_in_every_call():
    def f(x):
        return x @ x + foreign_cube(x[123])

    # One that XLA runs on another thread fails, which a single call shows only now and then.
    formula, x = jax.grad(f), np.linspace(1, 2, 500)
    assert {probes.gradient(f, formula, x).verdict for _ in range(10)} == {"breaks"}


def test_a_bisection_has_the_slope_of_its_root():
    def root(a):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            return jnp.where(middle**2 < a, ends.at[0].set(middle), ends.at[1].set(middle))

        return jax.lax.fori_loop(0, 30, halve, jnp.array([0.0, 2.0]))[0]

    probes.gradient(root, lambda a: 0.5 / jnp.sqrt(a), X[0]).assert_holds()
    assert probes.gradient(root, jax.grad(root), X[0]).verdict == "breaks"


def test_any_slope_between_the_sides_of_a_kink_passes():
    def lasso(w):
        return jnp.abs(w).sum()

    w = jnp.array([0.0, -1.0, 2.0])
    report = probes.gradient(lasso, jnp.sign, w)
    assert (report.verdict, report.failed) == ("holds", ())
    assert probes.gradient(lasso, lambda w: jnp.sign(w).at[0].set(1.1), w).verdict == "breaks"


def by_scan(x):
    return jax.lax.scan(lambda total, _: (total * x, None), jnp.ones(3, "f4"), length=3)[0]


def by_while(x):
    start = 0, jnp.ones(3, "f4")
    return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), start)[1]


@pytest.mark.parametrize("cube", [by_scan, by_while])
def test_float32_loops_work_in_every_probe(cube):
    probes.gradient(lambda x: cube(x).sum(), lambda x: 3 * x**2, X).assert_holds()
    assert probes.gradient(lambda x: cube(x).sum(), lambda x: 3.01 * x**2, X).verdict == "breaks"
    probes.conservative(cube, X).assert_holds()
    probes.solves(lambda t: cube(t * X), lambda t, a: 3 * a / t, X).assert_holds()
    probes.conserved(
        lambda x: cube(x)[0] / x[1], lambda t, x: x * np.array([1, 3, 0]), X, times=[0, 1]
    ).assert_holds()


@pytest.mark.slow
def test_default_diffrax_solves_its_equation():
    def field(t, y, _=None):
        return -y

    def solution(t):
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0, t, 1e-3, X[0]).ys[0]

    report = probes.solves(solution, field, [0, 0.5, 1])
    assert (report.verdict, report.failed) == ("holds", ())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probes.solves(jnp.exp, lambda t, a: a, range(10**10)), "at most"),
        (lambda: probes.order(range(1, 10**10), [1], expected=1), "at most"),
        (lambda: probes.conservative(jnp.sin, X, directions=10**9), "at most"),
        (lambda: probes.conservative(jnp.sin, np.broadcast_to(1.0, 10**13)), "memory"),
        (lambda: probes.gradient(jnp.sum, X, X), "needs a function"),
        (lambda: probes.conserved(jnp.sum, jnp.sin, X), r"`field\(t, state\)` raised TypeError"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
