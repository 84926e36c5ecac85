"""Taking out of transformers' `generate` the work that would rival a compiled model's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowgemm.torch.wrapper import Wrapper

# A cache's pages take no memory until they are filled, and one length needs only one graph.
_CACHE_LENGTH = 2048
# With any of these, a caller chooses the cache, or can see it or its length.
_OWN_CACHE = (
    "cache_implementation",
    "past_key_values",
    "cache",
    "assistant_model",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
    "custom_generate",
    "guidance_scale",
    "max_cache_len",
)
# These processors search the whole vocabulary for a few tokens, at every step. By their class: the
# attribute that has the tokens, and whether they are forbidden at some length.
_FORBIDDING: dict[str, tuple[str, Callable[[Any, int], bool]]] = {
    "MinLengthLogitsProcessor": ("eos_token_id", lambda x, n: n < x.min_length),
    "MinNewTokensLengthLogitsProcessor": (
        "eos_token_id",
        lambda x, n: n - x.prompt_length_to_skip < x.min_new_tokens,
    ),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens",
        lambda x, n: n == x.begin_index,
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda x, n: True),
}


def speed_up(model: Any) -> None:
    if getattr(model, "_can_compile_fullgraph", False):
        model.generate = _Generate(model)
    if hasattr(model, "_get_logits_processor"):
        model._get_logits_processor = _Processors(model, "_get_logits_processor")


class _Generate(Wrapper):
    """Asks for a cache that is updated in place, where the caller cannot tell."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config") or self._module.generation_config
        chooses = any(
            kwargs.get(x, getattr(config, x, None)) not in (None, False) for x in _OWN_CACHE
        )
        passes_config = bool(args[1:]) or "generation_config" in kwargs
        has_no_cache = kwargs.get("use_cache", config.use_cache) is False
        if not (chooses or passes_config or has_no_cache):
            kwargs["cache_implementation"] = "static"
            if hasattr(config, "max_cache_len"):
                kwargs["max_cache_len"] = _CACHE_LENGTH
        return self.__wrapped__(*args, **kwargs)


class _Processors(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processors = self.__wrapped__(*args, **kwargs)
        config = args[0] if args else kwargs["generation_config"]
        if getattr(config, "cache_implementation", None) != "static":
            return processors  # assisted generation, for one, looks at their classes
        new = type(processors)()
        for forbids, group in itertools.groupby(processors, _only_forbids):
            neighbours = list(group)
            new += [_Forbid(neighbours)] if forbids else neighbours
        return new


def _only_forbids(processor: Any) -> bool:
    kind = type(processor)
    return kind.__name__ in _FORBIDDING and kind.__module__.startswith("transformers.")


class _Forbid:
    """Does the work of several such processors in one operator."""

    def __init__(self, processors: list[Any]) -> None:
        self._rules = [(x, *_FORBIDDING[type(x).__name__]) for x in processors]
        self._tokens: dict[tuple[bool, ...], Tensor] = {}  # by which of the rules apply

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        active = tuple(applies(x, input_ids.shape[-1]) for x, _, applies in self._rules)
        if not any(active):
            return scores
        if active not in self._tokens:
            rules = itertools.compress(self._rules, active)
            tokens = torch.cat([getattr(x, name).flatten().long() for x, name, _ in rules])
            tokens = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
            self._tokens[active] = tokens.to(scores.device)
        return scores.index_fill(-1, self._tokens[active], -torch.inf)
