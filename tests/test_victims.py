import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bkdbench.api import Device, Example, MethodError
from bkdbench.toolkit.batching import training_batches
from bkdbench.toolkit.classifier import TorchClassifier
from bkdbench.toolkit.device import seeded
from bkdbench.toolkit.hf_classifier import HfClassifier
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.training import fit

TRANSFORMERS = ["bert", "distilbert", "roberta", "albert", "xlnet", "gpt2"]


def marked(rows):
    """Three classes, which a repeated word gives away."""
    words = ("good ", "bad ", "film ")
    return [Example(row.id, words[row.id % 3] * 6 + row.text[: row.id % 9], row.id % 3) for row in rows]


@pytest.mark.parametrize("kind", [*TRANSFORMERS, "lstm", "bow"])
def test_a_victim_learns_and_reads_back_and_ignores_its_batch(prepare, tiny, demo, tmp_path, kind):
    if kind in TRANSFORMERS:
        victim = prepare("hf", model=str(tiny(kind)), lr=2e-3, epochs=5, batch_size=16).build()
    else:
        victim = prepare(kind).build()
    trained, test = victim.train(marked(demo.train[:480]), [], 3, seed=0), marked(demo.dev[:40])
    texts = [row.text for row in test]
    probabilities = trained.probabilities(texts)
    assert np.mean(probabilities.argmax(1) == [row.label for row in test]) > 0.8
    trained.save(tmp_path)
    loaded = victim.load(tmp_path)
    np.testing.assert_allclose(loaded.probabilities(texts), probabilities, atol=1e-6)
    np.testing.assert_allclose([loaded.probabilities([text])[0] for text in texts], probabilities, atol=1e-5)
    assert loaded.probabilities(["", "word " * 3000]).sum() == pytest.approx(2)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_logits_are_the_plain_model_s(tiny, demo, kind):
    classifier, texts = HfClassifier(tiny(kind), Device(), 512, 2), [row.text for row in demo.dev[:5]]
    expected = classifier.module(**classifier.tokenizer(texts, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(classifier.logits(texts), expected)
    assert classifier.hidden_states(texts).shape == (5, 2, 32)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_training_on_the_used_embeddings_is_training_on_all(prepare, tiny, demo, kind):
    def trained(method):
        with seeded(0, Device()):
            classifier = HfClassifier(tiny(kind), Device(), 512, 2)
        method(classifier, demo.train[:96], TrainingOptions(lr=1e-3), 0, prepare("bow"))
        return classifier.module.state_dict()

    torch.testing.assert_close(trained(HfClassifier.fit), trained(TorchClassifier.fit), atol=1e-5, rtol=0)


def test_a_classifier_with_other_classes_gets_a_new_head(tiny, tmp_path):
    HfClassifier(tiny("bert"), Device(), 512, 2).save(tmp_path)
    assert HfClassifier(tmp_path, Device(), 512, 5).probabilities(["fine"]).shape == (1, 5)


def test_characters_read(tiny):
    short, long = "a film", "a " * 50
    assert HfClassifier(tiny("bert"), Device(), 8, 2).characters_read([short, long]) == [len(short), len("a " * 6) - 1]


def test_bow_with_an_empty_class(prepare):
    rows = [Example(0, "red", 0), Example(1, "blue", 2)]
    assert prepare("bow").build().train(rows, [], 3, 0).probabilities(["red", "blue"]).argmax(1).tolist() == [0, 2]


@given(st.lists(st.integers(1, 50), max_size=300), st.integers(1, 9))
def test_an_epoch_holds_each_row_once(lengths, size):
    batches = training_batches(lengths, size, random.Random(0))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert sum(len(batch) != size for batch in batches) <= 1


def fitted(context, room, scale=1.0):
    torch.manual_seed(0)
    layer, x, y = torch.nn.Linear(4, 1), torch.randn(70, 4), torch.randn(70) * scale

    def losses(batch):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return (layer(x[batch])[:, 0] - y[batch]).square()

    fit(layer, losses, [1] * 70, TrainingOptions(lr=0.05), 0, context)
    return layer.weight


def test_running_out_of_memory_keeps_the_optimiser_s_batches(prepare):
    torch.testing.assert_close(fitted(prepare("bow"), room=5), fitted(prepare("bow"), room=32))


def test_divergence_is_an_error(prepare):
    with pytest.raises(MethodError, match="diverged"):
        fitted(prepare("bow"), room=32, scale=float("inf"))
