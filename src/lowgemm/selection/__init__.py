"""Which kernel runs a problem: the registry and the one selection rule."""
