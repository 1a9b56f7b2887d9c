class InputError(ValueError):
    """The error that jaxcond raises for bad input. It is a `ValueError`.

    Its message names the argument, or the place in a file, and says what to change. A command
    prints that message and exits with status 2.

    **Example:**

    ```python
    from jaxcond import InputError, mds

    try:
        mds.check([3, 4, -5], kind="distance")
    except InputError as error:
        print(error)  # `d[1, 2]` is -5, and a distance cannot be negative. Correct it.
    ```
    """
