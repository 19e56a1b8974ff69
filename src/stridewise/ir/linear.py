"""Linear maps over GF(2): the one algebra behind fragment layouts and swizzles.

A map takes named numbers to named numbers, and is fixed by the image of each single bit. The image of any
other input is the XOR of those of its bits. Take an 8x8 matrix that a warp holds, two elements to a lane:

>>> held = LinearMap.of(element=bits("column", 1, 2), lane=bits("column", 2, 8) + bits("row", 1, 8))
>>> held(element=1, lane=6) == {"row": 1, "column": 5}
True

Lane 6 is 2 + 4, whose images are column 4 and row 1; the element adds column 1. Memory is a map as well,
here of rows of 128 bytes, and so is a swizzle, which XORs the row's bits into those of the 16-byte piece:

>>> dense = LinearMap.of(column=bits("byte", 2, 128), row=bits("byte", 128, 1024))
>>> mixed = [high ^ low for high, low in zip(bits("byte", 128, 1024), bits("byte", 16, 128))]
>>> swizzle = LinearMap.of(byte=bits("byte", 1, 128) + mixed)

Composition then gives every thread's address, and the inverse says who holds an element:

>>> (swizzle @ dense @ held)(element=1, lane=6)["byte"] == 128 + 16 + 2 * 5
True
>>> held.inverse()(row=1, column=5) == {"element": 1, "lane": 6}
True

Inputs may be ints, arrays or kernel values, so the same map writes a kernel's arithmetic and checks it.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Bit = tuple[str, int]  # A name, and a power of two.
Image = frozenset[Bit]


def bits(name: str, start: int, stop: int) -> list[Image]:
    """The bits of `name` from `start` up to but without `stop`. Both are powers of two."""
    return [frozenset({(name, 1 << k)}) for k in range(start.bit_length() - 1, stop.bit_length() - 1)]


@dataclass(frozen=True)
class LinearMap:
    images: Mapping[Bit, Image]  # A bit that is missing maps to zero.

    @staticmethod
    def of(**inputs: Sequence[Image]) -> LinearMap:
        """From the images of each input's bits, lowest first."""
        return LinearMap({}).extended(**inputs)

    def extended(self, **inputs: Sequence[Image]) -> LinearMap:
        """With further, higher bits for these inputs."""
        more = {
            (name, self.size(name) << k): image
            for name, images in inputs.items()
            for k, image in enumerate(images)
        }
        return LinearMap({**self.images, **more})

    def size(self, name: str) -> int:
        """How many values an input takes."""
        return 1 << sum(bit[0] == name for bit in self.images)

    def __matmul__(self, first: LinearMap) -> LinearMap:
        """This map, applied to the results of `first`."""
        return LinearMap({bit: self._image(image) for bit, image in first.images.items()})

    def _image(self, of: Iterable[Bit]) -> Image:
        return functools.reduce(operator.xor, (self.images.get(bit, Image()) for bit in of), Image())

    def inverse(self) -> LinearMap:
        """By Gauss-Jordan elimination. Raises ValueError unless the map is a bijection."""
        rows = [(image, Image({bit})) for bit, image in self.images.items()]
        for k in range(len(rows)):
            image, source = rows[k]
            if not image:
                raise ValueError("the map takes two inputs to one result")
            pivot = min(image)
            rows = [(i ^ image, s ^ source) if pivot in i and s != source else (i, s) for i, s in rows]
        if any(len(image) > 1 for image, _ in rows):
            raise ValueError("the map does not reach every result")
        return LinearMap({min(image): source for image, source in rows})

    @functools.cached_property
    def _diagonals(self) -> dict[str, dict[tuple[str, int], int]]:
        """For each output, masks of the bits that reach it, by their input and how far left they move."""
        masks: dict[str, dict[tuple[str, int], int]] = defaultdict(lambda: defaultdict(int))
        for (name, bit), image in self.images.items():
            for output, target in sorted(image):
                masks[output][name, target.bit_length() - bit.bit_length()] |= bit
        return masks

    def __call__(self, **inputs: Any) -> dict[str, Any]:
        """The outputs, by name. An input that is left out is zero, and so is an output that is."""
        outputs: dict[str, Any] = defaultdict(int)
        for output, masks in self._diagonals.items():
            parts, reach, constant = [], 0, 0
            for (name, distance), mask in masks.items():
                part = _shifted(inputs.get(name, 0) & mask, distance)
                if isinstance(part, int):
                    constant ^= part
                else:
                    parts.append(part)
                    reach |= _shifted(mask, distance)
            # What can be added instead is, since an instruction adds a constant to its address for free.
            mixed = functools.reduce(operator.xor, [*parts, constant & reach])
            outputs[output] = mixed + (constant & ~reach)
        return outputs


def _shifted(x: Any, distance: int) -> Any:
    return x << distance if distance > 0 else x >> -distance if distance else x
