"""The public functions: they turn arguments into a `Problem` and run its plan."""
