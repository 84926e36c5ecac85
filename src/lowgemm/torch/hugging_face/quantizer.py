"""The quantizer that transformers calls from `from_pretrained`.

Its loader matches names, ties weights and reports on them as usual. For each weight that becomes a
layer it gets a *stub*, a parameter of the right shape with no memory. Modules are replaced last.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowgemm.api.conditioning import check_bits
from lowgemm.torch import choosing, convert, stored
from lowgemm.torch.hugging_face import saved
from lowgemm.torch.module import QuantizedLayer
from lowgemm.torch.releasing import give_back_memory
from lowgemm.torch.workers import Workers


@register_quantization_config(stored.METHOD)
class Config(QuantizationConfigMixin):
    """`from_pretrained(name, quantization_config=Config())` quantizes each layer as it is read.

    The arguments are as for `quantize`, but `skip` takes only names and patterns.
    """

    __module__ = "lowgemm.torch"

    def __init__(
        self,
        bits: int = 8,
        *,
        group: int | None = None,
        skip: Iterable[str] | str = (),
        embeddings: bool | None = None,
    ) -> None:
        self.quant_method, self.version = stored.METHOD, stored.VERSION  # type: ignore[assignment]
        self.bits, self.group, self.embeddings = check_bits(bits, group), group, embeddings
        self.skip = choosing.as_list(skip)
        if not all(isinstance(x, str) for x in self.skip):
            raise TypeError("skip must have names or patterns, as the modules do not exist yet")

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {name: x for name, x in config_dict.items() if name != "quant_method"}
        if (version := settings.pop("version", stored.VERSION)) != stored.VERSION:
            raise ValueError(
                f"the model is stored in version {version}, but this lowgemm reads "
                f"{stored.VERSION}; upgrade lowgemm"
            )
        return super().from_dict(settings, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]


def _stub(like: Tensor, layer: Any = None) -> nn.Parameter:
    stub = nn.Parameter(torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape))
    vars(stub).update(layer=layer, _is_hf_initialized=True)
    return stub


class _Restoring:
    """The weights that are markers become the layers that those name."""

    def __init__(self, model: Any, files: list[str] | None) -> None:
        self._model, self._layers = model, saved.layers_in(files or [])
        self.wanted = {
            f"{path}.{name}"
            for path, module in model.named_modules(remove_duplicate=False)
            for name in choosing.weights_of(module)
        }
        # The loader would report our other arrays as keys that the model has no place for.
        stacks = {x.split(".", 1)[-1] + ".weight" for x in self.wanted if x.endswith("_proj")}
        ignored = rf"\.({'|'.join(map(re.escape, (*saved.ARRAYS, *stacks)))})$"
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            ignored,
        }

    def take(self, name: str, value: Tensor) -> Tensor:
        if not (marker := stored.marker_in(value)):
            return value
        if not (layer := self._layers.get(marker) or stored.loaded.get(marker)):
            raise ValueError(f"the file is damaged: it lacks the arrays of {name!r}")
        self._model.all_tied_weights_keys.pop(name, None)  # it has a weight of its own
        return _stub(self._model.get_parameter(name), layer)

    def finish(self) -> None:
        new, by_path = dict[nn.Module, nn.Module](), {}
        for path, module in self._model.named_modules(remove_duplicate=False):
            layers = [
                getattr(getattr(module, x), "layer", None) for x in choosing.weights_of(module)
            ]
            if any(layers):
                by_path[path] = new[module] = new.get(module) or _restored(path, module, layers)
        holders = [x for x in new.values() if isinstance(x, QuantizedLayer)]
        for embedding in (x for x in holders if isinstance(x, nn.Embedding)):
            for holder in holders:
                holder.is_tied |= holder.layer is embedding.layer
        convert.replaced(self._model, by_path)
        stored.declare(self._model, dict(self._model.config.quantization_config))
        self._layers.clear()
        give_back_memory()


def _restored(path: str, module: Any, layers: list[Any]) -> nn.Module:
    """It goes by way of the empty layers of a meta model, which know what fits them."""
    bias = getattr(module, "bias", None)
    if bias is not None and not layers[0].bias.any():  # it came by a tie, or from another tool
        layers = [layers[0].with_finish(bias, None)]
    new = convert.empty_like(module)
    holders = [x for x in new.modules() if isinstance(x, QuantizedLayer)]
    for holder, layer in zip(holders, layers, strict=True):
        try:
            holder.take(layer)
        except ValueError as error:
            raise ValueError(f"in layer {path!r}, {error}") from error
    return new


class _Quantizing:
    """Each unit is quantized when the last of its weights has come, and its floats are dropped."""

    def __init__(self, model: Any, config: Config) -> None:
        self._model = model
        self._options = convert.Options(config.bits, config.group, config.skip, config.embeddings)
        ties = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        units = [x for x in self._options.units(model) if not x.is_end]
        self._units = {name: x for x in units if not ties & _names(x) for name in _names(x)}
        self.wanted = set(self._units)
        self._workers = Workers("quantizing", 0, shows_progress=False)  # the loader has a bar

    def take(self, name: str, value: Tensor) -> Tensor:
        (path, _, own), unit = name.rpartition("."), self._units[name]
        module = self._model.get_submodule(path)
        if value.shape != getattr(module, own).shape:
            return value  # for the loader to report
        setattr(module, own, nn.Parameter(value))
        if not any(p.is_meta or not p.is_cpu for x in unit.modules for p in x.parameters()):
            self._workers.start(convert.Conversion(unit, self._options), 0)
            for each in unit.modules:
                for weight in choosing.weights_of(each):
                    setattr(each, weight, _stub(getattr(each, weight)))
            give_back_memory()
        return getattr(module, own)  # type: ignore[no-any-return]

    def finish(self) -> None:
        with self._workers as workers:
            for new in workers.results():
                convert.replaced(self._model, new)
        convert.converted(self._model, self._options)  # what had to wait for ties or a late bias


def _names(unit: choosing.Unit) -> set[str]:
    pairs = zip(unit.modules, unit.paths, strict=True)
    return {
        f"{path}.{x}"
        for module, paths in pairs
        for path in paths
        for x in choosing.weights_of(module)
    }


@register_quantizer(stored.METHOD)
class Quantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # The loader shows a quantizer each weight only if the model is not quantized yet.
        self._is_saved, self.pre_quantized = self.pre_quantized, False
        self._loading: Any = None
        self._error: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        is_by_module = isinstance(device_map, dict)
        places = {str(x) for x in device_map.values()} if is_by_module else {device_map}
        if places - {None, "cpu"} and (places != {"auto"} or torch.accelerator.is_available()):
            raise ValueError(
                f"lowgemm loads models on the CPU, got {device_map=}; move them afterwards"
            )
        return None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config: Any = self.quantization_config
        with torch.device("cpu"):  # the model is being built on the meta device
            if self._is_saved:
                self._loading = _Restoring(model, kwargs.get("checkpoint_files"))
            else:
                self._loading = _Quantizing(model, config)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return bool(self._loading) and param_name in self._loading.wanted

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        """The loader would hide an error in a report, so it is kept for the end."""
        results = {name: x[0] if isinstance(x, list) else x for name, x in input_dict.items()}
        for name in results.keys() & self._loading.wanted:
            self._loading.wanted.remove(name)  # so that the loader checks the result's shape
            try:
                results[name] = self._loading.take(name, results[name])
            except (ValueError, TypeError) as error:
                self._error = self._error or error
                results[name] = _stub(kwargs["model"].get_parameter(name))
        return results

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading, self._loading = self._loading, None
        if self._error:
            raise self._error
        loading.finish()
        model.eval()
