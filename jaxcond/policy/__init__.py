"""The policy gradient with and without γ^t, and a check for anyone's estimator."""

from . import examples
from ._check import check
from ._compare import compare
from ._compare_results import ComparisonDetails
from ._estimators import reinforce
from ._exact import exact_gradient, objective, values
from ._mdp import MDP
from ._policies import LinearPolicy, MLPPolicy, TabularPolicy
from ._results import CheckDetails
from ._rollout import Episodes, rollout
from ._simulator import Simulator
from ._train import PolicyRun, train

__all__ = [
    "MDP",
    "CheckDetails",
    "ComparisonDetails",
    "Episodes",
    "LinearPolicy",
    "MLPPolicy",
    "PolicyRun",
    "Simulator",
    "TabularPolicy",
    "check",
    "compare",
    "exact_gradient",
    "examples",
    "objective",
    "reinforce",
    "rollout",
    "train",
    "values",
]
