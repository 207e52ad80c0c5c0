"""Helpers that plugins share. All modules but `words` and `options` import torch: import them inside a factory."""
