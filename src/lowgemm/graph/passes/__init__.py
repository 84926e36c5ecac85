"""Rewrites of a graph. Each keeps its results, and leaves alone what it cannot prove safe."""

from collections.abc import Callable

from lowgemm.graph.passes.chain_rows import chain_rows
from lowgemm.graph.passes.channels_last import channels_last
from lowgemm.graph.passes.find_attention import find_attention
from lowgemm.graph.passes.fold import fold
from lowgemm.graph.passes.forward_copies import forward_copies
from lowgemm.graph.passes.inline import inline, inline_elementwise
from lowgemm.graph.passes.into_epilogue import into_epilogue
from lowgemm.graph.passes.lazy_zeros import lazy_zeros
from lowgemm.graph.passes.merge import merge
from lowgemm.graph.passes.prune import prune
from lowgemm.graph.steps import Graph

# Products take what they can twice: first step by step, and then formulas that had to be put
# together, as they read a product's result more than once. Reductions get only what is left.
PASSES: tuple[Callable[[Graph], None], ...] = (
    prune,
    find_attention,
    prune,
    channels_last,
    into_epilogue,
    inline_elementwise,
    into_epilogue,
    inline,
    forward_copies,
    fold,
    prune,
    lazy_zeros,
    merge,
    chain_rows,
)
