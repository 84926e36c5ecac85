"""From sums to results, by the list of operations in a problem."""
