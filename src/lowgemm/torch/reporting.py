"""`report`: what quantizing did to each layer, and what it left in float."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from torch import nn

from lowgemm.torch import choosing
from lowgemm.torch.module import QuantizedLayer


class LayerReport(NamedTuple):
    name: str
    shape: tuple[int, int]  # (out, in)
    bits: int
    activation: str | None  # that the layer itself applies
    error: float  # relative to the float layer without its bias, on standard normal rows
    nbytes: int
    worst_error: float  # of any one output, relative to that output


class Report(tuple[LayerReport, ...]):
    """A row for each quantized layer. It prints as a table, and then says what is in float."""

    in_float: dict[str, float]  # shares of all the model's weights, by where they are

    def __str__(self) -> str:
        width = max((len(row.name) for row in self), default=5) + 2
        lines = [f"{'layer':{width}}{'out x in':>14}  bits   error  worst output  of float32"]
        for row in self:
            rows, depth = row.shape
            share = row.nbytes / max(4 * rows * depth, 1)
            error, worst = (
                "-" if math.isnan(x) else f"{x:.2%}" for x in (row.error, row.worst_error)
            )
            figures = f"{row.bits:4}  {error:>6}  {worst:>12}  {share:10.1%}"
            lines.append(f"{row.name:{width}}{f'{rows} x {depth}':>14}  {figures}")
        in_float = getattr(self, "in_float", {})
        lines.append(f"{sum(in_float.values()):.1%} of the weights are left in float")
        return "\n".join(lines + [f"{share:7.1%} in {place}" for place, share in in_float.items()])


def report(model: nn.Module) -> Report:
    """The errors that `quantize` measured for each layer, each one's size, and what is in float."""
    layers = {name: x for name, x in model.named_modules() if isinstance(x, QuantizedLayer)}
    rows = Report(
        LayerReport(
            name,
            (x.shape_of("weight")[0], math.prod(x.shape_of("weight")[1:])),
            x.layer.bits,
            x.layer.activation,
            x.error,
            x.layer.nbytes,
            x.worst_error,
        )
        for name, x in layers.items()
    )
    counts, adapters = Counter[str](), choosing.adapters_in(model)
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        place = "adapters" if owner in adapters else _place(owner, name, weight)
        counts[place] += weight.numel()
    quantized = {id(x.layer): math.prod(x.shape_of("weight")) for x in layers.values()}
    total = max(counts.total() + sum(quantized.values()), 1)
    rows.in_float = {place: count / total for place, count in counts.most_common()}
    return rows


def _place(owner: nn.Module, name: str, weight: nn.Parameter) -> str:
    if weight.ndim < 2 or name.endswith("bias"):
        return "biases and norms"
    if obstacle := choosing.obstacle(owner):
        return f"{obstacle} ({type(owner).__name__})"
    if isinstance(owner, nn.Embedding):
        return "embeddings (see embeddings=)"
    return "layers that were skipped, or added since"
