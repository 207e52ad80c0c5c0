"""Times a stage beside its baseline, and says how near the machine's arithmetic limit it runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest.mock import patch

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from bkdbench.api import Device
from bkdbench.toolkit.device import computing

T = TypeVar("T")

_ATEN = torch.ops.aten
_FORMULAS = flop_registry | {
    _ATEN._scaled_dot_product_flash_attention_for_cpu: flop_registry[_ATEN._scaled_dot_product_flash_attention],
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _ATEN._scaled_dot_product_flash_attention_backward
    ],
}

HEADING = f"{'stage':<40}{'baseline':>10}{'ours':>10}{'ratio':>8}{'MB, both':>14}{'of peak':>9}  agreement"


@dataclass
class Watch:
    """Adds up the time of all the work that it is given, and keeps the highest memory."""

    device: Device
    seconds: float = 0.0
    megabytes: float = 0.0

    def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        with self._watching_memory():
            started = time.perf_counter()
            result = work(*arguments)
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device.name)
            self.seconds += time.perf_counter() - started
        return result

    @contextmanager
    def _watching_memory(self) -> Iterator[None]:
        """The GPU's tensors, or else the whole process."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device.name)
            yield
            self.megabytes = max(self.megabytes, torch.cuda.max_memory_allocated(self.device.name) / 1e6)
            return
        process, ended = psutil.Process(), threading.Event()

        def sample() -> None:
            while True:
                self.megabytes = max(self.megabytes, process.memory_info().rss / 1e6)
                if ended.wait(0.02):
                    return

        threading.Thread(target=sample, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


@dataclass
class Race:
    device: Device
    peak_rate: float
    theirs: Watch = field(init=False)
    ours: Watch = field(init=False)

    def __post_init__(self) -> None:
        self.theirs, self.ours = Watch(self.device), Watch(self.device)

    def show(self, stage: str, operations: float | None, agreement: str) -> None:
        theirs, ours = self.theirs, self.ours
        share = "" if operations is None else f"{operations / ours.seconds / self.peak_rate:.0%}"
        times = f"{theirs.seconds:8.2f} s{ours.seconds:8.2f} s{theirs.seconds / ours.seconds:7.2f}x"
        print(f"{stage:<40}{times}{theirs.megabytes:7.0f}{ours.megabytes:7.0f}{share:>9}  {agreement}", flush=True)


def operations_of(work: Callable[..., object], *arguments: Any) -> int:
    """The floating-point operations in its matrix products. Counting slows it down, so this is a run of its own."""
    no_graphs = patch("bkdbench.toolkit.graphs.tokens_per_batch", return_value=0)  # a replay would pass the counter by
    with no_graphs, _Counter() as counter:  # type: ignore[no-untyped-call]
        work(*arguments)
    return int(counter.total)


class _Counter(TorchDispatchMode):
    """Torch's own counter hooks into modules, which `autograd.grad` cannot bear."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formula = kwargs or {}, _FORMULAS.get(func.overloadpacket)
        if formula is None:
            with self:  # in inference mode, `linear` arrives whole
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        self.total += formula(*args, **kwargs, out_val=result) if formula else 0
        return result


def peak_rate(device: Device) -> float:
    """Operations a second, in the best of some large matrix products."""
    size = 8192 if device.type == "cuda" else 2560
    matrix, watches = torch.randn(size, size, device=device.name), [Watch(device) for _ in range(6)]
    matrix = matrix.bfloat16() if device.precision == "bf16" else matrix
    with computing(device):
        for watch in watches:
            watch(torch.nn.functional.linear, matrix, matrix)
    return 2 * size**3 / min(watch.seconds for watch in watches)
