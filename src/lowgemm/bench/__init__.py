"""`lowgemm bench`: our times beside those of installed peers, and beside the hardware's limits."""
