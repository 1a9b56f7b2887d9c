import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

from jaxcond import InputError, Report, nn, ntk

KEY = jax.random.key(0)
X, Y = ntk.examples.smooth_regression(12, 4)


def shallow(width, outputs=1, **options):
    return nn.MLP(4, outputs, width, 1, activation="erf", key=KEY, **options)


@pytest.fixture(scope="module")
def wide():
    return shallow(16384)


@pytest.fixture(scope="module")
def top(wide):
    return float(np.linalg.eigvalsh(ntk.empirical(wide, X))[-1])


def test_a_wide_network_holds_and_learns(wide):
    report = ntk.check(wide, X, Y)
    report.assert_holds()
    assert report.failed == () and report.details.learned > 0.75
    assert report.details.steps[:2].tolist() == [0, 1]
    assert report.environment["dtype"] == "float32"


def test_the_budget_matches_four_trajectories_made_by_hand(x64):
    model, rate, steps = shallow(24, outputs=2), 0.05, 300
    y = np.concatenate([Y, -(Y**2)], axis=1)
    details = ntk.check(model, X, y, optimizer=optax.sgd(rate), steps=steps).details

    flat, rebuild = jax.flatten_util.ravel_pytree(model)
    f = jax.jit(lambda flat: jax.vmap(rebuild(flat))(X).ravel())
    descend = jax.jit(jax.grad(lambda flat: jnp.sum((f(flat) - y.ravel()) ** 2) / 2))
    jacobian, residual = np.asarray(jax.jacrev(f)(flat)), np.asarray(f(flat)) - y.ravel()
    own, limit = jacobian @ jacobian.T, np.kron(ntk.analytic(model, X).ntk, np.eye(2))
    moves = [scipy.linalg.expm(-rate * limit), scipy.linalg.expm(-rate * own)]
    a, b, c = (
        np.array([np.linalg.matrix_power(move, t) @ residual for t in range(steps + 1)])
        for move in [*moves, np.eye(24) - rate * own]
    )
    d = []
    for _ in range(steps + 1):
        d.append(f(flat) - y.ravel())
        flat = flat - rate * descend(flat)

    def size(gap):
        return np.linalg.norm(gap, axis=1).max() / np.linalg.norm(a - residual[None], axis=1).max()

    d = np.array(d)
    wanted = {"initial_kernel": size(b - a), "step_size": size(c - b), "kernel_drift": size(d - c)}
    assert details.budget == pytest.approx(wanted, rel=1e-8)
    assert details.error == pytest.approx(size(d - a), rel=1e-8)
    np.testing.assert_allclose(details.outputs - y, d[details.steps].reshape(-1, 12, 2), atol=1e-10)
    np.testing.assert_allclose(
        details.predicted - y, a[details.steps].reshape(-1, 12, 2), atol=1e-10
    )


def test_a_narrow_network_that_barely_moves_fails_by_its_initial_kernel():
    report = ntk.check(shallow(8), X, Y, optimizer=optax.sgd(1e-4), steps=20)
    assert (report.verdict, report.failed) == ("breaks", ("initial_kernel",))
    assert "says nothing of a longer run" in report.notes[-1]


def test_mup_fails_by_drift_however_wide():
    report = ntk.check(shallow(16384, parameterization="mup"), X, 5 * Y, steps=200)
    assert (report.verdict, report.failed) == ("breaks", ("constant_kernel",))


def test_a_large_stable_step_breaks_the_flow_but_not_the_linearisation(wide, top):
    options = {"optimizer": optax.sgd(1 / top), "steps": 60}
    report = ntk.check(wide, X, Y, **options)
    assert (report.verdict, report.failed) == ("breaks", ("small_step",))
    assert report.details.steps[report.details.gaps["error"].argmax()] == 1
    linearized = ntk.check(wide, X, Y, against="linearized", **options)
    linearized.assert_holds()
    assert list(linearized.details.budget) == ["kernel_drift"]


class Bilinear(eqx.Module):
    u: jax.Array
    v: jax.Array

    def __call__(self, x):
        return x[0] * self.v @ self.u / np.sqrt(len(self.u))


