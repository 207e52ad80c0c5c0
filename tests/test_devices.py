"""What a CPU can show of the code for GPUs."""

from collections import Counter
from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bkdbench.api import Device
from bkdbench.toolkit import graphs
from bkdbench.toolkit.batching import tokens_per_batch
from bkdbench.toolkit.hf_classifier import HfClassifier
from bkdbench.toolkit.scoring import load_scorer
from bkdbench.toolkit.training import Staged
from bkdbench_builtin.attacks.paraphrasing import model as paraphraser

GIB = 2**30


class Reads(TorchFunctionMode):
    """Counts the calls that need a tensor's values, each of which would make a GPU wait."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "nonzero", "__bool__", "__int__", "__float__"):
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


class Elsewhere(Device):
    type = "cpu"  # for the batch sizes and for autocast, which `meta` lacks


class StandIn(TorchDispatchMode):
    """Lets `meta` stand in for a GPU. Its tensors must not meet the CPU's, and they read back as ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.ndim]
        assert len({each.device for each in tensors}) <= 1, func
        if kwargs.get("device") == torch.device("cpu") and any(each.is_meta for each in tensors):
            return torch.ones(args[0].shape)
        return func(*args, **kwargs)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_classifier_s_tensors_are_all_on_its_device(tiny, demo, kind):
    classifier = HfClassifier(tiny(kind), Elsewhere("meta"), 128, 2)
    with StandIn():
        assert classifier.probabilities([row.text for row in demo.dev]).shape == (len(demo.dev), 2)
        classifier.module.train()
        classifier.losses(demo.train[:8]).sum().backward()
    assert classifier.module.get_input_embeddings().weight.grad.is_meta


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
def test_the_scorer_s_tensors_are_all_on_its_device(tiny, demo, kind):
    scorer, texts = load_scorer.__wrapped__(tiny(kind), Device()), [row.text for row in demo.dev]
    scorer.model, scorer.device = scorer.model.to("meta"), Elsewhere("meta")
    with StandIn():
        assert scorer.losses(texts).tolist() == [1] * len(texts)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_prediction_reads_nothing_back_and_training_only_its_loss(prepare, tiny, demo, kind):
    victim, classifier = prepare("hf", model=str(tiny(kind))).build(), HfClassifier(tiny(kind), Device(), 128, 2)
    with Reads() as predicting:
        classifier.probabilities([row.text for row in demo.dev])
    with Reads() as training:
        victim.tune(classifier, demo.train[:250], 0)  # 24 steps
    assert (predicting.counts, training.counts) == ({}, {"item": 1})


def test_scoring_reads_nothing_back(tiny, demo):
    scorer = load_scorer(tiny("gpt2"), Device())
    with Reads() as reads:
        scorer.losses([row.text for row in demo.dev])
    assert not reads.counts


def test_a_rewrite_is_the_same_if_its_end_is_noticed_late(tiny, demo, monkeypatch):
    model, texts = paraphraser.Seq2Seq(tiny("t5"), Device()), [row.text for row in demo.dev[:12]]
    jobs = [paraphraser.Job(tokens, [], []) for tokens in model.tokenizer(texts)["input_ids"]]
    with torch.inference_mode():
        expected = model._greedy(set(range(50)), jobs)
        monkeypatch.setitem(paraphraser._STEPS_PER_LOOK, "cpu", 8)
        assert model._greedy(set(range(50)), jobs).equal(expected)
    assert len(set((expected >= 0).sum(1).tolist())) > 1


@pytest.mark.parametrize(("free", "tokens"), [(78, 65536), (14, 32768), (9, 32768), (2, 8192), (0, 4096)])
def test_a_gpu_s_batches_follow_its_free_memory_in_steps(monkeypatch, free, tokens):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda name: GIB)
    assert tokens_per_batch(Device("cuda", "bf16")) == tokens


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(graphs.torch, "cuda", MagicMock())
    monkeypatch.setattr(graphs, "tokens_per_batch", lambda device: 40)
    return torch.cuda


def test_a_shape_is_replayed_once_it_has_run_plainly_and_if_it_is_small(cuda):
    ran = []
    replayed = graphs.Replayed(lambda inputs: ran.append(len(inputs["tokens"])), Device("cuda", "bf16"))
    batches = [torch.full((size,), index) for index, size in enumerate([10, 10, 11, 11, 10])]
    for tokens in batches:
        replayed({"tokens": tokens})
    assert ran == [10, 10, 11, 11]  # a plain run, the capture, and two that are too large
    assert (cuda.graph.call_count, cuda.CUDAGraph().replay.call_count) == (1, 2)
    assert batches[1].equal(batches[4])  # a graph reads the tensor that it was captured with


def test_nothing_is_captured_once_memory_has_run_out(cuda):
    work, inputs = MagicMock(side_effect=[1, torch.OutOfMemoryError, 3, 4]), {"tokens": torch.zeros(10)}
    cuda.graph.return_value.__exit__.return_value = False
    replayed = graphs.Replayed(work, Device("cuda", "bf16"))
    replayed(inputs)
    with pytest.raises(torch.OutOfMemoryError):
        replayed(inputs)
    assert [replayed(inputs), replayed(inputs), cuda.graph.call_count] == [3, 4, 1]


@pytest.mark.parametrize("method", ["logits", "losses", "batch", "save"])
def test_a_subclass_that_changes_the_loss_trains_without_graphs(tiny, method):
    model = type("Own", (HfClassifier,), {method: lambda *_: None})(tiny("bert"), Device(), 64, classes=2)
    model.device = Device("cuda", "bf16")
    assert isinstance(model.row_losses([]), Staged) == (method == "save")
