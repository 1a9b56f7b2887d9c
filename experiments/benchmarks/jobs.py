"""A job for every public function and command, at a small size and at ten times the usual one.

A function's job takes a size and returns the call to time. A command's job writes its file and
returns the arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.spatial.distance import pdist, squareform

import jaxcond
from jaxcond import (
    boltzmann,
    conjoint,
    deep_linear,
    files,
    mds,
    nn,
    ntk,
    policy,
    probes,
    readout,
    scaling,
)


class Job(NamedTuple):
    unit: str
    sizes: tuple[int, ...]
    prepare: Callable


FUNCTIONS: dict[str, Job] = {}
COMMANDS: dict[str, Job] = {}


def family(unit, sizes, make, calls, table=FUNCTIONS):
    """Jobs that share their inputs, `make(size)`."""

    def prepare(call, size):
        return partial(call, *make(size))

    table.update({name: Job(unit, sizes, partial(prepare, call)) for name, call in calls.items()})


def key(seed=0):
    return jax.random.key(seed)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def mlp(width, key, depth=2):
    return nn.MLP(7, 1, width, depth, key=key)


def network(examples):
    return mlp(100, key()), *ntk.examples.smooth_regression(examples, 7)


def kernels(examples):
    model, x, y = network(examples)
    return ntk.analytic(model, x), y


def checkpoints(examples):
    return mlp(100, key(1)), *network(examples)[:2]


def squared_error(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


ADAM, STUDY = optax.adam(1e-3), {"widths": [24, 100], "seeds": 2, "steps": 100}
family(
    "examples",
    (45, 1300),
    network,
    {
        "train": lambda model, *data: jaxcond.train(
            model, squared_error, ADAM, steps=300, args=data
        ),
        "ntk.empirical": lambda model, x, y: ntk.empirical(model, x),
        "ntk.analytic": lambda model, x, y: ntk.analytic(model, x),
        "ntk.product": ntk.product,
        "ntk.top_eigenpairs": lambda model, x, y: ntk.top_eigenpairs(model, x, 5),
        "ntk.linearize": lambda model, x, y: jax.vmap(ntk.linearize(model))(x),
        "ntk.monte_carlo": lambda _, x, y: ntk.monte_carlo(
            partial(mlp, 100), x, samples=20, key=key()
        ),
        "ntk.check": partial(ntk.check, steps=100),
        "ntk.sweep": lambda _, *data: ntk.sweep(mlp, *data, **STUDY),
        "ntk.map_learning_rate": lambda _, *data: ntk.map_learning_rate(mlp, *data, **STUDY),
        "ntk.map_scale": lambda _, *data: ntk.map_scale(mlp, *data, **STUDY),
        "ntk.map_depth": lambda _, *data: ntk.map_depth(
            lambda width, depth, key: mlp(width, key, depth), *data, depths=[1, 3], **STUDY
        ),
    },
)


def images(examples):
    keys = jax.random.split(key(), 3)
    layers = [nn.Conv(3, 24, (3, 3), key=keys[0]), nn.Activation("relu")]
    layers += [nn.Conv(24, 24, (3, 3), stride=2, key=keys[1]), nn.Activation("relu")]
    model = eqx.nn.Sequential([*layers, nn.GlobalAvgPool(), nn.Dense(24, 1, key=keys[2])])
    return model, normal(examples, 3, 6, 6), normal(examples, 1)


family("images", (45, 1300), images, {"ntk.check, CNN": partial(ntk.check, steps=100)})
family("examples", (45, 1300), checkpoints, {"ntk.drift": ntk.drift})
family(
    "examples",
    (45, 1300),
    kernels,
    {
        "ntk.predict": lambda both, y: ntk.predict(both.ntk, y, 0, times=np.arange(30.0)),
        "ntk.ensemble": ntk.ensemble,
        "ntk.posterior": lambda both, y: ntk.posterior(both.nngp, y, ridge=0.01),
    },
)


def token_task(widest):
    widths = [widest // 8, widest // 4, widest // 2, widest]
    return *scaling.examples.sequences(), widths


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def parameterized(tokens, labels, widths):
    scaled = scaling.parameterize(scaling.examples.Transformer, tokens[0], base_width=widths[0])
    model = scaled.model(widths[-1], key())
    return model, scaled.optimizer(ADAM, widths[-1]).init(eqx.filter(model, eqx.is_inexact_array))


family(
    "units of a transformer",
    (128, 1024),
    token_task,
    {
        "scaling.check": lambda *task: scaling.check(
            scaling.examples.Transformer,
            *task[:2],
            widths=task[2],
            optimizer=ADAM,
            loss=cross_entropy,
        ),
        "scaling.parameterize": parameterized,
    },
)
family(
    "units",
    (100, 700),
    lambda widest: [*scaling.examples.regression(45), [widest // 8, widest // 3, widest]],
    {
        "scaling.transfer": lambda x, y, widths: scaling.transfer(
            scaling.examples.mlp,
            x,
            y,
            widths=widths,
            rates=np.geomspace(1e-4, 1e-1, 7),
            optimizer=lambda rate, width: optax.adam(rate),
            steps=30,
        )
    },
)


def linear_data(modes):
    x = deep_linear.whiten(normal(20 * modes, modes))
    return x, x @ normal(modes, modes) / modes**0.5


def linear_check(x, y):
    model = deep_linear.DeepLinear.aligned(x, y, layers=3, a0=0.02, key=key())
    return deep_linear.check(model, x, y, steps=3000)


def two_layers(x, y):
    model = deep_linear.DeepLinear.balanced([x.shape[1]] * 3, scale=0.1, key=key())
    return deep_linear.exact_two_layer(model, x, y, np.linspace(0, 10, 50))


family(
    "modes",
    (9, 130),
    linear_data,
    {
        "deep_linear.whiten": lambda x, y: deep_linear.whiten(y),
        "deep_linear.exact_two_layer": two_layers,
        "deep_linear.check": linear_check,
    },
)
family(
    "values",
    (700, 7_000_000),
    lambda size: [np.linspace(0.01, 0.99, size)],
    {
        "deep_linear.s_curve": partial(deep_linear.s_curve, s=1.0, a0=0.01, layers=4),
        "deep_linear.time_to": partial(deep_linear.time_to, s=1.0, a0=0.01, layers=4),
    },
)


def process(states):
    return policy.examples.random_mdp(states=states, key=key())


def regulated(x, push, key):
    return x + push, -(x @ x) - 0.1 * push @ push, False


def controller(gains, x):
    return -gains @ x, -0.5


def regulator(horizon):
    simulator = policy.Simulator(partial(jax.random.normal, shape=(2,)), regulated, 0.9, horizon)
    return simulator, jax.tree_util.Partial(controller, 0.3 * jnp.eye(2))


def played(episodes):
    mdp, actor = process(30)
    return mdp, actor, policy.rollout(mdp, actor, episodes=episodes, steps=50, key=key())


family(
    "states",
    (11, 700),
    process,
    {
        "policy.objective": policy.objective,
        "policy.values": policy.values,
        "policy.exact_gradient": policy.exact_gradient,
        "policy.train": lambda *problem: policy.train(*problem, ADAM, steps=100),
        "policy.check": policy.check,
        "policy.compare": policy.compare,
    },
)
family(
    "episodes",
    (300, 130_000),
    lambda episodes: [*process(30), episodes],
    {
        "policy.rollout": lambda mdp, actor, episodes: policy.rollout(
            mdp, actor, episodes=episodes, steps=50, key=key()
        )
    },
)
family(
    "episodes",
    (300, 130_000),
    played,
    {"policy.reinforce": lambda mdp, actor, drawn: policy.reinforce(actor, drawn, mdp.discount)},
)
family(
    "steps",
    (10, 100),
    regulator,
    {"policy.check(simulator)": lambda *problem: policy.check(*problem, episodes=100_000)},
)


def machine(units):
    return boltzmann.BoltzmannMachine.random(units, key=key()), normal(3000, units) > 0


def reproject(model, data):
    return boltzmann.model_projection(model, boltzmann.data_projection(model, data))


# An exact sum doubles with each unit, so its large size is far more than ten times the work.
family(
    "units",
    (11, 29),
    machine,
    {
        "boltzmann.log_partition": lambda model, data: boltzmann.log_partition(model),
        "boltzmann.moments": lambda model, data: boltzmann.moments(model),
        "boltzmann.log_prob": lambda model, data: boltzmann.log_prob(model, data[0]),
        "boltzmann.kl": boltzmann.kl,
    },
)
family(
    "units",
    (11, 23),
    machine,
    {
        "boltzmann.fisher": lambda model, data: boltzmann.fisher(model),
        "boltzmann.model_projection": reproject,
        "boltzmann.fit": boltzmann.fit,
    },
)
family(
    "units",
    (11, 230),
    machine,
    {
        "boltzmann.data_projection": boltzmann.data_projection,
        "boltzmann.sample": lambda model, data: boltzmann.sample(
            model, chains=300, sweeps=100, key=key()
        ),
        "boltzmann.estimate_log_partition": lambda model, data: boltzmann.estimate_log_partition(
            model, key=key()
        ),
        "boltzmann.check": boltzmann.check,
        "boltzmann.check_fit": boltzmann.check_fit,
    },
)


def city_blocks(points):
    return squareform(pdist(normal(points, 5), "cityblock"))


family(
    "points",
    (37, 3100),
    lambda points: [city_blocks(points)],
    {
        "mds.gram": partial(mds.gram, kind="distance"),
        "mds.embed": partial(mds.embed, kind="distance"),
        "mds.check": partial(mds.check, kind="distance"),
        "mds.procrustes": lambda d: mds.procrustes(d[:, :3], d[:, 3:6]),
    },
)
family(
    "points",
    (37, 1300),
    lambda points: [np.corrcoef(normal(points, 60))],
    {"mds.check_similarities": mds.check_similarities},
)


def subjects(points):
    return np.stack([squareform(pdist(own)) for own in normal(points, 3) + normal(20, points, 3)])


family(
    "points",
    (37, 370),
    lambda points: [subjects(points)],
    {"mds.check_subjects": partial(mds.check_subjects, kind="distance")},
)


def additive(side):
    return np.add.outer(*normal(2, side))


def trials(count):
    return conjoint.examples.paired_comparisons(additive(7) / 2, trials=count, key=key())


def objects(count):
    points = normal(count, 2)
    return pdist(points, "minkowski", p=1.5), points


family("rows and columns", (5, 23), lambda n: [additive(n)], {"conjoint.check": conjoint.check})
family(
    "cells",
    (25, 256),
    lambda cells: [additive(round(cells**0.5)) + normal(40, *[round(cells**0.5)] * 2)],
    {"conjoint.check_ratings": conjoint.check_ratings},
)
family("trials", (900, 130_000), trials, {"conjoint.check_trials": conjoint.check_trials})
family("objects", (17, 230), objects, {"conjoint.minkowski": conjoint.minkowski})


def population(units):
    return *readout.examples.population(units, 7), readout.examples.mixing(units)


family(
    "units",
    (70, 1300),
    population,
    {
        "readout.sensitivity": lambda *parts: readout.sensitivity(*parts[:3]),
        "readout.blind_directions": lambda r, w, *_: readout.blind_directions(r.preferred, w),
        "readout.check": lambda *parts: readout.check(*parts[:3], transform=parts[3]),
        "readout.check_refit": lambda r, w, s, transform: readout.check_refit(
            normal(500, len(w)), normal(500), transform=transform, ridge=1.0
        ),
    },
)


def energy(point):
    return jnp.sum(jnp.cos(point) * jnp.roll(point, 1))


def rotation(t, state):
    return jnp.roll(state, 1) - jnp.roll(state, -1)


def noisy(mean, key):
    return mean + jax.random.normal(key, mean.shape)


force = jax.grad(energy)
family(
    "parameters",
    (30, 1_300_000),
    lambda size: [normal(size)],
    {
        "probes.gradient": partial(probes.gradient, energy, force),
        "probes.conservative": partial(probes.conservative, force),
        "probes.conserved": partial(probes.conserved, lambda state: state @ state, rotation),
        "probes.solves": lambda start: probes.solves(
            lambda t: start * jnp.exp(-t), lambda t, state: -state, np.linspace(0, 1, 5)
        ),
    },
)
family(
    "parameters",
    (30, 50_000),
    lambda size: [jax.tree_util.Partial(noisy, jnp.ones(size)), np.ones(size)],
    {
        "probes.unbiased": lambda *pair: probes.unbiased(*pair, samples=2000, key=key()),
        "probes.unbiased(up_to_scale)": lambda estimator, _: probes.unbiased(
            estimator, estimator, samples=2000, key=key(), up_to_scale=True
        ),
    },
)
family(
    "errors",
    (7, 7000),
    lambda size: [np.arange(1.0, size + 1)],
    {"probes.order": lambda sizes: probes.order(sizes, 1 / sizes, expected=-1)},
)


def saved(frame, **options):
    frame.to_csv("input.csv", **{"index": False} | options)
    return ["input.csv"]


def table(rows):
    x, y = ntk.examples.smooth_regression(rows, 13)
    return saved(pd.DataFrame(x).add_prefix("x").assign(y=y))


def bits(rows):
    return saved(pd.DataFrame((normal(rows, 13) > 0).astype(int)).add_prefix("unit"))


def saved_machine(units):
    frame = pd.DataFrame(machine(units)[0].weights).add_prefix("w")
    firsts = pd.DataFrame({"unit": frame.columns, "hidden": 0, "bias": -4.0})
    return saved(firsts.join(frame))


def trial_list(count):
    first, second, chosen = trials(count)
    return saved(
        pd.DataFrame(np.c_[chosen, first, second], columns=["resp", "a1", "b1", "a2", "b2"])
    )


def square(points):
    labels = [f"town{point}" for point in range(points)]
    return saved(pd.DataFrame(city_blocks(points).round(6), labels, labels), index=True)


def arrays(units):
    response, weights, _, transform = population(units)
    np.savez("input.npz", transform=transform, jacobian=response.preferred, weights=weights)
    return ["input.npz"]


def process_file(states):
    mdp = process(states)[0]
    names = ("transitions", "rewards", "start", "terminal", "discount")
    np.savez("input.npz", **{name: getattr(mdp, name) for name in names})
    return ["input.npz"]


ROWS = 300, 130_000
family(
    "rows",
    ROWS,
    table,
    {
        "files.read_table": files.read_table,
        "files.read_examples": partial(files.read_examples, target=["y"]),
    },
)
family("rows", ROWS, bits, {"files.read_binary": files.read_binary})
family("units", (100, 1000), saved_machine, {"files.read_couplings": files.read_couplings})
family("trials", ROWS, trial_list, {"files.read_design": files.read_design})
family("points", (37, 2100), square, {"files.read_dissimilarities": files.read_dissimilarities})
family(
    "points", (37, 370), square, {"files.read_subjects": lambda path: files.read_subjects([path])}
)
family(
    "units",
    (70, 1300),
    arrays,
    {"files.read_arrays": lambda path: files.read_arrays(path, ["transform", "jacobian"])},
)


def command(line, unit, sizes, write):
    COMMANDS[f"jaxcond {line}"] = Job(unit, sizes, lambda size: [*line.split(), *write(size)])


command(
    "ntk --widths 32,128,512 --seeds 4 --steps 200",
    "examples",
    (45, 1300),
    lambda rows: [*table(rows), "--target", "y", "--examples", str(rows)],
)
command(
    "scaling --fix",
    "examples",
    (45, 1300),
    lambda rows: [*table(rows), "--target", "y", "--examples", str(rows)],
)
command("deep-linear", "rows", ROWS, lambda rows: [*table(rows), "--target", "x0,x1,y"])
command("policy", "states", (11, 700), process_file)
command("boltzmann", "rows", ROWS, bits)
command("mds", "points", (37, 2100), lambda points: [*square(points), "--kind", "distance"])
command("conjoint", "trials", ROWS, trial_list)
command("readout", "units", (70, 1300), arrays)
command("verify", "trials", (16,), lambda _: [])
