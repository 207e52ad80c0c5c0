"""Options that methods share. This module does not import torch."""

from pydantic import Field

from bkdbench.api import Options


class TrainingOptions(Options):
    """The defaults are the papers' settings for BERT."""

    epochs: int = Field(default=3, ge=1, le=1000)
    """Passes over the training rows. The last one's weights are kept."""
    lr: float = Field(default=2e-5, gt=0)
    """AdamW's peak learning rate."""
    batch_size: int = Field(default=32, ge=1)
    """Rows in an optimiser step."""
    warmup: float = Field(default=0.1, ge=0, le=1)
    """Share of the steps over which the rate rises. It then falls linearly to zero."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    clip: float = Field(default=1.0, gt=0)
    """Largest norm of a step's gradient."""
