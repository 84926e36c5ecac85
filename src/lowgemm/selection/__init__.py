"""The one rule by which kernels are chosen."""
