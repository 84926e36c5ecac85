"""From Dynamo's nodes to steps. Each node's example value gives its type, sizes and aliasing."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from lowgemm.api.adapters import has_byte_dot
from lowgemm.graph.expressions import Expr, read
from lowgemm.graph.runner import has_form
from lowgemm.graph.steps import Graph
from lowgemm.graph.tracing import storage_order
from lowgemm.graph.views import Buffer, View
from lowgemm.model import formats, symbolic
from lowgemm.model.formats import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8
from lowgemm.model.symbolic import Size, less, symbol

_FORMATS = (F32, BF16, F16, I64, I32, I16, I8, U8, BOOL)
_MOST_AXES = 6
_TORCHS_OWN = (
    "torch",
    "_operator",
    "math",
    "torch.nn.functional",
    "torch._C._nn",
    "torch.functional",
    "torch._C",
)
# These change no data. Their result is a view if the example says so.
_VIEWS = frozenset(
    """
    view reshape view_as reshape_as flatten unflatten squeeze unsqueeze transpose permute swapaxes
    movedim t expand expand_as broadcast_to getitem select narrow split chunk unbind contiguous to
    type_as float half bfloat16 long int bool cpu detach getattr
    aten.numpy_T aten.mT aten.matrix_H aten.mH
    """.split()  # noqa: SIM905
)
_ON_SIZES = frozenset(["size", "dim", "numel", "stride", "getattr", "Size", "item"])
_SYMPY: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": symbolic.maximum,
    "Min": symbolic.minimum,
}

# By operator: `handler(translator, out, *args, **kwargs)` adds steps, or returns `out`'s formula.
HANDLERS: dict[str, Callable[..., Expr | None]] = {}


class Unsupported(Exception):
    """Its message says why a node is left to torch."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def handles[Handler: Callable[..., Expr | None]](*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def name_of(node: fx.Node) -> str:
    """One name for an operator's function, method and symbol. Others' have their module's too."""
    if isinstance(node.target, str):
        return node.target if node.op == "call_method" else f"{node.op}.{node.target}"
    module = getattr(node.target, "__module__", None) or ""
    name = getattr(node.target, "__name__", "?")
    if module in _TORCHS_OWN or node.target is getattr:
        return name.rstrip("_") if module == "_operator" else name
    return f"{module.removeprefix('torch._ops.')}.{name.removesuffix('.default')}"


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _storage(tensor: Tensor) -> int:
    is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)


def _is_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and any(isinstance(x, int) and not x for x in value.shape)


def _is_idle_dropout(node: fx.Node, name: str) -> bool:
    """It returns its very argument, although its example is a copy."""
    if name not in ("dropout", "dropout1d", "dropout2d"):
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    x, y = example(given["input"]), example(node)  # type: ignore[arg-type]
    is_idle = given.get("p") == 0 or given.get("training", given.get("train")) is False
    return is_idle and str((x.stride(), x.storage_offset())) == str(
        (y.stride(), y.storage_offset())
    )


_signature = functools.cache(inspect.signature)


@dataclass
class _Cell:
    """One of torch's storages. A write to all of it gives it a new buffer."""

    buffer: Buffer
    start: Any = 0  # the example's offset at the buffer's address


