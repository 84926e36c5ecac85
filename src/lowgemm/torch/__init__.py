"""Quantizing a PyTorch model's linear layers, with no calibration data (extra `[torch]`)."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lowgemm.torch needs PyTorch: install lowgemm's extra [torch]"
    ) from error

from lowgemm.torch.convert import LayerReport, Report, quantize, report
from lowgemm.torch.module import QuantizedLinear

__all__ = ["LayerReport", "QuantizedLinear", "Report", "quantize", "report"]
