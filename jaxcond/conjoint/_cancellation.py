"""The two necessary conditions, each with its number of violations and one witness."""

import numpy as np

from ._order import AbstractOrder, Certificate


def independence(order: AbstractOrder) -> tuple[int, Certificate | None]:
    """The pairs of rows, and of columns, whose order depends on where they are compared."""
    total, witness = 0, None
    for pattern, step in (("apbp->abp", 1), ("papb->abp", -1)):
        below, at_most = np.einsum(pattern, order.below), np.einsum(pattern, order.at_most)
        crossed = below.any(2) & at_most.any(2).T
        total += int((crossed | crossed.T).sum()) // 2
        if witness is None and crossed.any():
            a, b = np.argwhere(crossed)[0].tolist()
            p, q = int(below[a, b].argmax()), int(at_most[b, a].argmax())
            witness = [((a, p)[::step], (b, p)[::step], 1), ((b, q)[::step], (a, q)[::step], 1)]
    return total, witness  # pyright: ignore[reportReturnType]


def double_cancellation(order: AbstractOrder) -> tuple[int, Certificate | None]:
    """The cases of (a,q) ≤ (b,p) and (b,r) ≤ (c,q) but (c,p) < (a,r), in all 3×3 subtables."""
    rows, columns = order.shape
    if min(rows, columns) < 3:
        return 0, None
    apart = ~np.eye(rows, dtype=bool)[:, None, :, None] & ~np.eye(columns, dtype=bool)[:, None]
    # premise[a, p, b, q] is (a,q) ≤ (b,p), so that a matrix product chains two of them.
    premise = np.ascontiguousarray((order.at_most & apart).transpose(0, 3, 2, 1), np.float32)
    denial = (order.below & apart).transpose(2, 1, 0, 3)
    flat, total, witness = premise.reshape(rows * columns, -1), 0, None
    for a in range(rows):
        cases = (premise[a].reshape(columns, -1) @ flat).reshape(denial[a].shape) * denial[a]
        total += int(cases.sum(dtype=np.float64))
        if witness is None and total:
            p, c, r = np.argwhere(cases)[0].tolist()
            b, q = np.argwhere(premise[a, p] * premise[:, :, c, r])[0].tolist()
            witness = [((a, q), (b, p), 1), ((b, r), (c, q), 1), ((c, p), (a, r), 1)]
    return total, witness
