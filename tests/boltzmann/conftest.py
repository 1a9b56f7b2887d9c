import itertools

import numpy as np
import pytest
import scipy.special


@pytest.fixture
def enumerate_states():
    """Every state of a model, its probability and log Z, with nothing from the package."""

    def run(model):
        if hasattr(model, "hidden_biases"):
            upper = np.pad(model.weights, ((0, model.hidden), (model.visible, 0)))
            biases = np.concatenate([model.visible_biases, model.hidden_biases])
        else:
            upper, biases = np.triu(model.weights), model.biases
        states = np.array(list(itertools.product((0.0, 1.0), repeat=len(biases))))
        scores = np.sum(states @ upper * states, axis=1) + states @ biases
        return states, scipy.special.softmax(scores), scipy.special.logsumexp(scores)

    return run
