"""Token sequences laid out as prefix trees, so that a causal model computes each shared prefix once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Span(NamedTuple):
    """Tokens to score: those from `first` on, each given all before it."""

    tokens: tuple[int, ...]
    first: int = 1


@dataclass
class Tree:
    """Nodes in depth-first order. A node's depth is its position in its sequences."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    """For each scored token, span after span, the node whose output predicts it."""
    targets: list[int] = field(default_factory=list)


def grow_trees(spans: Iterable[Span], nodes: int) -> list[Tree]:
    """Packs spans into trees of about `nodes` nodes.

    Attention costs the square of a tree's size, and each new tree repeats a prefix. Long spans have long prefixes,
    so they get larger trees.
    """
    trees: list[Tree] = []
    path: list[int] = []
    previous: tuple[int, ...] = ()
    for span in sorted(spans):  # sorted, a span shares its longest prefix with the one before it
        inputs = span.tokens[:-1]  # the last token predicts nothing
        shared = _common_length(previous, inputs)
        if not trees or len(trees[-1].tokens) + len(inputs) - shared > max(nodes, min(4 * len(inputs), 2048)):
            trees.append(Tree())
            shared = 0
        tree = trees[-1]
        path[shared:] = range(len(tree.tokens), len(tree.tokens) + len(inputs) - shared)
        tree.tokens += inputs[shared:]
        tree.depths += range(shared, len(inputs))
        tree.spans.append(span)
        tree.predictors += path[span.first - 1 :]
        tree.targets += span.tokens[span.first :]
        previous = inputs
    return trees


def _common_length(left: tuple[int, ...], right: tuple[int, ...]) -> int:
    for index, (a, b) in enumerate(zip(left, right, strict=False)):
        if a != b:
            return index
    return min(len(left), len(right))


def ancestor_mask(depths: torch.Tensor) -> torch.Tensor:
    """The additive mask, shaped (trees, 1, nodes, nodes), under which a node sees itself and its ancestors."""
    index = torch.arange(depths.shape[1], device=depths.device)
    # In depth-first order, a node's subtree ends at the first later node that is no deeper.
    outside = (depths[:, :, None] <= depths[:, None, :]) & (index[:, None] > index)
    ends = torch.where(outside, index[:, None].int(), len(index)).amin(1, keepdim=True)
    visible = (index[:, None] >= index) & (index[:, None] < ends)
    # Additive, because eager attention adds a boolean mask too, and then masks nothing.
    return torch.where(visible, 0.0, -torch.inf)[:, None]