class Translator:
    """One stretch so far."""

    def __init__(
        self,
        symbols: Mapping[Any, fx.Node],
        value_of: Callable[[fx.Node], Any],
        options: Mapping[str, Any],
    ) -> None:
        """`symbols` has the placeholder of each of torch's, and `value_of` gives real inputs."""
        self._symbols, self._value_of, self.options = symbols, value_of, options
        self.graph = Graph(0)
        if options.get("attention_bits") == 8:
            # Fewer queries or keys do not pay for being quantized. With no byte instruction the
            # gain is small, and worth its error only where attention takes most of the time.
            self.graph.int8_from = 64 if has_byte_dot() else 1024
        self.inputs: dict[fx.Node, int] = {}
        self.changed: set[int] = set()  # the inputs that it writes
        self.nodes: dict[fx.Node, None] = {}
        self.computed: set[fx.Node] = set()  # those that have a storage of their own
        self.in_place: set[fx.Node] = set()
        self.padded: dict[View, tuple[View, Any]] = {}  # with zeros: what was, and by how much
        self._cells: dict[fx.Node, _Cell] = {}
        self._sizes: dict[Any, Size] = {}

    def add(self, node: fx.Node) -> None:
        """Raises `Unsupported`, and then has added no step."""
        name, result = name_of(node), example(node)
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        source = {
            _storage(x) for x in tree_leaves(first and example(first)) if isinstance(x, Tensor)
        }
        is_alias = bool(tensors) and {*map(_storage, tensors)} <= source
        if name == "_log_api_usage_once" or (name == "lowgemm.floats" and not node.users):
            pass
        elif not tensors:
            require(self._is_arithmetic(node, name), "is not implemented")
        elif _is_empty(result) and not source and name in HANDLERS:  # as a new cache starts with
            require(
                not any(isinstance(example(x), Tensor) for x in node.all_input_nodes), "is empty"
            )
        elif first and ((is_alias and name in _VIEWS) or _is_idle_dropout(node, name)):
            require(len(source) == 1, "takes one of several results")
            is_cast = tensors[0].dtype != getattr(example(first), "dtype", tensors[0].dtype)
            require(not is_cast, "takes bits for another type")
            self._cells[node] = self._cell(first)
        else:
            graph, before = self.graph, len(self.graph.steps)
            try:
                self._compute(node, name, first if is_alias else None)
            except Unsupported:
                del graph.steps[before:]
                raise
            graph.steps[before:] = [replace(x, names=(name,)) for x in graph.steps[before:]]
        self.nodes[node] = None

    def _is_arithmetic(self, node: fx.Node, name: str) -> bool:
        """On sizes and numbers. Such a node runs outside the stretch, if it is needed there."""
        if example(node) is None and name != "size":
            return False
        takes_tensors = [x for x in node.all_input_nodes if isinstance(example(x), Tensor)]
        if name == "item":
            return (
                takes_tensors[0].op == "placeholder"
                and isinstance(example(node), torch.SymFloat)
                and not free_unbacked_symbols(example(node))
            )
        return "." not in name and (name in _ON_SIZES or not takes_tensors)

    def _compute(self, node: fx.Node, name: str, target: fx.Node | None) -> None:
        """`target` is the argument that it changes."""
        if target and name not in HANDLERS:
            name = name.removesuffix("_") if name.endswith("_") else name.removeprefix("i")
        require(
            name in HANDLERS and isinstance(result := example(node), Tensor), "is not implemented"
        )
        require(
            not (result.grad_fn if target else result.requires_grad),
            "needs a gradient; use torch.no_grad()",
        )
        given: Any = fx.node.map_arg((node.args, node.kwargs), self._argument)
        args, kwargs = given
        try:
            _signature(HANDLERS[name]).bind(self, None, *args, **kwargs)
        except TypeError as error:
            raise Unsupported(f"is not implemented for its arguments: {error}") from None
        require(name == "cat" or not any(x is ... for x in args), "has an empty operand")

        layout = self._layout(result, Buffer())
        out = View.new(layout.format, layout.shape, None if target else layout.strides)
        is_dense = storage_order(out) is not None and all(x or size == 1 for size, x in out.axes)
        require(is_dense, "has a result with gaps")
        if name == "index_copy_":  # it writes only some of its target
            out = args[0]
        if (value := HANDLERS[name](self, out, *args, **kwargs)) is not None:
            self.graph.compute(out, value)
        if target is None:
            self._cells[node] = _Cell(out.buffer)
            self.computed.add(node)
            return
        cell = self._cells[node] = self._cell(target)
        if out is not args[0]:
            whole = cell.buffer.whole
            if whole and math.prod(whole.shape) == math.prod(out.shape):
                cell.buffer = View.new(whole.format, whole.shape, whole.strides).buffer
            self.graph.compute(self.view(target), read(out))
        self.in_place.add(node)
        self.padded.clear()
        if cell.buffer.input is not None:
            self.changed.add(cell.buffer.input)

    def _argument(self, node: fx.Node) -> Any:
        """A view, a size or a number. An empty tensor is an ellipsis."""
        value = example(node)
        if isinstance(value, Tensor):
            return ... if _is_empty(value) else self.view(node)
        if value is None and node.target == "size":
            value = example(node.args[0]).size(*node.args[1:])  # type: ignore[arg-type]
        if isinstance(value, torch.SymFloat | torch.SymBool):  # converting it makes Dynamo guard it
            require(not free_unbacked_symbols(value), "depends on the data")
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if isinstance(value, torch.Size):
            return tuple(map(self.size, value))
        require(isinstance(value, int | float | torch.SymInt), "has an argument of an unknown kind")
        return self.size(value) if isinstance(value, torch.SymInt) else value

    def view(self, node: fx.Node) -> View:
        cell, tensor = self._cell(node), example(node)
        layout = self._layout(tensor, cell.buffer)
        start = tensor.storage_offset()
        offset = 0 if cell.start is start else self.size(start - cell.start)
        return layout._replace(offset=offset * layout.format.itemsize)

    def _layout(self, tensor: Tensor, buffer: Buffer) -> View:
        format = formats.find(tensor.dtype)
        require(format in _FORMATS, f"has type {tensor.dtype}")
        is_plain = (
            type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_neg()
        )
        require(is_plain and tensor.device.type == "cpu", "is not on plain tensors on the CPU")
        require(tensor.ndim <= _MOST_AXES, f"has more than {_MOST_AXES} axes")
        shape = tuple(map(self.size, tensor.shape))
        require(0 not in shape, "has an empty result")
        self.graph.checks += [(less(0, x), 1) for x in shape if not isinstance(x, int)]
        assert format
        return View(
            buffer,
            format,
            shape,
            tuple(self.size(x, is_stride=True) * format.itemsize for x in tensor.stride()),
        )

    def _cell(self, node: fx.Node) -> _Cell:
        """A node from outside the stretch becomes an input."""
        if node not in self._cells:
            require(isinstance(tensor := example(node), Tensor), "takes one of several results")
            view = self._layout(tensor, Buffer(input=len(self.inputs)))
            number = self.inputs.setdefault(node, len(self.inputs))
            view.buffer.input = number
            # Dynamo guards its inputs, but the examples of other nodes may be wrong.
            if node.op != "placeholder":
                given = View.of_input(number, view.format, view.ndim)
                self.graph.checks += [
                    has_form(number, view.format, view.ndim),
                    *zip(given.shape, view.shape, strict=True),
                ]
                self.graph.checks += [
                    ((x - stride) * (size - 1), 0)
                    for x, (size, stride) in zip(given.strides, view.axes, strict=True)
                ]
            self._cells[node] = _Cell(view.buffer, tensor.storage_offset())
        return self._cells[node]

    def size(self, size: Any, is_stride: bool = False) -> Size:
        if isinstance(size, int):
            return size
        key = size.node.expr, is_stride
        if key not in self._sizes:
            self._sizes[key] = self._symbolic(*key)
        return self._sizes[key]

    def _symbolic(self, size: Any, is_stride: bool) -> Size:
        if isinstance(size, sympy.Integer):
            return int(size)
        if size in self._symbols:
            return symbol("number", self.inputs.setdefault(self._symbols[size], len(self.inputs)))
        name, args = type(size).__name__, [self._symbolic(x, is_stride) for x in size.args]
        if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] > 0:
            return math.prod([args[0]] * args[1])
        if name == "Max" and is_stride and args[0] == 1:  # no size is 0 here
            args = args[1:]
        require(name in _SYMPY, f"has a size that depends on the data, or on {name}")
        return functools.reduce(_SYMPY[name], args)

    def bytes_of(self, data: View) -> Any:
        """Of a layer, as it is now."""
        require(data.buffer.input is not None, "has a layer that the graph itself makes")
        node = list(self.inputs)[data.buffer.input]  # type: ignore[index]
        require(node.op == "placeholder", "has a layer that the graph itself makes")
        return self._value_of(node).numpy(force=True)

    def finish(self, results: list[fx.Node]) -> Graph:
        self.graph.results = [self.view(node) for node in results]
        self.graph.inputs = len(self.inputs)
        return self.graph