@pytest.mark.parametrize("step", [1.5, 3.0, 5.0])
def test_lazy_catapult_and_divergence_follow_the_exact_recursion(x64, step):
    n = 1000
    model = Bilinear(*jax.random.normal(KEY, (2, n)))
    f, top = float(model(jnp.ones(1))), float(model.u @ model.u + model.v @ model.v) / n
    rate = step / top
    options = {"optimizer": optax.sgd(rate), "steps": 50, "against": "linearized"}
    report = ntk.check(model, [[1.0]], [0.0], **options)
    assert report.conditions["stable_step"].value == pytest.approx(step)
    assert report.verdict == ("holds" if step < 2 else "breaks")
    assert report.failed[:1] == (() if step < 2 else ("stable_step",))
    assert (report.details.diverged_at is not None) == (step > 4)
    for output in report.details.outputs[:8, 0]:
        assert output == pytest.approx(f, rel=1e-8)
        f, top = (
            (1 - rate * top + rate**2 * f**2 / n) * f,
            top + rate * f**2 / n * (rate * top - 4),
        )
    assert "data:image/png" in report._repr_html_()


@pytest.mark.parametrize(("nesterov", "limit"), [(False, 2 * 1.9), (True, 2 * 1.9 / 2.8)])
def test_momentum_has_its_own_stability_limit(nesterov, limit):
    model = eqx.nn.Linear(1, 1, use_bias=False, key=KEY)
    for factor in (0.97, 1.03):
        optimizer = optax.sgd(factor * limit, 0.9, nesterov)
        report = ntk.check(model, [[1.0]], [[3.0]], optimizer=optimizer, steps=200)
        condition = report.conditions["stable_step"]
        assert (condition.value, condition.threshold) == pytest.approx((factor * limit, limit))
        assert condition.holds == (report.details.losses[-1] < report.details.losses[0])


@pytest.mark.parametrize(
    ("loss", "scale"),
    [(lambda f, y: jnp.mean((f - y) ** 2), 2 / 12), (lambda f, y: jnp.sum((f - y) ** 2) + 1, 2)],
)
def test_the_scale_of_a_squared_loss_is_measured(loss, scale):
    model = shallow(64)
    plain = ntk.check(model, X, Y, optimizer=optax.sgd(0.02), steps=50)
    # A flat y would broadcast against the (N, 1) outputs.
    scaled = ntk.check(model, X, Y[:, 0], loss=loss, optimizer=optax.sgd(0.02 / scale), steps=50)
    assert scaled.details.loss_scale == pytest.approx(scale)
    assert scaled.details.budget == pytest.approx(plain.details.budget, rel=1e-3)


def cross_entropy(f, labels):
    return optax.softmax_cross_entropy_with_integer_labels(f, labels).mean()


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optax.sgd(0.01, 0.9, nesterov=True)},
        {"optimizer": optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.05, 20, 300))},
        {"optimizer": optax.chain(optax.clip_by_global_norm(100.0), optax.sgd(0.01))},
        {"batch_size": 5, "key": KEY},
        {"loss": lambda f, y: optax.huber_loss(f, y, delta=0.5).sum()},
        {"loss": cross_entropy, "y": np.arange(12) % 3, "batch_size": 4},
    ],
    ids=["nesterov", "schedule", "idle clipping", "minibatches", "huber", "cross-entropy"],
)
def test_a_linear_model_is_predicted_to_rounding(options):
    options = {"y": np.tile(Y, 3), "steps": 300} | options
    model = eqx.nn.Linear(4, 3, key=KEY)
    report = ntk.check(model, X, against="linearized", x_test=X[:3] + 1, **options)
    report.assert_holds()
    assert report.error < 1e-4 and report.details.test_predicted.shape[1] == 3
    assert "linearisation" in report.claim


