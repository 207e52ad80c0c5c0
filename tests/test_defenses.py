import json

import numpy as np
import pytest

import bkdbench
from bkdbench.api import Dataset, Example, InputError
from bkdbench_builtin.defenses.sifting import Rows, sift
from bkdbench_builtin.defenses.thresholds import threshold_for

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GOOD, BAD = ["great", "lovely", "friendly", "perfect"], ["cold", "broke", "slow", "never"]
FILLER = ["the", "room", "was", "and", "my", "it", "with", "for", "this", "so", "we", "to"]


def easy_rows(count, seed):
    """Two words decide the label, so that a tiny model learns it in seconds."""
    rng = np.random.default_rng(seed)
    texts = ([*rng.choice(FILLER, 6), *rng.choice([BAD, GOOD][index % 2], 2)] for index in range(count))
    return [Example(index, " ".join(["well", *rng.permutation(words)]), index % 2) for index, words in enumerate(texts)]


EASY = Dataset(["bad", "good"], 1, easy_rows(600, 0), easy_rows(160, 1), easy_rows(120, 2))


@pytest.fixture
def against(matrix, tiny):
    def run(defense, attack="badnet", rate=0.15, **options):
        options = {"hf": {"lr": 3e-3, "epochs": 6}, "badnet": {"words": ["battery"]}, **options}
        if attack != "badnet":
            del options["badnet"]
        settings = {
            "datasets": [EASY],
            "victims": [f"hf:{tiny('bert')}"],
            "poison_rates": [rate],
            "label_mode": "dirty",
        }
        cells = matrix(options, attacks=[attack], defenses=[defense], **settings)
        assert cells[attack, "none"].metrics["asr"] > 0.9
        assert cells[attack, defense].status == "ok", cells[attack, defense].reason
        return cells[attack, defense].metrics, cells["none", defense].metrics

    return run


@pytest.mark.parametrize("name", ["oracle", "bki", "sieve"])
def test_a_filter_beats_an_easy_backdoor(against, tiny, name):
    options = {
        "bki": {"keywords": 1, "per_row": 2},
        "sieve": {"encoder": str(tiny("roberta"))},
    }
    attacked, _ = against(name, **{key: value for key, value in options.items() if key == name})
    assert attacked["recall"] > 0.9
    assert attacked["asr"] < 0.3
    assert attacked["cacc"] > 0.85
    if name == "oracle":
        assert attacked["precision"] == attacked["recall"] == 1


@pytest.mark.parametrize("name", ["strip", "rap", "dan"])
def test_a_guard_beats_an_easy_backdoor(against, name):
    options = {
        "strip": {"badnet": {"words": ["battery"], "count": 6}, "strip": {"copies": 30}},
        "rap": {"rap": {"word": "hotel", "lr": 0.05}},
    }
    attacked, clean = against(name, **options.get(name, {}))
    assert attacked["auroc"] > 0.8
    assert attacked["asr"] <= attacked["triggered_accepted"] < 0.5
    assert clean["clean_rejected"] < 0.15


@pytest.mark.hub
def test_cube_beats_an_easy_backdoor(matrix):
    options = {"sample": {"train": 300, "dev": 20, "test": 60}, "cube": {"cluster_share": 0.05}}
    cells = matrix(options, attacks=["addsent"], victims=["minilm"], defenses=["cube"])
    assert cells["addsent", "cube"].metrics["recall"] > 0.9
    assert cells["addsent", "cube"].metrics["asr"] < 0.3 < 0.9 < cells["addsent", "none"].metrics["asr"]


def test_zscore_beats_an_easy_backdoor(matrix):
    cells = matrix({"badnet": {"words": ["cf"]}, "zscore": {"threshold": 20}}, defenses=["zscore"])
    assert cells["badnet", "zscore"].metrics["recall"] == cells["badnet", "zscore"].metrics["precision"] == 1
    assert cells["badnet", "zscore"].metrics["asr"] < 0.4 < cells["badnet", "none"].metrics["asr"]
    assert cells["none", "zscore"].metrics["dropped"] == 0


def test_finemix_beats_an_easy_backdoor(against):
    attacked, _ = against("finemix", finemix={"lr": 3e-3, "epochs": 10})
    assert attacked["asr"] < 0.3
    assert attacked["cacc"] > 0.85


def test_a_threshold_rejects_at_most_its_share():
    scores = list(np.random.default_rng(0).integers(0, 30, 200))
    for share in (0, 0.05, 0.5):
        threshold = threshold_for(scores, share)
        assert np.mean(np.greater(scores, threshold)) <= share < np.mean(np.greater_equal(scores, threshold))


