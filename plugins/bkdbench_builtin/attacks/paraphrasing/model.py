"""The torch half of a paraphraser: tuning a seq2seq model on pairs, and writing with it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn import functional

from bkdbench.api import Context, Device
from bkdbench.toolkit.batching import infer_in_batches
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.pretrained import load_model, load_tokenizer, quietly
from bkdbench.toolkit.training import fit

_MAX_TOKENS = 160
_MIN_STEPS = 100  # so that a short file of pairs is learnt too


class Seq2Seq:
    def __init__(self, folder: Path, device: Device) -> None:
        self.module = load_model(transformers.AutoModelForSeq2SeqLM, folder, device)
        self.tokenizer, self.device = load_tokenizer(folder), device
        self.start, self.end = self.module.config.decoder_start_token_id, self.tokenizer.eos_token_id

    def tune(self, pairs: Sequence[tuple[str, str]], options: TrainingOptions, context: Context) -> None:
        # Frozen, the words that the pairs lack stay as easy to copy as those that they hold.
        self.module.get_input_embeddings().requires_grad_(False)
        for layer in self.module.modules():  # a few hundred steps are too few to overfit in
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
            elif isinstance(getattr(layer, "dropout", None), float):
                layer.dropout = 0.0
        sources, targets = (self._tokens(texts) for texts in zip(*pairs, strict=True))

        def losses(batch: list[int]) -> torch.Tensor:
            inputs, mask = self._padded([sources[index] for index in batch])
            labels, scored = self._padded([targets[index] for index in batch])
            written = functional.pad(labels[:, :-1], (1, 0), value=self.start)
            logits = self.module(inputs, attention_mask=mask, decoder_input_ids=written, use_cache=False).logits
            each = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
            return (each.view_as(labels) * scored).sum(1) / scored.sum(1)

        epochs = max(options.epochs, math.ceil(_MIN_STEPS / math.ceil(len(pairs) / options.batch_size)))
        lengths = [len(source) + 2 * len(target) for source, target in zip(sources, targets, strict=True)]
        fit(self.module, losses, lengths, options.model_copy(update={"epochs": epochs}), 0, context)

    def save(self, folder: Path) -> None:
        with quietly():
            self.module.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def rewrite(self, texts: Sequence[str], opening: str) -> list[str | None]:
        """Greedy rewrites that begin with `opening`. None for one that does not end in time, or is too long."""
        sources, forced = self._tokens(texts), self.tokenizer(opening, add_special_tokens=False)["input_ids"]
        rows = infer_in_batches(sources, list(map(len, sources)), partial(self._greedy, forced), self.device)
        written = [row.tolist() for row in rows]
        return [
            self.tokenizer.decode(row[: row.index(self.end)], clean_up_tokenization_spaces=False)
            if self.end in row and len(source) < _MAX_TOKENS
            else None
            for row, source in zip(written, sources, strict=True)
        ]

    def _greedy(self, opening: list[int], sources: list[list[int]]) -> torch.Tensor:
        """Unlike `generate`, drops each row from the batch as it ends, and gives each its own limit."""
        inputs, mask = self._padded(sources)
        limits = mask.sum(1) * 3 // 2 + 20
        written = torch.full((len(sources), int(limits.max())), -1, device=inputs.device)
        encoded = self.module.get_encoder()(inputs, attention_mask=mask).last_hidden_state
        rows = torch.arange(len(sources), device=inputs.device)
        latest, cache = torch.full_like(rows, self.start), None
        for step in range(written.shape[1]):
            output = self.module(
                encoder_outputs=(encoded,),
                attention_mask=mask,
                decoder_input_ids=latest[:, None],
                past_key_values=cache,
                use_cache=True,
            )
            cache = output.past_key_values
            latest = torch.full_like(rows, opening[step]) if step < len(opening) else output.logits[:, -1].argmax(-1)
            written[rows, step] = latest
            going = ((latest != self.end) & (step + 1 < limits[rows])).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(rows):
                cache.batch_select_indices(going)
                rows, latest, encoded, mask = rows[going], latest[going], encoded[going], mask[going]
        return written

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), truncation=True, max_length=_MAX_TOKENS)["input_ids"])

    def _padded(self, rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = self.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        return batch["input_ids"].to(self.device.name), batch["attention_mask"].to(self.device.name)
