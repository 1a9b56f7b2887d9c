# %% [markdown]
# # Is my differentiable simulation right?
#
# This lesson needs diffrax, which jaxcond does not install: `pip install diffrax`.
#
# A pendulum of length L hangs straight down, and a push gives its bob the speed v. Its angle θ and
# its angular velocity ω follow dθ/dt = ω and dω/dt = −(g/L)·sin θ, from θ = 0 and ω = v/L. We have
# no exact solution at hand to compare a simulation with, but three things must be true of it.
#
# 1. The energy per unit mass is E = ½·L²ω² + gL·(1 − cos θ). Its rate is L²ω·dω/dt + gL·ω·sin θ,
#    which is 0. So the equations conserve E.
# 2. The last angle is a smooth function of L and v. The gradient that autodiff takes through the
#    solver must be the slope of that function's values.
# 3. Heun's method has order 2: with steps of size h, the last state is off by about c·h². So the
#    runs with steps h and h/2 differ by about ¾·c·h², which shows the order without the solution.

# %%
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import probes

GRAVITY, DURATION = 9.81, 2.0
pendulum = {"length": jnp.array(1.5), "speed": jnp.array(4.0)}
step_sizes = DURATION / np.array([100, 200, 400, 800, 1600], np.float32)


def swing(t, state, pendulum):
    angle, velocity = state
    return jnp.array([velocity, -GRAVITY / pendulum["length"] * jnp.sin(angle)])


def push(pendulum):
    return jnp.array([0.0, pendulum["speed"] / pendulum["length"]])


def on_time(step_size):
    return DURATION


def energy(state):
    (angle, velocity), length = state, pendulum["length"]
    return (length * velocity) ** 2 / 2 + GRAVITY * length * (1 - jnp.cos(angle))


@eqx.filter_jit
def simulate(pendulum, step_size, field=swing, start=push, end=on_time):
    """The state at 21 evenly spaced times. The last three arguments are where we plant bugs."""
    last = end(step_size)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Heun(),
        t0=0.0,
        t1=last,
        dt0=step_size,
        y0=start(pendulum),
        args=pendulum,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, last, 21)),
    ).ys


# %% [markdown]
# ## The autodiff check
# First line 1. `probes.conserved` takes the rate of E by autodiff, at states along the flow. It
# follows that flow with a solver of its own, so it tests the equations and never calls diffrax.


# %%
def check_energy(field=swing, start=push, end=None):
    # Where the run ends is no part of the equations.
    return probes.conserved(
        energy, lambda t, state: field(t, state, pendulum), start(pendulum), times=[0, DURATION]
    )


formula = check_energy()
print(formula)

# %% [markdown]
# Now line 2. The claimed gradient is `jax.grad` itself. That is a real test, because
# `probes.gradient` also takes finite differences of the values, and the values decide.


# %%
def check_gradient(**parts):
    def last_angle(pendulum):
        return simulate(pendulum, step_sizes[0], **parts)[-1, 0]

    return probes.gradient(last_angle, jax.grad(last_angle), pendulum)


through_solver = check_gradient()
print(through_solver)

# %% [markdown]
# ## The real run
# For line 3, halve the step four times, and compare each run's last state with the next run's.


# %%
def check_order(**parts):
    last_states = np.array([simulate(pendulum, size, **parts)[-1] for size in step_sizes])
    differences = np.linalg.norm(np.diff(last_states, axis=0), axis=1)
    return probes.order(step_sizes[:-1], differences, expected=2)


inside = check_order()
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# The equations conserve E, but Heun's steps do not. So measure E on the solver's own trajectory
# too. Its drift is its largest change, as a share of its first value. A drift that shrinks with
# the step is the solver's error.


# %%
def energy_drift(step_size, **parts):
    energies = np.asarray(jax.vmap(energy)(simulate(pendulum, step_size, **parts)))
    return np.abs(energies / energies[0] - 1).max()


for size in step_sizes[:3]:
    print(f"With steps of {size:.3f}, the energy drifts by {energy_drift(size):.1e}.")

# %% [markdown]
# ## The condition broken
# Plant three bugs, one at a time. Each gives a pendulum that swings plausibly.
#
# - **Small angle.** The force has θ in place of sin θ.
# - **Cut gradient.** The start passes through `stop_gradient`. The values stay the same, but
#   autodiff misses the effect of v, and a part of the effect of L. The report names
#   `stop_gradient` among the suspects, beside diffrax's own derivative rules.
# - **Early end.** The run stops one step short, as with the times `np.arange(0, DURATION, h)`.
#   That is an error proportional to h, which outweighs Heun's own.


# %%
def small_angle(t, state, pendulum):
    angle, velocity = state
    return jnp.array([velocity, -GRAVITY / pendulum["length"] * angle])


def constant_push(pendulum):
    return jax.lax.stop_gradient(push(pendulum))


def one_step_short(step_size):
    return DURATION - step_size


bugs = {
    "small angle": {"field": small_angle},
    "cut gradient": {"start": constant_push},
    "early end": {"end": one_step_short},
}
checks = {"energy": check_energy, "gradient": check_gradient, "order": check_order}
found = {bug: {name: check(**bugs[bug]) for name, check in checks.items()} for bug in bugs}
for bug, name in zip(bugs, checks, strict=True):
    print(f"\nWith the {bug}:\n{found[bug][name]}")

# %% [markdown]
# Each probe finds one bug and misses the other two, so none can replace another. The wrong force
# is differentiated correctly, and converges at order 2 to the wrong motion. Its drift gives
# it away too, because a smaller step does not reduce it. The cut gradient changes no value. The
# early end gives a correct state and a correct gradient, for the wrong time.

# %%
drifts = {bug: [energy_drift(size, **bugs[bug]) for size in step_sizes[[0, 2]]] for bug in bugs}
print(f"\n{'':14}{'energy':10}{'gradient':10}{'order':10}drift with steps of 0.020 and 0.005")
for bug, reports in found.items():
    verdicts = "".join(f"{report.verdict:10}" for report in reports.values())
    print(f"{bug:14}{verdicts}{drifts[bug][0]:.1e}  {drifts[bug][1]:.1e}")

# %% [markdown]
# ## Exercises
# 1. Add friction: subtract 0.1·ω from dω/dt. Now `check_energy` breaks. Give the state a third
#    entry for the heat, derive its rate, and check with `probes.conserved` that E plus the heat is
#    constant.
# 2. Plant a fourth bug, a start with ω = v/L² in place of v/L. Predict the three verdicts, and
#    run the three checks. Which number, known before the run, would show this bug?
