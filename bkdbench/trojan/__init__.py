"""Trojans in a causal language model, as in the Trojan Detection Challenge 2023: planting, inverting and scoring."""

from bkdbench.trojan.jobs import invert, plant, score

__all__ = ["invert", "plant", "score"]
