class NoKernelError(LookupError):
    """No kernel qualifies for a problem. The message gives the reason for each."""

    __module__ = "lowgemm"
