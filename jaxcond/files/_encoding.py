"""From a column's values to a network's numbers: which are labels, and their one-hot form."""

import unicodedata
from collections import Counter

import numpy as np
from jaxtyping import Float, Shaped

from .._device.memory import require_memory
from ._numbers import is_absent, is_number, is_word
from ._source import Fault, listed, shown

_MOST_NUMBERED_CLASSES = 20

Label = str | int | float


def require_values(values: Shaped[np.ndarray, " rows"], fault: Fault) -> None:
    text = values.dtype.kind in "OU"
    bad = np.array([is_absent(cell) for cell in values]) if text else ~np.isfinite(values)
    if bad.any():
        row, count = int(bad.argmax()), int(bad.sum())
        problem = "is missing" if text or np.isnan(values[row]) else "is not finite"
        others = f" ({count} such values in all)" if count > 1 else ""
        raise fault(row, f"{problem}{others}. Fill it in, or remove the example or the column.")


def refuse_words_among_numbers(
    values: Shaped[np.ndarray, " rows"], fault: Fault, remedy: str
) -> None:
    """Refuse numbers with a typo. Levels such as 2, 3 and `5more` pass, and so do mixed codes."""
    cells = values.tolist()
    times = Counter(cells)
    numbers = [cell for cell in times if is_number(cell)]
    words = [cell for cell in times if is_word(cell)]
    count, word_count = sum(times[c] for c in numbers), sum(times[c] for c in words)
    if not words or (count < word_count and len(numbers) <= max(10, len(times) / 2)):
        return
    are_common = all(times[word] >= max(3, len(cells) / 50) for word in words)
    are_levels = are_common and len(numbers) <= 10 and 2 * len(numbers) <= count
    are_codes = len(words) > max(10, len(times) / 10)
    if not (are_levels or are_codes):
        problem = f"is not a number, unlike {count} others there. Correct it{remedy}."
        raise fault(cells.index(words[0]), problem)


def refuse_two_spellings(values: Shaped[np.ndarray, " rows"], fault: Fault, remedy: str) -> None:
    """Refuse `cat` beside `Cat` or `cat.`."""
    cells = values.tolist()
    spellings: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        plain = unicodedata.normalize("NFKC", cell).casefold().removesuffix(".")
        # Single letters in two cases are the classes of handwriting data.
        if len(cell) > 1 and (first := spellings.setdefault(plain, cell)) != cell:
            raise fault(
                cells.index(cell),
                f"differs from {shown(first)} only in letter case, width or a final period. "
                f"Spell them alike{remedy}.",
            )


def one_hot(
    values: Shaped[np.ndarray, " rows"], name: str
) -> tuple[Float[np.ndarray, "rows levels"], tuple[Label, ...]]:
    levels, codes = np.unique(values, return_inverse=True)
    require_memory(
        8 * len(values) * len(levels),
        f"One-hot encoding the {len(levels):,} values of {shown(name)}",
        "Use fewer classes, or read numbers with `--no-classes`.",
        on_host=True,
    )
    encoded = np.zeros((len(values), len(levels)))
    encoded[np.arange(len(values)), codes] = 1
    labels = (int(v) if isinstance(v, float) and v.is_integer() else v for v in levels.tolist())
    return encoded, tuple(labels)


def encode_target(
    values: Shaped[np.ndarray, " rows"], name: str, classes: bool | None, fault: Fault
) -> tuple[Float[np.ndarray, "rows outputs"], tuple[Label, ...] | None, str]:
    """One target as numbers or one-hot classes, its labels, and a note that says which."""
    require_values(values, fault)
    distinct = np.unique(values)
    text = values.dtype.kind in "OU"
    if text and not classes:
        remedy = ", or pass `--classes` if these are labels"
        refuse_words_among_numbers(values, fault, remedy)
        refuse_two_spellings(values, fault, remedy)
        if classes is False:
            raise fault(0, "is not a number. `--no-classes` and several targets need numbers.")
        if looks_unique(distinct, len(values)):
            raise fault(
                0,
                f"is text, and {len(distinct)} different values in {len(values)} rows do not look "
                "like classes. Write plain numbers, or pass `--classes` if these are labels.",
            )
    if classes is None:
        classes = text or _few_whole_numbers(distinct, len(values))
    if not classes:
        note = f"Read the target {shown(name)} as numbers (`--classes` reads class labels)."
        return values.astype(float)[:, None], None, note
    encoded, labels = one_hot(values, name)
    option = "" if text else " (`--no-classes` reads numbers)"
    note = f"Read the target {shown(name)} as {len(labels)} classes, one-hot: {listed(labels)}"
    return encoded, labels, f"{note}{option}."


def looks_unique(distinct: Shaped[np.ndarray, " levels"], rows: int) -> bool:
    """Whether text repeats too little to be categories, as names, dates and `12 kg` do."""
    return 2 * len(distinct) > rows and (
        len(distinct) > 10 or all(cell[:1].isdigit() for cell in distinct)
    )


def _few_whole_numbers(distinct: Shaped[np.ndarray, " levels"], rows: int) -> bool:
    if len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any():
        return False
    # In a short file even digits hardly repeat.
    return 2 * len(distinct) <= rows or bool(distinct[0] >= -1 and distinct[-1] <= 9)
