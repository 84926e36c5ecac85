"""The GPU backend: Triton kernels for 8-bit operands. Needs the extra `[cuda]`."""

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"multiplying GPU arrays needs {error.name}: install lowgemm's extra [cuda]"
    ) from error
