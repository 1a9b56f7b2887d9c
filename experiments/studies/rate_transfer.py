# %% [markdown]
# # Does a narrow transformer's best learning rate suit a wide one?
#
# Train a stock transformer with Adam on a grid of widths and rates, as it is and after
# `scaling.parameterize`. The two are the same at the narrowest width. Each step takes a new batch,
# and the rates are judged on held-out sequences.
#
# `JAXCOND_QUICK=1` runs a miniature. `JAXCOND_OUT` names a folder in which to save the reports.

# %%
import os
from pathlib import Path

import optax

from jaxcond import scaling
from jaxcond.scaling.examples import Transformer, sequences

QUICK = os.environ.get("JAXCOND_QUICK") == "1"
widths = [32, 64, 256] if QUICK else [32, 64, 128, 256]
rates = [2.0**-power for power in (range(3, 12) if QUICK else range(2, 13))]
steps, batch_size, seeds = 16, 16, 3

x, y = sequences(steps * batch_size)
x_test, y_test = sequences(128, seed=1)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


mended = scaling.parameterize(Transformer, x[0], base_width=widths[0])
setups = {
    "stock": (Transformer, lambda rate, width: optax.adam(rate)),
    "mended": (mended.model, lambda rate, width: mended.optimizer(optax.adam(rate), width)),
}

# %%
reports = {
    name: scaling.transfer(
        make_model,
        x,
        y,
        widths=widths,
        rates=rates,
        optimizer=optimizer,
        steps=steps,
        loss=cross_entropy,
        seeds=seeds,
        batch_size=batch_size,
        x_test=x_test,
        y_test=y_test,
    )
    for name, (make_model, optimizer) in setups.items()
}

# %% [markdown]
# ## The answer
# The exponent is p in best rate ∝ width^p, with its 95% interval.

# %%
for name, report in reports.items():
    print(f"The {name} transformer", report, sep="\n", end="\n\n")
    if folder := os.environ.get("JAXCOND_OUT"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        report.save(Path(folder) / f"rate_transfer_{name}.html")

# %%
reports["mended"]  # a notebook shows the plot
