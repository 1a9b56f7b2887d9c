class InputError(ValueError):
    """Bad input. The message names the argument, or the place in a file, and the remedy."""
