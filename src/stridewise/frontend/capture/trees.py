"""Nested tuples, lists and dicts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested tuples, lists and dicts around `function` of each thing that they hold."""
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(function, item) for key, item in tree.items()})
    if not issubclass(kind, (tuple, list)):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def replace_leaves(
    trees: Sequence[Any], wanted: Callable[[Any], bool], function: Callable[[Any], Any]
) -> tuple[Any, ...]:
    """Map the wanted leaves. A tree that has none stays the object it was."""
    return tuple(
        map_leaves(lambda leaf: function(leaf) if wanted(leaf) else leaf, tree)
        if any(map(wanted, leaves(tree)))
        else tree
        for tree in trees
    )


def leaves(tree: Any) -> list[Any]:
    """The things that `map_leaves` visits, in the same order."""
    kind = type(tree)
    is_dict = kind is dict or kind is OrderedDict
    if not is_dict and not issubclass(kind, (tuple, list)):
        return [tree]
    found = []
    for item in tree.values() if is_dict else tree:
        found += leaves(item)
    return found