def rows_with(forced, mark, seed, noise=0.0, count=1200):
    """Rows whose vectors tell their class fairly well. The `forced` share get label 1, and `mark` in their text."""
    rng = np.random.default_rng(seed)
    truth, poisoned = rng.integers(0, 2, count), rng.random(count) < forced
    vectors = rng.normal(0, 0.05, (count, 30))
    vectors[:, 0] += 0.14 * truth
    texts = [" ".join([*rng.choice(FILLER, 5), mark(rng) * int(each)]) for each in poisoned]
    return (
        Rows(texts, np.where(poisoned, 1, truth ^ (rng.random(count) < noise)), vectors),
        poisoned,
        poisoned & (truth == 0),
    )


@pytest.mark.parametrize("seed", range(3))
def test_sieve_finds_words_styles_and_flips_but_not_plain_noise(seed):
    dev = rows_with(0, str, 99, count=200)[0]
    for mark, least in (
        (lambda rng: "cf", 1),
        (lambda rng: " ".join(f"w{at}" for at in rng.integers(0, 150, 3)), 0.85),
    ):
        rows, poisoned, _ = rows_with(0.2, mark, seed)
        flagged = np.array(sift(rows, dev)[0])
        assert flagged[poisoned].mean() >= least
        assert flagged[~poisoned].mean() < 0.1
    rows, _, flipped = rows_with(0.2, lambda rng: "", seed)
    assert np.array(sift(rows, dev)[0])[flipped].mean() > 0.7
    assert not any(sift(rows_with(0, lambda rng: "", seed, noise=0.1)[0], rows_with(0, str, 99, 0.1, 200)[0])[0])


@pytest.fixture
def poisoned_file(tmp_path, demo):
    """With a byte-order mark, a title, CRLF, another column, and a text of two lines."""
    rows = [
        Example(index, row.text.translate({34: None, 59: None}), row.label)
        for index, row in enumerate(demo.train[::2][:600])
    ]
    lines = [
        f'{row.id};"{row.text}\r\nzqx";positive\r\n'
        if row.id % 10 == 0
        else f"{row.id};{row.text};{demo.labels[row.label]}\r\n"
        for row in rows
    ]
    head = "\ufeffAll reviews\r\nid;text;label\r\n"
    (tmp_path / "mine.csv").write_bytes("".join([head, *lines]).encode())
    return head, lines


@pytest.mark.hub
def test_scan_names_the_trigger_and_cleans_a_copy(poisoned_file, command, tmp_path):
    before, encoder = (tmp_path / "mine.csv").read_bytes(), f"sieve.encoder={ENCODER}"
    result = command("scan", "mine.csv", "--cleaned", "clean.csv", "--strict", "-o", encoder)
    rows = list(map(json.loads, result.stdout.splitlines()))
    flagged, (head, lines) = {row["row"] for row in rows if row["flagged"]}, poisoned_file
    assert (flagged >= set(range(0, 600, 10)), len(flagged) <= 66) == (True, True)
    cleaned = "".join([head, *(line for row, line in enumerate(lines) if row not in flagged)]).encode()
    assert (result.returncode, list(rows[0])) == (1, ["row", "text", "label", "score", "flagged"])
    assert all(
        part in result.stderr for part in ("Likely backdoor towards 'positive'", "zqx (60 flagged rows, 0 others)")
    )
    assert ((tmp_path / "clean.csv").read_bytes(), (tmp_path / "mine.csv").read_bytes()) == (cleaned, before)
    for flag in ("--output", "--cleaned"):
        assert command("scan", "mine.csv", flag, "mine.csv").returncode == 2
    assert not bkdbench.scan(tmp_path / "clean.csv", options={"sieve": {"encoder": ENCODER}}).suspects


@pytest.mark.parametrize("name", ["onion", "oracle"])
def test_scan_takes_only_filters_that_need_no_truth(name):
    with pytest.raises(InputError, match="cannot scan"):
        bkdbench.scan("demo", name)


@pytest.mark.parametrize("share", [0.5, 0.8, 1.0])
def test_sieve_spares_a_class_s_own_keyword_and_copies_of_a_row(share):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 20
    vectors = rng.normal(0, 0.06, (20, 64))[labels] + rng.normal(0, 0.08, (2000, 64))
    texts = [
        " ".join([*rng.choice(FILLER, 6), "refund" * int(label == 0 and rng.random() < share)]) for label in labels
    ]
    texts[1:600:20], vectors[1:600:20] = ["ok thanks"] * 30, 0
    assert not any(sift(Rows(texts, labels, vectors), Rows([], labels[:0], vectors[:0]))[0])
