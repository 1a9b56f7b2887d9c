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


def test_several_subjects_as_files_or_a_stack(command):
    noise = np.random.default_rng(0).normal(0, 0.01, (6, 6))
    stack = np.stack([squareform(d) for d in [1, 1, 1, 2, 2, 2] + noise])
    for number, d in enumerate(stack):
        pd.DataFrame(d, [*"abcd"], [*"abcd"]).to_csv(f"{number}.csv")
    np.save("stack.npy", stack)
    np.save("alike.npy", 1 - stack**2 / 5)
    np.savez("each.npz", *stack, labels=[*"abcd"])
    files = " ".join(f"{number}.csv" for number in range(6))
    for source in (files, "stack.npy", "each.npz"):
        report = command(f"mds {source} --kind distance --json").report
        assert report["failed"] == ["euclidean"] and len(report["details"]["subjects"]) == 6
        np.testing.assert_allclose(report["details"]["eigenvalues"], [2, 2, 0, -0.25], atol=0.03)
    assert command("mds alike.npy --kind similarity --json").report["verdict"] == "breaks"
    line = "mds each.npz --kind distance --ignore a --strict --out map.html --coordinates map.csv"
    assert command(line).status == 0 and [*pd.read_csv("map.csv").label] == [*"bcd"]
    Path("text.npz").write_text("1,2")
    for line, message in (
        (f"{files} --coordinates 3.csv", "overwrite"),
        (f"{files} 0.csv", "twice"),
        ("0.csv 1.csv", "3 or more"),
        ("stack.npy --correction lingoes", "Leave it out"),
        ("text.npz", "not an .npz"),
    ):
        assert message in command(f"mds {line} --kind distance").err
