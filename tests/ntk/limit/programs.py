"""Hand-written models: those that have a limit by the rules, and those that do not.

Units lie along the last axis, except in stock layers. A readout that flattens its features sees
only each position's own kernel, so most programs end in `mixed`, which shows the rest.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import gelu, relu, sigmoid, silu, softmax

_RANDOM = np.random.default_rng(0)


def _examples(*shape):
    """Examples and positions differ in scale and are correlated, so a misplaced one shows."""
    shared, own = _RANDOM.normal(size=shape), _RANDOM.normal(size=(3, *shape))
    by_position = np.linspace(0.4, 1.5, math.prod(shape[:-1]) + 2)[1:-1].reshape(*shape[:-1], 1)
    by_example = np.reshape([0.7, 1.0, 1.3], (3, *[1] * len(shape)))
    return (0.7 * (shared + own + 0.3) * by_position * by_example).astype(np.float32)


VECTORS, SCALARS, LINES, IMAGES = _examples(5), _examples(1), _examples(5, 3), _examples(3, 4, 2)
TOKENS = np.array([[0, 1, 2, 1, 6], [0, 2, 2, 5, 3], [4, 1, 0, 0, 6]])
MASKS = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 1, 1, 0]], bool)
# Directed and weighted, so that a transposed adjacency shows.
GRAPHS = ((_RANDOM.random((3, 5, 5)) < 0.4) * _RANDOM.uniform(0.3, 1, (3, 5, 5))).astype("f4")
SENDERS, RECEIVERS = np.array([0, 0, 1, 2, 4, 4, 3]), np.array([1, 2, 2, 0, 2, 3, 3])
EDGES = _RANDOM.integers(5, size=(3, 2, 7))
KEYS = jax.random.split(jax.random.key(0), 3)


class Program(NamedTuple):
    body: Callable
    x: Any
    # For a refusal: the message names one of these operations.
    names: tuple[str, ...] = ()

    def lines(self):
        """The lines that a refusal may point to: those marked in the body, or else any of it."""
        source, first = inspect.getsourcelines(self.body)
        marked = [first + index for index, line in enumerate(source) if "# refused" in line]
        return marked or list(range(first, first + len(source)))


READ: dict[str, Program] = {}
REFUSED: dict[str, Program] = {}
# These have a limit, which the rules need not cover. A careless rule gets each of them wrong.
RIGHT_OR_REFUSED: dict[str, Program] = {}


def among(programs, x, *names):
    def add(body):
        programs[body.__name__] = Program(body, x, names)
        return body

    return add


def mixed(h):
    """A sum over positions with unequal weights of both signs."""
    h = h.reshape(-1, h.shape[-1])
    return np.cos(0.9 * np.arange(len(h), dtype=np.float32) + 0.3) @ h


def convolve(net, h, window=2, *, groups=1, stride=1, padding="SAME", **dilations):
    weights = net.normal(window, h.shape[-1] // groups, net.width)
    sums = lax.conv_general_dilated(
        h[None],
        weights,
        (stride,),
        padding,
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=groups,
        **dilations,
    )
    return sums[0] / math.sqrt(weights[..., 0].size)


def standardise(h):
    centred = h - h.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def layer_norm(net, h):
    gain, shift = net.take(lambda: jnp.ones(net.width)), net.take(lambda: jnp.zeros(net.width))
    return gain * standardise(h) + shift


def drop(key, h, keep=0.6):
    return jnp.where(jax.random.bernoulli(key, keep, h.shape), h / keep, 0)


# Dense layers and their laws.


@among(READ, VECTORS)
def raw_arrays(net, x):
    return jnp.tanh(net.dense(relu(net.dense(x))))


@among(READ, VECTORS)
def stock_mlp(net, x):
    return net.layer(eqx.nn.MLP, 5, net.width, net.width, 1, final_activation=gelu)(3 * x)


@among(READ, VECTORS)
def he_weights_in_a_stock_layer(net, x):
    def he_linear(inputs, key):
        layer = eqx.nn.Linear(inputs, net.width, use_bias=False, key=key)
        weights = net.noise(layer.weight.shape) * math.sqrt(2 / inputs)
        return eqx.tree_at(lambda layer: layer.weight, layer, weights)

    return relu(net.layer(he_linear, net.width)(relu(net.layer(he_linear, 5)(x))))


@among(READ, SCALARS)
def random_signs_on_one_input(net, x):
    return jnp.tanh(2 * x @ net.normal(1, net.width, through=jnp.sign))


@among(READ, VECTORS)
def a_run_of_elementwise_operations(net, x):
    h = net.dense(x)
    return jnp.where(h > 0.3, h * sigmoid(2 * h), 0.3 * sigmoid(0.6) + jnp.sin(h - 0.3)) - 0.5


@among(READ, VECTORS)
def exponential(net, x):
    return jnp.exp(0.4 * net.dense(x))


@among(READ, VECTORS)
def scan_over_stacked_layers(net, x):
    def layer(h, weights):
        return h + jnp.tanh(h) @ weights / math.sqrt(net.width), None

    return relu(lax.scan(layer, net.dense(x), net.normal(2, net.width, net.width))[0])


# Linear maps of the positions.


@among(READ, IMAGES)
def overlapping_sum_pooling(net, x):
    pooled = lax.reduce_window(relu(net.dense(x)), 0.0, lax.add, (2, 3, 1), (1, 1, 1), "VALID")
    return mixed(jnp.tanh(net.dense(pooled / 3)))


@among(READ, LINES)
def padded_pooling_that_counts_its_entries(net, x):
    def window_sums(h):
        return lax.reduce_window(h, 0.0, lax.add, (3, 1), (2, 1), "SAME")

    return mixed(relu(window_sums(net.dense(x)) / window_sums(jnp.ones((5, 1)))))


@among(READ, IMAGES)
def pooling_by_reshaping_and_global_pooling(net, x):
    pooled = relu(net.dense(x)).reshape(3, 2, 2, -1).mean(2)
    return relu(net.dense(pooled)).mean((0, 1))


@among(READ, LINES)
def stock_convolution_and_pooling(net, x):
    h = relu(net.layer(eqx.nn.Conv1d, 3, net.width, 3, padding=1, padding_mode="REFLECT")(x.T))
    return mixed(eqx.nn.AdaptiveAvgPool1d(2)(eqx.nn.AvgPool1d(3, 1, padding=1)(h)).T)


@among(READ, LINES)
def strided_and_dilated_convolution(net, x):
    h = relu(convolve(net, x, 3, padding=[(2, 1)]))
    return mixed(relu(convolve(net, h, stride=2, padding=[(1, 0)], rhs_dilation=(2,))))


@among(READ, LINES)
def transposed_convolution(net, x):
    weights = net.normal(3, net.width, net.width) / math.sqrt(net.width)
    return mixed(relu(lax.conv_transpose(relu(net.dense(x[:3]))[None], weights, (2,), "VALID")[0]))


@among(READ, IMAGES)
def stock_transposed_convolution(net, x):
    layer = net.layer(eqx.nn.ConvTranspose2d, 2, net.width, (2, 3), stride=(1, 2), padding=1)
    return mixed(relu(layer(3 * x.transpose(2, 0, 1))).transpose(1, 2, 0))


@among(READ, LINES)
def local_convolution(net, x):
    weights = net.normal(4, 2 * 3, net.width) / math.sqrt(6)
    layout = ("NWC", "WIO", "NWC")
    h = lax.conv_general_dilated_local(x[None], weights, (1,), "VALID", (2,), None, None, layout)
    return mixed(relu(h[0]))


@among(READ, LINES)
def local_weights_by_einsum(net, x):
    weights = net.normal(3, net.width, net.width) / math.sqrt(net.width)
    return mixed(relu(jnp.einsum("pi,pio->po", relu(net.dense(x[2:])), weights)))


@among(READ, LINES)
def grouped_convolution(net, x):
    return mixed(relu(convolve(net, relu(net.dense(x)), groups=2)))


@among(READ, LINES)
def depthwise_convolution(net, x):
    return mixed(relu(net.dense(convolve(net, relu(net.dense(x)), 3, groups=net.width))))


@among(READ, IMAGES)
def resizing(net, x):
    h = relu(jax.image.resize(net.dense(x), (4, 3, net.width), "bilinear"))
    return mixed(jax.image.resize(h, (2, 5, net.width), "nearest"))


@among(READ, LINES)
def slicing_and_indexing(net, x):
    h = relu(jnp.pad(net.dense(x)[::-2], ((1, 0), (0, 0))) + 0.2)
    return mixed(jnp.concatenate([jnp.roll(h, 1, 0)[np.array([3, 0, 0])], h[1:].cumsum(0)]))


@among(READ, (LINES, np.array([4, 0, 2])))
def indexing_by_example(net, x):
    line, position = x
    return relu(net.dense(line))[position]


@among(READ, LINES)
def flattening_between_layers(net, x):
    return jnp.tanh(net.dense(relu(net.dense(x[1:4])).ravel()))


@among(READ, LINES)
def fixed_graph(net, x):
    return mixed(relu(net.dense(GRAPHS[0] @ relu(GRAPHS[1] @ net.dense(x)))))


@among(READ, {"nodes": LINES, "adjacency": GRAPHS})
def graph_of_each_example(net, x):
    adjacency = x["adjacency"] + jnp.eye(5)
    adjacency /= adjacency.sum(1, keepdims=True)
    return mixed(relu(adjacency @ net.dense(relu(net.dense(x["nodes"])))))


@among(READ, LINES)
def segment_sums(net, x):
    messages = relu(net.dense(x))[SENDERS]
    return mixed(relu(net.dense(jax.ops.segment_sum(messages, RECEIVERS, 5))))


@among(READ, (LINES, EDGES))
def segment_sums_over_each_examples_edges(net, x):
    nodes, (senders, receivers) = x
    return mixed(relu(jax.ops.segment_sum(net.dense(nodes)[senders], receivers, 5)))


@among(READ, (LINES, MASKS))
def masks(net, x):
    line, mask = x
    h = sigmoid(2 * net.dense(line) * mask[:, None])
    return jnp.where(mask[:, None], relu(net.dense(h)), 0).sum(0) / mask.sum()


# Branches.


@among(READ, VECTORS)
def sum_of_branches(net, x):
    h = net.dense(x)
    return jnp.tanh(h - 0.7 * net.dense(relu(h)) + net.dense(x))


@among(READ, VECTORS)
def sum_of_an_activation_and_a_gaussian(net, x):
    h = relu(net.dense(x))
    return h + net.dense(h)


@among(READ, VECTORS)
def concatenation_of_unequal_branches(net, x):
    branches = [3 * relu(net.dense(x, net.width // 2)), jnp.tanh(net.dense(x))]
    return relu(net.dense(jnp.concatenate(branches)))


@among(READ, LINES)
def product_of_branches(net, x):
    return mixed(silu(net.dense(x)) * net.dense(x))


@among(READ, VECTORS)
def gated_unit_by_splitting(net, x):
    value, gate = jnp.split(net.dense(x, 2 * net.width), 2)
    return jnp.tanh(net.dense(value * sigmoid(2 * gate)))


@among(READ, LINES)
def dropout_with_one_key(net, x):
    return mixed(drop(net.take(net.next_key), relu(net.dense(x))))


@among(READ, (VECTORS, KEYS))
def dropout_with_a_key_per_example(net, x):
    vector, key = x
    return relu(net.dense(eqx.nn.Dropout(0.4)(relu(net.dense(vector)), key=key)))


@among(READ, (LINES, LINES[::-1, ::-1]))
def same_weights_on_two_inputs(net, x):
    weights = net.normal(3, net.width)
    return mixed(relu(x[0] @ weights - 0.6 * x[1] @ weights))


@among(READ, VECTORS)
def same_hidden_weights_on_two_inputs(net, x):
    h, weights = net.dense(x), net.normal(net.width, net.width) / math.sqrt(net.width)
    return relu(relu(h) @ weights + jnp.tanh(h) @ weights)


# Tokens.


@among(READ, TOKENS)
def embedding_with_learned_positions(net, x):
    return mixed(relu(net.normal(7, net.width)[x] + 0.7 * net.normal(5, net.width)))


@among(READ, TOKENS)
def stock_embedding(net, x):
    return mixed(jnp.tanh(jax.vmap(net.layer(eqx.nn.Embedding, 7, net.width))(x)))


# Means over the units.


@among(READ, LINES)
def layer_norm_before_weights(net, x):
    return mixed(relu(net.dense(layer_norm(net, net.dense(x)))))


@among(READ, VECTORS)
def layer_norm_before_an_activation(net, x):
    return jnp.tanh(2 * layer_norm(net, net.dense(x)))


@among(READ, VECTORS)
def layer_norm_after_relu(net, x):
    return relu(net.dense(net.take(lambda: eqx.nn.LayerNorm(net.width))(relu(net.dense(x)))))


@among(READ, VECTORS)
def rms_norm_before_weights(net, x):
    return relu(net.dense(net.take(lambda: eqx.nn.RMSNorm(net.width))(relu(net.dense(x)))))


@among(READ, LINES)
def rms_norm_before_an_activation(net, x):
    norm = net.take(lambda: eqx.nn.RMSNorm(net.width, use_bias=False))
    return mixed(gelu(jax.vmap(norm)(net.dense(x))))


@among(READ, LINES)
def group_norm_before_weights(net, x):
    norm = net.take(lambda: eqx.nn.GroupNorm(2, net.width))
    return mixed(net.dense(norm(relu(net.dense(x)).T).T))


@among(READ, LINES)
def group_norm_before_an_activation(net, x):
    return mixed(relu(net.take(lambda: eqx.nn.GroupNorm(2, net.width))(net.dense(x).T)).T)


# Separate queries and keys have logits of 0 in the limit. Shared ones attend to what is alike.


@among(READ, LINES)
def attention_with_separate_weights(net, x):
    h = relu(net.dense(x))
    queries, keys, values = net.dense(h), net.dense(h), net.dense(h)
    return relu(softmax(queries @ keys.T / net.width) @ values).mean(0)


@among(READ, LINES)
def attention_with_shared_weights(net, x):
    h = standardise(net.dense(x))
    queries = net.dense(h)
    return mixed(relu(softmax(queries @ queries.T / net.width) @ net.dense(h)))


@among(READ, LINES)
def causal_attention_with_several_heads(net, x):
    h = standardise(net.dense(x))
    queries, values = net.dense(h).reshape(5, 2, -1), net.dense(h).reshape(5, 2, -1)
    logits = jnp.einsum("phd,qhd->hpq", queries, queries) / queries.shape[-1]
    weights = softmax(jnp.where(np.tri(5, dtype=bool), logits, -jnp.inf))
    return mixed(jnp.einsum("hpq,qhd->phd", weights, values).reshape(5, -1))


@among(READ, TOKENS)
def transformer_block(net, x):
    h = net.normal(7, net.width)[x] + net.normal(5, net.width)
    normed = layer_norm(net, h)
    queries = net.dense(normed)
    h += softmax(queries @ queries.T / net.width) @ net.dense(normed)
    h += net.dense(gelu(net.dense(layer_norm(net, h))))
    return layer_norm(net, h).mean(0)


@among(READ, LINES)
def a_step_beside_its_own_input(net, x):
    h = net.dense(x)
    return mixed(jnp.sign(h) + h[::-1])


# No rule, or no limit.


@among(REFUSED, VECTORS, "sort")
def k_winners_take_all(net, x):
    h = net.dense(x)
    return jnp.where(h >= jnp.sort(h)[-16], h, 0)  # refused


@among(REFUSED, VECTORS, "top_k")
def top_k(net, x):
    h = net.dense(x)
    return relu(h - lax.top_k(h, 16)[0][-1])  # refused


@among(REFUSED, LINES, "max")
def max_pooling(net, x):
    return lax.reduce_window(net.dense(x), -jnp.inf, lax.max, (2, 1), (2, 1), "VALID")  # refused


@among(REFUSED, LINES, "max")
def global_max_pooling(net, x):
    return net.dense(x).max(0)  # refused


@among(REFUSED, VECTORS, "max")
def scaling_by_the_largest_unit(net, x):
    h = net.dense(x)
    return h / jnp.abs(h).max()  # refused


@among(REFUSED, VECTORS, "scatter")
def first_units_only(net, x):
    return relu(net.dense(x)).at[32:].set(0)  # refused


@among(REFUSED, VECTORS, "mul", "tanh")
def a_scale_for_each_unit(net, x):
    return jnp.tanh(net.dense(x) * jnp.linspace(0, 3, net.width))  # refused


@among(REFUSED, VECTORS, "cumsum")
def running_sum_over_units(net, x):
    return jnp.tanh(jnp.cumsum(net.dense(x)))  # refused


@among(REFUSED, VECTORS, "sum", "norm", "sqrt", "max", "div")
def norm_clipping(net, x):
    h = net.dense(x)
    return h / jnp.maximum(1, jnp.linalg.norm(h) / 10)  # refused


@among(REFUSED, VECTORS, "sum", "tanh", "mul")
def a_gate_that_stays_random(net, x):
    h = net.dense(x)
    return relu(h) * jnp.tanh(h.sum() / math.sqrt(net.width))  # refused


@among(REFUSED, LINES, "dot_general", "matmul", "softmax", "max", "exp", "div")
def attention_with_logits_over_the_root_of_the_width(net, x):
    h = relu(net.dense(x))
    queries, keys, values = net.dense(h), net.dense(h), net.dense(h)
    return softmax(queries @ keys.T / math.sqrt(net.width)) @ values  # refused


@among(REFUSED, VECTORS, "while")
def a_loop_until_convergence(net, x):
    h = net.dense(x)
    return lax.while_loop(lambda h: jnp.mean(h**2) > 0.1, jnp.tanh, h)  # refused


@among(REFUSED, VECTORS, "dot_general", "matmul")
def identity_weights(net, x):
    h = relu(net.dense(x))
    return jnp.tanh(h @ net.take(lambda: jnp.eye(net.width)))  # refused


@among(REFUSED, VECTORS, "dot_general", "matmul")
def weights_with_a_mean(net, x):
    h, weights = relu(net.dense(x)), net.normal(net.width, net.width, through=jnp.abs)
    return jnp.tanh(h @ weights / net.width)  # refused


@among(RIGHT_OR_REFUSED, LINES)
def recurrent_network(net, x):
    weights = 1.5 * net.normal(net.width, net.width) / math.sqrt(net.width)

    def step(h, drive):
        return jnp.tanh(h @ weights + 0.3 * drive), None

    return lax.scan(step, jnp.zeros(net.width), net.dense(x[np.array([3, 3, 3])]))[0]


@among(RIGHT_OR_REFUSED, VECTORS)
def one_layer_applied_twice(net, x):
    weights = net.normal(net.width, net.width) / math.sqrt(net.width)
    return relu(relu(relu(net.dense(x)) @ weights) @ weights)


@among(RIGHT_OR_REFUSED, VECTORS)
def weights_and_their_transpose(net, x):
    weights = net.normal(net.width, net.width) / math.sqrt(net.width)
    return jnp.tanh(net.dense(x) @ weights) @ weights.T


@among(RIGHT_OR_REFUSED, VECTORS)
def two_arrays_from_one_key(net, x):
    first = net.normal(5, net.width)
    second = net.take(lambda: first + 0)
    return relu(x @ first + x @ second)


@among(RIGHT_OR_REFUSED, VECTORS)
def sum_of_branches_with_means(net, x):
    return relu(net.dense(x)) + sigmoid(net.dense(x))


@among(RIGHT_OR_REFUSED, LINES)
def product_of_dependent_branches(net, x):
    h = net.dense(x)
    return mixed(jnp.tanh(h) * h[::-1])


@among(RIGHT_OR_REFUSED, VECTORS)
def dependent_branches_that_meet_again(net, x):
    first, second = net.dense(x), net.dense(x)
    return relu(first + second) * jnp.tanh(first)


@among(RIGHT_OR_REFUSED, LINES)
def activation_of_pooled_activations(net, x):
    return relu(mixed(relu(net.dense(x))))


@among(RIGHT_OR_REFUSED, VECTORS)
def activation_of_a_product(net, x):
    return jnp.tanh(3 * net.dense(x) * net.dense(x))


@among(RIGHT_OR_REFUSED, VECTORS)
def activation_after_a_residual_sum(net, x):
    h = relu(net.dense(x))
    return relu(2 * h + 0.5 * net.dense(h) - 1)


@among(RIGHT_OR_REFUSED, VECTORS)
def activation_after_dropout(net, x):
    return jnp.tanh(drop(net.take(net.next_key), net.dense(x), keep=0.3))


@among(RIGHT_OR_REFUSED, LINES)
def activation_after_a_depthwise_convolution(net, x):
    return mixed(jnp.tanh(3 * convolve(net, net.dense(x), groups=net.width)))


@among(RIGHT_OR_REFUSED, VECTORS)
def activation_of_unlike_units(net, x):
    return jnp.tanh(jnp.concatenate([3 * net.dense(x), 0.2 * net.dense(x)]))


@among(RIGHT_OR_REFUSED, VECTORS)
def maxout(net, x):
    return jnp.maximum(net.dense(x), net.dense(x))


@among(RIGHT_OR_REFUSED, VECTORS)
def units_added_to_their_neighbours(net, x):
    h = net.dense(x)
    return relu(h + jnp.roll(h, 1))


@among(RIGHT_OR_REFUSED, LINES)
def normalising_over_positions(net, x):
    return mixed(relu(standardise(net.dense(x).T).T))


@among(RIGHT_OR_REFUSED, VECTORS)
def a_branch_without_gradients(net, x):
    h = net.dense(x)
    return lax.stop_gradient(net.dense(relu(h))) + 0.5 * h


@among(RIGHT_OR_REFUSED, VECTORS)
def a_custom_derivative(net, x):
    @jax.custom_jvp
    def steep_tanh(h):
        return jnp.tanh(h)

    steep_tanh.defjvps(lambda tangent, _, h: 2 * tangent)
    return steep_tanh(net.dense(x))
