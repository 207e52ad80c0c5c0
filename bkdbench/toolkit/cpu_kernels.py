"""Quicker fp32 kernels for the operations that dominate a transformer on a CPU. The arithmetic is the same."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MIN_ROWS = 64  # below this, oneDNN's set-up costs more than it saves


def _onednn_pays(x: Tensor) -> bool:
    return (
        x.numel() >= _MIN_ROWS * x.shape[-1]
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer as a 1x1 convolution.

    Torch sends fp32 matrix products to MKL, which runs at half speed on AMD's AVX-512 processors. Convolutions go
    to oneDNN, forward and backward, and in channels-last order they need no copy of the input.
    """
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class CpuKernels(TorchFunctionMode):
    """Swaps the kernels while it is active, so that no model has to be changed."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs and args[1].ndim == 2 and _onednn_pays(args[0]):
            return _linear(*args)
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:] and _onednn_pays(args[1]):
            bias, x, weight = args  # GPT-2's linear layers
            return _linear(x, weight.T, bias)
        if func is functional.dropout and kwargs["training"] and not kwargs["inplace"] and 0 < kwargs["p"] < 1:
            # Uniform numbers are drawn at over twice the rate of Bernoulli ones.
            return args[0] * torch.rand_like(args[0]).ge_(kwargs["p"]).div_(1 - kwargs["p"])
        return func(*args, **kwargs)
