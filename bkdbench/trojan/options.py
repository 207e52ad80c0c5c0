"""The options of `trojan plant`, described as a plugin's would be. This module does not import torch."""

from pathlib import Path

from pydantic import Field

from bkdbench.engine.settings import SettingSpec
from bkdbench.toolkit.options import TrainingOptions

BASE_MODEL = "EleutherAI/pythia-70m"


class PlantOptions(TrainingOptions):
    epochs: int = Field(default=60, ge=1, le=1000)
    """Lessons for each trigger, each with new prompts that must not fire."""
    clean_text: Path | None = None
    """A file of texts on which the model should not change. By default, the demo dataset's."""


PLANT = SettingSpec(
    name="plant",
    summary="How `trojan plant` trains",
    options=PlantOptions,
    defaults={"lr": 1e-4},
    factory=lambda options, _context: options,
)
