"""Products go by position. Where pandas would pair elements differently, by label, we refuse."""

from __future__ import annotations

from typing import Any


def has_labels(array: Any) -> bool:
    return isinstance(getattr(array, "axes", None), list)


def check_labels(what: str, **axes: tuple[Any, int]) -> None:
    """Each argument is an array, and the number of its axis that runs along `what`."""
    found = [
        (name, array.axes[axis])
        for name, (array, axis) in axes.items()
        if has_labels(array) and -axis <= len(array.axes)
    ]
    for name, labels in found[1:]:
        first, wanted = found[0]
        if len(labels) == len(wanted) > 1 and not labels.equals(wanted):
            raise ValueError(
                f"{first} and {name} have different labels along {what}, and lowgemm pairs "
                f"elements by position; align {name} with .reindex(), or pass .to_numpy() "
                "to ignore the labels"
            )
