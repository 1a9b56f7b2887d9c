"""What a check learns of a model's limit besides the kernels."""

from jaxcond._network.network import Network
from jaxcond.ntk._limit import analytic, model_reading


def missing_rule(model, x):
    return analytic.missing_rule(Network.of(model, None, None), x)


def off_law(model, x):
    return model_reading.read_model(Network.of(model, None, None), x).off_law
