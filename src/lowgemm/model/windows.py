"""A convolution as a product: each window of an image is a row of A, and each filter a column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowgemm.model import formats
from lowgemm.model.arguments import count
from lowgemm.model.epilogue import Source, Window
from lowgemm.model.formats import Array
from lowgemm.model.geometry import Parts, Shape, Shaped
from lowgemm.model.symbolic import maximum

Pair = tuple[int, int]  # down and across

MAX_EXTENT = 2**31 - 1  # of a stride, a dilation or a padding, so that no address can wrap
_MAX_DEPTHWISE_SIDE = 128  # of a window: the depthwise tile unrolls its columns


def _for_each_axis(given: Any) -> tuple[Any, ...]:
    is_sequence = isinstance(given, list | tuple | range) or getattr(given, "ndim", None)
    return tuple(given) if is_sequence else (given, given)


def pair(name: str, given: Any, least: int = 1) -> Pair:
    """From one number for both axes, or one for each."""
    values = _for_each_axis(given)
    if len(values) != 2:
        raise ValueError(f"{name} must be a number or a pair, got {given!r}")
    first, second = (count(name, x) for x in values)
    if min(first, second) < least or max(first, second) > MAX_EXTENT:
        raise ValueError(f"{name} must lie in {least}..{MAX_EXTENT}, got {given!r}")
    return first, second


def checked_padding(given: Any) -> tuple[Pair, Pair] | str:
    """As ((top, bottom), (left, right)), or else "same"."""
    if isinstance(given, str):
        if given not in ("valid", "same"):
            raise ValueError(f'padding must be numbers, "valid" or "same", got {given!r}')
        return given if given == "same" else ((0, 0), (0, 0))
    axes = _for_each_axis(given)
    if len(axes) != 2:
        raise ValueError(
            f"padding must be a number, a pair or ((top, bottom), (left, right)), got {given!r}"
        )
    return pair("padding", axes[0], least=0), pair("padding", axes[1], least=0)


def check_groups(filters: Shape, groups: Any) -> int:
    if len(filters) != 4 or 0 in filters[1:3]:
        raise ValueError(
            f"w must have shape (filters, KH, KW, C / groups), with a window of at least 1 x 1; "
            f"got {filters}"
        )
    if not count("groups", groups) or filters[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {filters[0]} filters of w")
    return int(groups)


def is_depthwise(filters: Shape, groups: int) -> bool:
    """Whether each filter reads one channel, and channels fill a vector better than filters."""
    is_small = max(filters[1:3]) <= _MAX_DEPTHWISE_SIDE
    return is_small and filters[3] == 1 < groups and 0 < filters[0] <= groups * min(groups, 8)


def is_first_layer(filters: Shape) -> bool:
    """Whether the rows of a small window may end in the middle of an instruction's group."""
    return filters[2] * filters[3] % 4 > 0 and filters[3] < 8 and filters[1] > 1


