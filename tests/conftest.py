import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import matplotlib
import pytest
from matplotlib import pyplot

MEMORY_MAPS = Path("/proc/self/maps")
# The older code generator, with each program in one piece, compiles in about half the time.
QUICK_XLA_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_addoption(parser):
    parser.addoption(
        "--optimize",
        action="store_true",
        help="Let XLA optimise as it does for users. Programs compile slower and run faster.",
    )


def pytest_configure(config):
    # For the workers, which already have a core each.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Tracing makes millions of objects, and the collector would walk them again and again.
    gc.set_threshold(200_000, 100)
    matplotlib.use("agg")
    if not config.getoption("optimize"):
        _compile_without_optimizing()
    _share_compiled_programs(config)
    jax.config.update("jax_numpy_rank_promotion", "raise")


def _compile_without_optimizing():
    """In this process only, so that the commands which tests start run as they do for users."""
    jax.config.update("jax_disable_most_optimizations", True)
    # XLA aborts on a flag that it does not know, and newer versions lack the older code generator.
    if jax.__version_info__ < (0, 11):
        flags = f"{QUICK_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.devices()  # XLA reads its flags once, when it starts.


def _share_compiled_programs(config):
    """Among the workers, through a folder that lasts for this run."""
    if hasattr(config, "workerinput"):
        folder = config.workerinput["compiled"]
    else:
        temporary = tempfile.TemporaryDirectory(prefix="jaxcond-compiled-")
        config.add_cleanup(temporary.cleanup)
        folder = temporary.name
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["compiled"] = jax.config.jax_compilation_cache_dir


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        cases = item.get_closest_marker("slow_cases")
        if cases and item.callspec.id in cases.args:
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each holds memory maps, and past Linux's limit of 65,530 the compiler crashes.

    Below half of it they are kept, since the next module needs many of the same programs. What is
    kept is hidden from the collector until then.
    """
    yield
    if not MEMORY_MAPS.exists() or MEMORY_MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains the name of each program that XLA compiles during the test."""
    seen = []

    def listen(event, _duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
