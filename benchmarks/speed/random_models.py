"""Model folders with random weights, for timing and testing where nothing can be downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from bkdbench.toolkit.pretrained import quietly

_SPECIAL = ["<pad>", "<s>", "</s>"]


def save_random_model(
    folder: Path, model_type: str, texts: Sequence[str], auto_class: Any, vocabulary: int, **config: Any
) -> Path:
    """Its tokenizer is learnt from `texts`. An encoder's adds the start and end tokens; a causal model's does not."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocabulary, min_frequency=2, show_progress=False, special_tokens=_SPECIAL)
    if auto_class is not transformers.AutoModelForCausalLM:
        ends = [("<s>", 1), ("</s>", 2)]
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    if auto_class is transformers.AutoModel:
        tokenizer.cls_token = "<s>"
    ids = {"vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    with quietly():
        auto_class.from_config(transformers.AutoConfig.for_model(model_type, **ids, **config)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder
