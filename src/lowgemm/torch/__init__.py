"""Quantizing and compiling a PyTorch model, with no calibration data (extra `[torch]`)."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lowgemm.torch needs PyTorch: install lowgemm's extra [torch]"
    ) from error

from lowgemm.torch.compiling import compile
from lowgemm.torch.conv import QuantizedConv
from lowgemm.torch.convert import LayerReport, Report, quantize, report
from lowgemm.torch.explaining import Explanation, explain
from lowgemm.torch.linear import QuantizedLinear

__all__ = [
    "Explanation",
    "LayerReport",
    "QuantizedConv",
    "QuantizedLinear",
    "Report",
    "compile",
    "explain",
    "quantize",
    "report",
]
