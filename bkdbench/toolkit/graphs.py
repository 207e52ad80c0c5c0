"""CUDA graphs. On a batch of short texts, launching a model's kernels takes several times as long as running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from bkdbench.api import Device
from bkdbench.toolkit.batching import tokens_per_batch

Tensors = dict[str, Tensor]


class Replayed:
    """Runs `work` plainly when a shape first comes, and from then on as a graph. A result lasts until the next call.

    `work` must never wait for the GPU, and the tensors that it reads or changes must stay where they are.
    """

    def __init__(self, work: Callable[..., Tensor], device: Device) -> None:
        self._work, self._stream, self._pool = work, torch.cuda.Stream(device.name), torch.cuda.graph_pool_handle()
        # The graphs hold on to their memory, and a new shape's plain run needs as much again.
        self._most_tokens = tokens_per_batch(device) // 4
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors, Tensor]] = {}

    def __call__(self, inputs: Tensors, *constants: Hashable) -> Tensor:
        try:
            return self._run(inputs, constants)
        except torch.OutOfMemoryError:
            # Plain runs from here on: the graphs' memory is needed, and a failed capture can spoil their pool.
            self._most_tokens = 0
            self._graphs.clear()
            raise

    def _run(self, inputs: Tensors, constants: tuple[Hashable, ...]) -> Tensor:
        key = (*(tensor.shape for tensor in inputs.values()), *constants)
        if key not in self._seen or any(tensor.numel() > self._most_tokens for tensor in inputs.values()):
            self._seen.add(key)
            return self._work(inputs, *constants)
        if key not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = self._work(inputs, *constants)
            self._graphs[key] = graph, inputs, result
        graph, held, result = self._graphs[key]
        for name, tensor in inputs.items():
            held[name].copy_(tensor)
        graph.replay()
        return result