class Convolution(NamedTuple):
    """All of its sizes, once they are known to fit together."""

    image: Shape  # N, H, W, C
    filters: Shape  # F, KH, KW, C / groups
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]
    groups: int

    @classmethod
    def of(
        cls, image: Shape, filters: Shape, stride: Any, padding: Any, dilation: Any, groups: Any
    ) -> Convolution:
        groups, sides = check_groups(filters, groups), checked_padding(padding)
        if len(image) != 4:
            raise ValueError(f"x must have shape (N, H, W, C), got {image}")
        if image[3] % groups:
            raise ValueError(f"groups={groups} does not divide the {image[3]} channels of x")
        if image[3] != filters[3] * groups:
            raise ValueError(
                f"x of shape {image} has {image[3]} channels on its last axis, but w of shape "
                f"{filters} with groups={groups} takes {filters[3] * groups}; "
                "both have their channels last"
            )
        found = cls.trusting(
            image, filters, pair("stride", stride), pair("dilation", dilation), sides, groups
        )
        if any(map(int.__gt__, found.reach, found.padded)):
            raise ValueError(
                f"the window of w spans {found.reach} pixels, "
                f"but x has only {found.padded} with its padding"
            )
        return found

    @classmethod
    def trusting(
        cls, image: Any, filters: Shape, stride: Pair, dilation: Pair, padding: Any, groups: int
    ) -> Convolution:
        """From arguments that were checked. In a graph, the image's sizes may be symbolic."""
        dilation = dilation[0], dilation[1] if filters[2] > 1 else 1
        found = cls(image, filters, stride, dilation, padding, groups)
        if isinstance(padding, str):
            rows, columns = map(_same_padding, image[1:3], found.reach, stride)
            return found._replace(padding=(rows, columns))
        return found

    @property
    def reach(self) -> Shape:
        """Of a dilated window."""
        return Window(self.filters[1:3], dilation=self.dilation).reach

    @property
    def padded(self) -> Shape:
        return tuple(x + sum(sides) for x, sides in zip(self.image[1:3], self.padding, strict=True))

    @property
    def pixels(self) -> Shape:
        """N, H', W'."""
        sizes = zip(self.padded, self.reach, self.stride, strict=True)
        return self.image[0], *((size - reach) // step + 1 for size, reach, step in sizes)

    @property
    def depth(self) -> int:
        return self.filters[1] * self.filters[2] * self.filters[3]

    @property
    def is_padded(self) -> bool:
        return self.padded != self.image[1:3]

    @property
    def is_plain_product(self) -> bool:
        """Whether the image itself is A."""
        return (*self.reach, *self.stride, self.groups) == (1,) * 5 and not self.is_padded

    @property
    def source(self) -> Source:
        depthwise = is_depthwise(self.filters, self.groups)
        width = 1 if depthwise else 1 << (self.padded[1] - 1).bit_length()
        window = Window(self.filters[1:3], self.stride, self.dilation, self.filters[3], width)
        return Source("depthwise" if depthwise else "windows", window=window)

    @property
    def parts(self) -> Parts:
        """A depthwise part has one filter for each channel. Otherwise a part is a group."""
        if is_depthwise(self.filters, self.groups):
            return Parts(self.filters[0] // self.groups, interleaved=True)
        return Parts(self.groups, interleaved=False)


def _same_padding(size: int, reach: int, stride: int) -> Pair:
    """TensorFlow's: enough for ceil(size / stride) results, with any odd pixel at the end."""
    total: Any = maximum((size - 1) // stride * stride + reach - size, 0) if size else 0
    return total // 2, total - total // 2


class Windows(Shaped):
    """The matrix of all windows, of shape (N, H', W', K), which never exists in memory.

    Each group has such a matrix, and the columns of B are cut into `parts` to match.
    """

    def __init__(self, image: Any, sizes: Convolution) -> None:
        super().__init__((*sizes.pixels, sizes.depth), image.dtype)
        self.image, self.sizes, self.source, self.parts = image, sizes, sizes.source, sizes.parts

    def copy(self, number: int, rows: slice, columns: slice, group: int, fill: int) -> Array:
        """Those of one image, in a type that also holds `fill`."""
        sizes, image = self.sizes, self.image[number]
        places = [
            np.arange(*cut.indices(size))[:, None] * step + np.arange(taps) * dilation - before
            for cut, size, step, taps, dilation, (before, _) in zip(
                (rows, columns),
                self.shape[1:3],
                sizes.stride,
                sizes.filters[1:3],
                sizes.dilation,
                sizes.padding,
                strict=True,
            )
        ]
        y, x = np.broadcast_arrays(places[0][:, None, :, None], places[1][:, None])
        inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
        channels = sizes.filters[3]
        taken = image[y[inside], x[inside], group * channels : (group + 1) * channels]
        windows = np.zeros((*y.shape, channels), _holding(image.dtype, fill * sizes.is_padded))
        if fill and sizes.is_padded:
            windows[...] = fill
        windows[inside] = taken
        return windows.reshape(*y.shape[:2], sizes.depth)


def _holding(dtype: Any, fill: int) -> Any:
    format = formats.find(dtype)
    if not (format and fill):
        return dtype
    wider = np.promote_types(dtype if format.in_numpy else np.int8, np.min_scalar_type(fill))
    if wider.kind not in "iu":
        raise OverflowError(
            f"the padding holds x_zero, but no integer type holds {fill} and {dtype}"
        )
    return wider
