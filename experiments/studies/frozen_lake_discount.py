# %% [markdown]
# # What does dropping γ^t cost on FrozenLake?
#
# For each γ, measure how far the update without γ^t is from ∇J at the uniform policy. Then train
# under both updates, and compare the true J. Updates are exact, so there is no sampling noise, and
# all steps have one length, so only the direction matters.
#
# For a table of logits, dropping γ^t only rescales each state's update. A policy with one weight
# per row and per column must trade states against each other.
#
# `JAXCOND_QUICK=1` runs a miniature. `JAXCOND_OUT` names a folder in which to save the table.

# %%
import os
from pathlib import Path

import gymnasium
import numpy as np
import optax
import pandas as pd

from jaxcond import policy

QUICK = os.environ.get("JAXCOND_QUICK") == "1"
discounts = [0.5, 0.999] if QUICK else [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999]
early, late = 50, 100 if QUICK else 2000

lake = gymnasium.make("FrozenLake-v1")
row, column = np.divmod(np.arange(16), 4)
features = np.hstack([np.eye(4)[row], np.eye(4)[column]])
starts = {
    "table": policy.TabularPolicy(np.zeros((16, 4))),
    "tied": policy.LinearPolicy(np.kron(features[:, None], np.eye(4)[None]), np.zeros(32)),
}
if QUICK:
    del starts["table"]
optimizer = optax.chain(optax.normalize_by_update_norm(eps=1e-20), optax.sgd(0.05))


# %%
def reached(mdp, start, steps):
    """J after training with γ^t, and without."""
    runs = (
        policy.train(mdp, start, optimizer, steps=steps, gamma_t=flag) for flag in (True, False)
    )
    return [float(run.objectives[-1]) for run in runs]


def measure(start, discount):
    mdp = policy.MDP.from_gymnasium(lake, discount)
    report = policy.check(mdp, start, gamma_t=False)
    (soon_kept, soon_dropped), (kept, dropped) = (reached(mdp, start, n) for n in (early, late))
    return {
        "verdict": report.verdict,
        "bias": report.error,
        "cosine": report.details.cosine,
        "J at start": report.details.objective,
        "J with": kept,
        "J without": dropped,
        "early cost": 1 - soon_dropped / soon_kept,
        "final cost": 1 - dropped / kept,
    }


results = pd.DataFrame(
    {"policy": name, "discount": discount, **measure(start, discount)}
    for name, start in starts.items()
    for discount in discounts
).set_index(["policy", "discount"])

# %% [markdown]
# ## The answer
# `bias` is ‖update − ∇J‖/‖∇J‖, which counts length as well as direction, and `cosine` counts
# direction alone. A cost is the share of J lost, after 50 steps and at the end. It is negative
# where the update without γ^t got further.

# %%
print(results.to_string(float_format="{:.4g}".format))
if folder := os.environ.get("JAXCOND_OUT"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    results.to_csv(Path(folder) / "frozen_lake.csv")
