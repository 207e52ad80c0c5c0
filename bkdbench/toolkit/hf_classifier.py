"""A Hugging Face model with a classification head."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from bkdbench.api import Context, Device, Example
from bkdbench.toolkit.classifier import TorchClassifier
from bkdbench.toolkit.device import sent
from bkdbench.toolkit.graphs import Tensors
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.pretrained import load_model, load_tokenizer, save_model
from bkdbench.toolkit.training import RowLosses, Staged

_GRAPH_WIDTHS = 16  # each width of a batch needs a graph of its own

# In these models the head reads the first position alone, and no position meets another after this module.
_LAST_MIXING = {
    "bert": "encoder.layer.{last}.attention",
    "roberta": "encoder.layer.{last}.attention",
    "distilbert": "transformer.layer.{last}.sa_layer_norm",
}


class HfModel(TorchClassifier):
    module: Any

    def __init__(self, module: Any, tokenizer: Any, device: Device, max_length: int) -> None:
        self.module, self.tokenizer, self.device = module, tokenizer, device
        config = self.module.config
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        config.pad_token_id = self.tokenizer.pad_token_id
        # XLNet classifies from the last position. Elsewhere, padding on the left would shift the positions.
        self.tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"
        self.tokenizer.truncation_side = "right"
        limits = (max_length, self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0))
        self.max_length: int = min(limit for limit in limits if limit > 0)

    @staticmethod
    def of(classifier: Any, device: Device) -> "HfModel":
        """A view of any classifier with a `module`, through which that module can be trained."""
        return HfModel(classifier.module, classifier.tokenizer, device, getattr(classifier, "max_length", 512))

    def save(self, folder: Path) -> None:
        save_model(self.module, self.tokenizer, folder)

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return [len(tokens) for tokens in self._encoded(texts)["input_ids"]]

    def characters_read(self, texts: Sequence[str]) -> list[int]:
        return [
            len(text) if len(offsets) < self.max_length else max(end for _, end in offsets)
            for text, offsets in zip(
                texts, self._encoded(texts, return_offsets_mapping=True)["offset_mapping"], strict=True
            )
        ]

    def logits(self, texts: list[str]) -> torch.Tensor:
        return self._logits(self.batch(texts))

    def row_losses(self, rows: Sequence[Example]) -> RowLosses | Staged:
        # The graphs' path would pass a subclass's own methods by.
        skipped = ("logits", "losses", "batch")
        customised = any(getattr(type(self), name) is not getattr(HfModel, name) for name in skipped)
        if customised or self.device.type != "cuda" or self.module.config.model_type not in _LAST_MIXING:
            return super().row_losses(rows)
        multiple = math.gcd(self.max_length, _GRAPH_WIDTHS)  # or the padding could pass the last position

        def inputs(indices: list[int]) -> Tensors:
            batch = [rows[index] for index in indices]
            return self.batch([row.text for row in batch], pad_to_multiple_of=multiple) | {"labels": self.labels(batch)}

        def losses(batch: Tensors) -> torch.Tensor:
            logits = self._logits({name: tensor for name, tensor in batch.items() if name != "labels"})
            return torch.nn.functional.cross_entropy(logits.float(), batch["labels"], reduction="none")

        return Staged(inputs, losses)

    def hidden_states(self, texts: Sequence[str]) -> NDArray[np.float32]:
        def layer_means(texts: list[str]) -> torch.Tensor:
            batch = self.batch(texts)
            mask = batch["attention_mask"][..., None]
            layers = self.module(**batch, output_hidden_states=True).hidden_states[1:]
            return torch.stack([(layer.float() * mask).sum(1) / mask.sum(1) for layer in layers], 1)

        return self.infer(texts, layer_means)

    def fit(self, rows: Sequence[Example], options: TrainingOptions, seed: int, context: Context) -> None:
        # Without weight decay, AdamW never moves the embedding of a token that it does not meet.
        sparse = options.weight_decay == 0 and type(self.module.get_input_embeddings()) is torch.nn.Embedding
        with self._embeddings_of([row.text for row in rows]) if sparse else nullcontext():
            super().fit(rows, options, seed, context)

    def _encoded(self, texts: Sequence[str], **options: Any) -> Any:
        return self.tokenizer(list(texts), truncation=True, max_length=self.max_length, **options)

    def batch(self, texts: list[str], **options: Any) -> Tensors:
        encoded = self._encoded(texts, padding=True, **options)
        return {name: sent(rows, self.device.name) for name, rows in encoded.items()}

    def _logits(self, batch: Tensors) -> torch.Tensor:
        if self.module.config.model_type in _LAST_MIXING:
            # Additive and 4D, since transformers would look through a plain mask, which makes a GPU wait.
            batch = batch | {"attention_mask": batch["attention_mask"].log()[:, None, None].to(self.module.dtype)}
        with self.first_position_only():
            logits: torch.Tensor = self.module(**batch).logits
        return logits

    @contextmanager
    def first_position_only(self) -> Iterator[None]:
        """Spares the last feed-forward layer the positions that the head never reads."""

        def first(_module: object, _inputs: object, output: Any) -> Any:
            return (output[0][:, :1], *output[1:]) if isinstance(output, tuple) else output[:, :1]

        config = self.module.config
        if config.model_type not in _LAST_MIXING:
            yield
            return
        path = _LAST_MIXING[config.model_type].format(last=config.num_hidden_layers - 1)
        with self.module.base_model.get_submodule(path).register_forward_hook(first):
            yield

    @contextmanager
    def _embeddings_of(self, texts: list[str]) -> Iterator[None]:
        """Shrinks the embedding table to the tokens of `texts`, which spares each step most of the table."""
        table = self.module.get_input_embeddings()
        tokens = {token for row in self._encoded(texts)["input_ids"] for token in row}
        used = sorted((tokens | {self.tokenizer.pad_token_id, table.padding_idx}) - {None})
        places = torch.zeros(len(table.weight), dtype=torch.long, device=self.device.name)
        places[used] = torch.arange(len(used), device=self.device.name)
        padding = None if table.padding_idx is None else used.index(table.padding_idx)
        small = torch.nn.Embedding.from_pretrained(
            table.weight.detach()[used], freeze=not table.weight.requires_grad, padding_idx=padding
        )
        small.register_forward_pre_hook(lambda _module, inputs: places[inputs[0]])
        self.module.set_input_embeddings(small)
        try:
            yield
        finally:
            table.weight.detach()[used] = small.weight.detach()
            self.module.set_input_embeddings(table)


class HfClassifier(HfModel):
    def __init__(self, folder: Path, device: Device, max_length: int, classes: int | None = None) -> None:
        """Loads a saved classifier, or with `classes` any model to train. A head of another size is drawn anew."""
        head = {} if classes is None else {"num_labels": classes}
        module = load_model(transformers.AutoModelForSequenceClassification, folder, device, **head)
        super().__init__(module, load_tokenizer(folder), device, max_length)