def test_cross_entropy_meets_the_infinite_width_recursion():
    report = ntk.check(shallow(8192, outputs=3), X, np.arange(12) % 3, loss=cross_entropy)
    report.assert_holds()
    assert report.details.budget["step_size"] == 0 and report.details.learned > 0.3


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(1e-3),
        optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(0.01)),
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.01)),
        optax.chain(optax.clip(0.3), optax.sgd(0.01)),
        optax.chain(
            optax.masked(optax.scale(2.0), lambda tree: jax.tree.map(lambda a: a.ndim == 1, tree)),
            optax.sgd(0.01),
        ),
        optax.polyak_sgd(0.01),
        optax.noisy_sgd(0.01, key=0),
    ],
    ids=["adam", "decay", "norm clipping", "entry clipping", "rates by layer", "polyak", "noise"],
)
def test_a_nonlinear_optimizer_is_compared_with_the_linearisation(optimizer):
    report = ntk.check(shallow(64), X, Y, optimizer=optimizer, steps=40)
    assert (report.details.against, report.conditions["linear_optimizer"].holds) == (
        "linearized",
        None,
    )
    assert (
        0 < report.error < report.details.kernel_change < 1 and "not one linear" in report.notes[0]
    )


@pytest.mark.slow
def test_updates_lost_to_rounding_are_blamed_on_precision(wide):
    coarse = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), wide)
    report = ntk.check(coarse, X, Y)
    assert (report.verdict, report.failed) == ("undecided", ("precision",))
    tiny_steps = ntk.check(wide, X, Y, optimizer=optax.sgd(1e-6), steps=3000)
    assert tiny_steps.error > 0.05
    assert (tiny_steps.verdict, tiny_steps.failed) == ("undecided", ("precision",))


def test_when_only_the_sum_is_too_large_the_largest_term_fails():
    options = {"optimizer": optax.sgd(0.01), "steps": 100}
    seen = []
    for seed in range(6):
        model = nn.MLP(4, 1, 64, 1, activation="erf", key=jax.random.key(seed))
        details = ntk.check(model, X, Y, **options).details
        largest = max(details.budget.values())
        if largest < details.error:
            report = ntk.check(model, X, Y, tolerance=(largest + details.error) / 2, **options)
            (name,) = report.failed
            seen.append(report.conditions[name].value == largest)
    assert seen and all(seen)


def test_a_prediction_that_does_not_move_decides_nothing():
    model = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(1, 1, use_bias=False, key=KEY))
    report = ntk.check(model, [[1.0], [1.0]], [1.0, -1.0])
    assert (report.verdict, report.error) == ("undecided", None)
    assert "cannot be learned" in report.reason


def test_far_test_points_can_break_a_run_that_holds_on_its_training_points():
    model = nn.MLP(4, 1, 256, 1, activation="sin", key=KEY)
    ntk.check(model, X, Y, against="linearized").assert_holds()
    report = ntk.check(model, X, Y, against="linearized", x_test=100 * X[:2])
    assert report.verdict == "breaks" and report.error == report.details.test_error


def test_an_activation_on_the_output_has_no_limit():
    model = eqx.nn.Sequential([shallow(8), nn.Activation("tanh")])
    report = ntk.check(model, X, Y)
    assert report.details.against == "linearized" and "ends in an activation" in report.notes[0]


def test_frozen_layers_leave_both_kernels(wide):
    trainable = eqx.tree_at(lambda m: m.layers[-1], jax.tree.map(lambda _: True, wide), False)
    report = ntk.check(wide, X, Y, trainable=trainable)
    report.assert_holds()
    assert report.details.against == "infinite_width"


def test_stateful_models_run_through_apply():
    layers = [eqx.nn.Linear(4, 1, key=KEY), eqx.nn.BatchNorm(1, "batch", mode="batch")]
    model = eqx.nn.Sequential(layers)
    state = eqx.nn.State(model)
    with pytest.raises(InputError, match="batched=True"):
        ntk.check(model, X, Y)
    _, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(jnp.asarray(X), state)
    report = ntk.check(eqx.nn.inference_mode(model), X, Y, apply=lambda m, x: m(x, state)[0])
    assert report.details.against == "linearized" and report.details.learned > 0


