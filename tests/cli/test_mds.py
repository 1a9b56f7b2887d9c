from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform


def test_the_built_in_ring_is_not_euclidean(command):
    outcome = command("mds --json --strict")
    assert (outcome.status, outcome.report["failed"][0]) == (1, "euclidean")
    assert "Both readings" in command("mds --kind similarity").out


def test_labels_stay_text_everywhere(command):
    labels = ["434", ".", "-", "NA", "<b>", "[red]", "=1+1", r"$\x$"]
    d = pdist(np.random.default_rng(0).normal(size=(8, 2)))
    pd.DataFrame(squareform(d), labels, labels).to_csv("d.csv")
    assert command("mds d.csv").status == 2
    assert command("mds d.csv --kind distance --coordinates d.csv").status == 2
    outcome = command("mds d.csv --kind distance --strict --out map.html --coordinates map.csv")
    assert outcome.status == 0 and all(f"  {label} " in outcome.out for label in labels)
    assert "&lt;b&gt;" in Path("map.html").read_text("utf-8")
    saved = pd.read_csv("map.csv", index_col=0, keep_default_na=False)
    assert [*saved.index] == [label if label == "NA" else f"'{label}" for label in labels]
    np.testing.assert_allclose(pdist(saved), d)
