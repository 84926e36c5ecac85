"""The error for a sum that does not fit."""

from __future__ import annotations

from lowgemm.model.call import Call
from lowgemm.model.formats import I16, I32, I64, U64
from lowgemm.model.ranges import Range


def check(found: Range, call: Call, possible: Range | None = None) -> None:
    """Raise unless the sums that were `found` fit. `possible` bounds those not looked at."""
    if (format := call.must_fit) is None or found.fits(format):
        return
    reach = found.high if found.high > Range.of_format(format).high else found.low
    sums = possible if possible and possible.fits(I64) else found
    remedy = 'no integer type holds it, but overflow="wrap" gives its low bits'
    if wider := next(filter(sums.fits, (I16, I32, I64, U64)), None):
        remedy = f'pass dtype=np.{wider} to hold it, or overflow="wrap"'
    if call.output:
        cause = f"but this output stage takes {format}; without the stage,"
    else:
        cause = f"which does not fit {format};"
    raise OverflowError(f"the sum reaches {reach}, {cause} {remedy}")