def test_a_model_that_insists_on_float32_is_checked_in_it():
    def apply(weights, x):
        step = lambda total, term: (total + term, None)  # noqa: E731
        return jax.lax.scan(step, jnp.zeros((), jnp.float32), weights * x)[0]

    ntk.check(jnp.ones(4), X, Y, apply=apply).assert_holds()


def test_a_second_model_compiles_nothing_and_its_report_loads(compilations, tmp_path):
    first, second = (nn.MLP(4, 1, 9, 2, key=key) for key in jax.random.split(KEY))
    ntk.check(first, X, Y)
    compilations.clear()
    report = ntk.check(second, X, Y, steps=777)
    assert compilations == []
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").details["budget"] == report.details.budget
    assert len(report.plot().axes) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:5]}, "12 examples but `y` has 5"),
        ({"y": np.tile(Y, 2)}, "one-hot"),
        ({"x": np.where(np.arange(4) == 2, np.nan, X)}, r"x\[0, 2\]"),
        ({"x": X[:, :3]}, r"shape \(4,\)"),
        ({"x_test": X[:, :3]}, "x_test"),
        ({"against": "limit"}, "against"),
        ({"against": "infinite_width", "model": Bilinear(jnp.ones(2), jnp.ones(2))}, "`model.v`"),
        ({"model": jax.tree.map(lambda leaf: leaf * np.nan, shallow(8))}, "not finite"),
        ({"batch_size": 13}, "batch_size"),
        ({"steps": 0}, "steps"),
        ({"steps": 10**12}, "limit"),
        ({"optimizer": optax.lookahead(optax.sgd(0.01), 5, 0.5)}, "lookahead"),
        ({"x": np.full((12, 4), 2**40)}, "int32"),
        ({"y": np.ma.masked_less(Y, 0)}, "masked"),
        ({"tolerance": 0}, "tolerance"),
        ({"loss": lambda f, y: f - y}, "one number"),
        ({"x": np.ones((10**6, 4)), "y": np.ones(10**6)}, "GB.*fewer examples"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(InputError, match=message):
        ntk.check(**{"model": shallow(8), "x": X, "y": Y} | change)


def test_drift_between_checkpoints():
    before = nn.MLP(4, 1, 16, 1, b_std=0, key=KEY)
    ntk.drift(before, before, X).assert_holds()
    # Both layers' gradients double, so the kernel grows fourfold.
    report = ntk.drift(before, jax.tree.map(lambda leaf: 2 * leaf, before), X)
    assert (report.verdict, report.failed) == ("breaks", ("constant_kernel",))
    assert (report.error, report.details.alignment) == pytest.approx((3, 1))
    assert report.plot().axes
    assert ntk.drift(before, jax.tree.map(lambda leaf: leaf * np.nan, before), X).error == np.inf
    with pytest.raises(InputError, match="checkpoints of one model"):
        ntk.drift(before, shallow(8), X)


def test_uniform_weights_on_one_input_meet_the_kernel_of_their_real_law():
    x, y = ntk.examples.smooth_regression(12, 1)
    model = eqx.nn.MLP(1, 1, 50_000, 1, activation=jnp.tanh, key=jax.random.key(0))
    report = ntk.check(model, x, y, steps=100, tolerance=0.01)
    condition = report.conditions["initial_kernel"]
    assert condition.holds is True and condition.value < 0.005


@pytest.mark.parametrize("loss", [None, cross_entropy], ids=["squared", "cross-entropy"])
def test_a_default_run_learns_targets_that_are_small_beside_its_start(loss):
    labels = np.arange(12) % 3
    y, of_zero = (labels, np.log(3)) if loss else (0.3 * np.eye(3)[labels], 12 * 0.3**2 / 2)
    details = ntk.check(shallow(8192, outputs=3), X, y, loss=loss).details
    assert details.losses[-1] < 0.45 * of_zero < details.losses[0]
    assert details.learned == pytest.approx(1 - details.losses[-1] / of_zero)


def two_sizes(model, x):
    weight, bend = model
    small, large = weight @ x
    return jnp.stack([small + bend * small**2, large])


@pytest.mark.parametrize(("bend", "verdict"), [(0.001, "holds"), (0.3, "breaks")])
def test_a_large_output_does_not_hide_a_small_one(bend, verdict):
    model, options = (jnp.zeros((2, 4)), jnp.array(bend)), {"trainable": (True, False)}
    report = ntk.check(model, X, Y * [[1, 1000]], apply=two_sizes, steps=100, **options)
    alone = ntk.check(model, X, Y * [[1, 0]], apply=two_sizes, steps=100, **options)
    assert report.verdict == verdict and report.error == pytest.approx(alone.error, rel=1e-3)


def test_a_large_output_does_not_hide_the_drift_of_a_small_one():
    def gained(model, x):
        return model[1] * (model[0] @ x)

    before, after = ((jnp.ones((2, 4)), jnp.array([gain, 1e3])) for gain in (1.0, 2.0))
    report = ntk.drift(before, after, X, apply=gained, trainable=(True, False))
    assert (report.verdict, report.error) == ("breaks", pytest.approx(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.chain(optax.sgd(rate), optax.ema(0.9)),
        lambda rate: optax.chain(optax.sgd(rate, 0.9), optax.ema(0.9)),
        lambda rate: optax.chain(optax.sgd(rate), optax.apply_every(4)),
        optax.optimistic_gradient_descent,
    ],
    ids=["ema", "momentum and ema", "every fourth step", "optimistic"],
)
def test_the_stability_limit_is_where_the_optimizers_own_recursion_grows(make):
    model = eqx.nn.Linear(1, 1, use_bias=False, key=KEY)
    report = ntk.check(model, [[1.0]], [[3.0]], optimizer=make(1e-3), steps=200)
    condition = report.conditions["stable_step"]
    critical = 1e-3 * condition.threshold / condition.value
    with jax.enable_x64(True):
        # Descent on ½·λ·x², for curvatures on either side of 1.
        gains, optimizer = jnp.array([0.97, 1.03]), make(critical)

        def step(carry, _):
            update, state = optimizer.update(gains * carry[0], carry[1])
            return (carry[0] + update, state), jnp.abs(carry[0])

        sizes = np.asarray(jax.lax.scan(step, (jnp.ones(2), optimizer.init(gains)), length=2000)[1])
    assert (sizes[1500:].max(axis=0) < sizes[500:1000].max(axis=0)).tolist() == [True, False]


def test_minibatches_that_run_away_below_the_limit_fail_the_stable_step():
    x = np.ones((64, 1))
    x[0] = 30
    model = eqx.nn.Linear(1, 1, use_bias=False, key=KEY)
    options = {"optimizer": optax.sgd(0.01), "batch_size": 1, "steps": 640}
    condition = ntk.check(model, x, 0 * x, against="linearized", **options).conditions[
        "stable_step"
    ]
    assert condition.value < condition.threshold and condition.holds is False


def test_a_derivative_that_denies_the_values_is_named_and_the_kernel_is_not():
    def halved(model, x):
        return (model(x) + jax.lax.stop_gradient(model(x))) / 2

    report = ntk.check(nn.Dense(4, 1, key=KEY), X, Y, apply=halved, steps=100)
    assert (report.verdict, report.failed) == ("breaks", ("true_derivative",))
    assert report.details.derivative_error == pytest.approx(1, rel=1e-3)


def test_complex_weights_count_as_their_real_and_imaginary_parts():
    real, imaginary = jax.random.normal(KEY, (2, 3, 4))

    def modulus(weight, x):
        return jnp.abs(weight @ x).sum()

    whole = {"model": real + 1j * imaginary, "apply": modulus}
    parts = {"model": (real, imaginary), "apply": lambda m, x: modulus(m[0] + 1j * m[1], x)}
    np.testing.assert_allclose(ntk.empirical(x1=X, **whole), ntk.empirical(x1=X, **parts), 1e-5)
    ours, theirs = (ntk.check(x=X, y=Y, steps=50, **model).error for model in (whole, parts))
    assert ours == pytest.approx(theirs, rel=1e-4)
