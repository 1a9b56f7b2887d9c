import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from jaxcond import InputError, nn, ntk, probes

X, Y = ntk.examples.smooth_regression(12, 4)


def shallow(width, key, activation="erf"):
    return nn.MLP(4, 1, width, 1, activation=activation, key=key)


def test_a_linear_network_catapults_between_two_and_four():
    def linear(width, key):
        return nn.MLP(1, 1, width, 1, activation="identity", w_std=1, b_std=0, key=key)

    # The kernel is about 2, so the phases change at rates 1 and 2.
    report = ntk.map_learning_rate(
        linear, [[1.0]], [[0.0]], widths=[2048], rates=[0.5, 1.3, 1.7, 2.4]
    )
    assert report.details.phases == [["lazy"], ["catapult"], ["catapult"], ["diverged"]]
    assert report.details.critical_rates[0, 0] == pytest.approx(1, rel=0.05)
    assert (report.verdict, report.failed[0]) == ("breaks", "stable_step")
    assert "data:image/png" in report._repr_html_()


def test_a_large_output_scale_is_lazy_at_any_width():
    report = ntk.map_scale(shallow, X, Y, widths=[16], scales=[0.1, 3, 10, 30], seeds=2)
    details = report.details
    assert (details.phases[0], details.phases[-1]) == (["drifting"], ["lazy"])
    assert report.failed == ("constant_kernel",)
    probes.order(details.values[1:], details.errors[1:], expected=-1).assert_holds()


@pytest.mark.slow
def test_depth_raises_the_error_and_width_lowers_it():
    def deep(width, depth, key):
        return nn.MLP(4, 1, width, depth, key=key)

    report = ntk.map_depth(deep, X, Y, widths=[16, 128], depths=[1, 5], seeds=8, steps=50)
    errors = report.details.errors
    assert np.all(errors[1] > errors[0]) and np.all(errors[:, 1] < errors[:, 0])
    assert np.isnan(report.details.layer_changes["layers[10]"][0]).all() and report.plot().axes


def test_the_drift_is_split_by_layer():
    before = nn.MLP(4, 1, 16, 1, b_std=0, key=jax.random.key(0))
    # The last layer's weights are in the first one's gradient, and not in their own.
    after = eqx.tree_at(lambda model: model.layers[2].weight, before, replace_fn=lambda w: 2 * w)
    changes = ntk.drift(before, after, X).details.layer_changes
    assert changes == pytest.approx({"layers[0]": 3, "layers[2]": 0})


def test_a_stock_network_meets_its_own_kernel_also_when_it_was_redrawn():
    model = eqx.nn.MLP(4, 1, 4096, 1, key=jax.random.key(0))
    report = ntk.check(model, X, Y)
    assert (report.verdict, report.details.against, report.notes) == ("holds", "infinite_width", ())
    report = ntk.check(jax.tree.map(lambda w: 2 * w if eqx.is_array(w) else w, model), X, Y)
    assert (report.verdict, report.details.against) == ("holds", "infinite_width")
    assert "layers[0]" in report.notes[0] and "measured" in report.notes[0]


def test_bad_input():
    for options, message in [
        ({"rates": []}, "rates"),
        ({"learning_rate": 0.1}, "rates"),
        ({"optimizer": optax.sgd(0.1)}, "rates"),
        ({"directory": "runs"}, "no `directory`"),
    ]:
        with pytest.raises(InputError, match=message):
            ntk.map_learning_rate(shallow, X, Y, widths=[8], **options)


def test_a_map_takes_any_optimizer():
    options = {"widths": [16], "scales": [30], "seeds": 2, "steps": 20}
    momentum = ntk.map_scale(shallow, X, Y, optimizer=optax.sgd(0.01, 0.5), **options)
    adam = ntk.map_scale(shallow, X, Y, optimizer=optax.adam(1e-3), **options)
    assert (momentum.details.phases, adam.details.phases) == ([["lazy"]], [["lazy"]])
