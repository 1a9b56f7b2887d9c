# %% [markdown]
# # At what width does the kernel's prediction break on digits?
#
# An MLP and a CNN, each with two hidden ReLU layers, learn whether scikit-learn's 8×8 digits are
# even. For the CNN, width is the number of channels. Each run is compared with the infinite-width
# prediction, and the fitted power laws give the width below which the error exceeds 5%.
#
# `JAXCOND_QUICK=1` runs a miniature, whose numbers mean little. `JAXCOND_OUT` names a folder in
# which to save the reports.

# %%
import os
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from sklearn.datasets import load_digits

from jaxcond import nn, ntk

QUICK = os.environ.get("JAXCOND_QUICK") == "1"
TOLERANCE = 0.05
examples, seeds, steps = (8, 3, 30) if QUICK else (128, 8, None)
mlp_widths = [8, 256] if QUICK else [32, 64, 128, 256, 512, 1024, 2048]
cnn_widths = [4, 64] if QUICK else [8, 16, 32, 64, 128, 256]

pixels, digits = load_digits(return_X_y=True)
pixels = (pixels - pixels.mean(axis=0)) / pixels.std()
chosen = np.random.default_rng(0).choice(len(pixels), examples, replace=False)
x, y = pixels[chosen], np.where(digits[chosen, None] % 2 == 0, 1.0, -1.0)


# %%
def mlp(width, key):
    return nn.MLP(64, 1, width, depth=2, activation="relu", key=key)


def cnn(width, key):
    first, second, last = jax.random.split(key, 3)
    return eqx.nn.Sequential(
        [
            nn.Conv(1, width, (3, 3), stride=2, key=first),
            nn.Activation("relu"),
            nn.Conv(width, width, (3, 3), stride=2, key=second),
            nn.Activation("relu"),
            nn.Flatten(),
            nn.Dense(4 * width, 1, key=last),
        ]
    )


settings = {"seeds": seeds, "steps": steps, "tolerance": TOLERANCE, "against": "infinite_width"}
reports = {
    "mlp": ntk.sweep(mlp, x, y, widths=mlp_widths, **settings),
    "cnn": ntk.sweep(cnn, x.reshape(-1, 1, 8, 8), y, widths=cnn_widths, **settings),
}

# %% [markdown]
# ## The answer
# Read each report's budget for the term that is largest. A width beyond those run is a forecast.

# %%
for name, report in reports.items():
    print(report)
    needed = report.details.width_for(TOLERANCE)
    if needed is None:
        print(f"{name}: no width is forecast to be enough.")
    else:
        basis = "a forecast" if needed.value > max(report.details.widths) else "within the sweep"
        print(
            f"{name}: breaks below width {needed.value:.0f} "
            f"(95% interval {needed.low:.0f} to {needed.high:.0f}; {basis})."
        )
    if folder := os.environ.get("JAXCOND_OUT"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        report.save(Path(folder) / f"digits_{name}.html")

# %%
reports["mlp"]  # a notebook shows the plots

# %%
reports["cnn"]
