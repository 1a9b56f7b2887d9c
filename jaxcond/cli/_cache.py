"""JAX's persistent compilation cache, which only the commands turn on."""

import os
import sys


def use_compilation_cache() -> None:
    """Through the environment, so that JAX need not be imported. The user's own settings win."""
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    import platformdirs

    folder = platformdirs.user_cache_path("jaxcond") / "compiled"
    try:
        # Whoever can write to it can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
