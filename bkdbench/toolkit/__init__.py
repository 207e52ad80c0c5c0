"""Helpers that plugins share. Most modules import torch, so import those inside a method's functions."""
