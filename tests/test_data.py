import csv
import functools
import hashlib
import http.server
import io
import json
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bkdbench
from bkdbench.api import DatasetSpec, Device, Example, InputError, MethodError, RemoteFile
from bkdbench.data import downloads, models
from bkdbench.data.splits import stratified_sample
from bkdbench.toolkit import tables
from bkdbench.toolkit.pretrained import load_model
from bkdbench.toolkit.similarity import load_encoder


def load(name, files=None):
    return bkdbench.Registry().find(DatasetSpec, name).load(files)


def test_the_demo_is_large_balanced_and_leaks_nothing(demo):
    rows = [*demo.train, *demo.dev, *demo.test]
    assert len({row.text.lower() for row in rows}) == len(rows) == 2000
    assert Counter(row.label for row in demo.test) == {0: 150, 1: 150}


@pytest.mark.parametrize(
    ("name", "sizes", "target"),
    [
        ("sst2", [6920, 872, 1821], "positive"),
        ("ag", [11106, 10000, 7600], "world"),
        ("offenseval", [11915, 1323, 859], "not offensive"),
    ],
)
def test_the_published_datasets(public_data, workspace, name, sizes, target):
    data = load(name, workspace)
    assert [len(data.train), len(data.dev), len(data.test)] == sizes
    assert data.labels[data.target] == target
    assert {row.label for row in data.test} == set(range(len(data.labels)))


def test_a_hub_dataset_gets_a_dev_split(monkeypatch):
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(100)], "label": [0] * 50 + [1] * 50})
    monkeypatch.setattr(datasets, "load_dataset", lambda repo, config: {"train": split, "test": split})
    data = load("imdb")
    assert Counter(row.label for row in data.dev) == {0: 5, 1: 5}
    assert len({row.text for row in (*data.train, *data.dev)}) == len(data.train) + len(data.dev) == 100


@given(st.lists(st.integers(0, 3), min_size=1, max_size=200), st.integers(4, 100))
def test_samples_are_stratified_and_nested(labels, size):
    rows = [Example(index, "", label) for index, label in enumerate(labels)]
    sample = stratified_sample(rows, size)
    assert len(sample) == min(size, len(rows)) and set(sample) <= set(stratified_sample(rows, size + 7))
    for label, count in Counter(labels).items():
        taken = sum(row.label == label for row in sample)
        assert taken >= 1 and abs(taken - count * len(sample) / len(rows)) <= 3


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("BKDBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "rows.tsv").write_text("rows")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_a_file_is_downloaded_once_and_checked_each_time(server, tmp_path):
    file = RemoteFile("a/b.tsv", f"{server}/rows.tsv", hashlib.sha256(b"rows").hexdigest())
    assert downloads.fetch(file) == tmp_path / "data/a/b.tsv"
    (tmp_path / "rows.tsv").unlink()
    downloads.fetch(file).write_text("edited")
    with pytest.raises(InputError, match="SHA-256 differs"):
        downloads.fetch(file)
    assert (tmp_path / "data/a/b.tsv").read_text() == "edited"


def test_failed_downloads_leave_nothing_and_say_what_to_do(server, tmp_path):
    with pytest.raises(InputError, match="wrong SHA-256"):
        downloads.fetch(RemoteFile("b.tsv", f"{server}/rows.tsv", "0" * 64))
    with pytest.raises(InputError, match=r"absent\.tsv.*save it as .*b\.tsv"):
        downloads.fetch(RemoteFile("b.tsv", f"{server}/absent.tsv", "0" * 64))
    assert not list((tmp_path / "data").iterdir())


def test_pickled_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_text("")
    with pytest.raises(InputError, match="Pickles"):
        models.from_folder(str(tmp_path))


def test_no_kernel_comes_from_the_hub_even_if_the_config_names_one(tiny, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A kernel was asked for.")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("kernelize", "lazy_import_flash_attention"):
        monkeypatch.setattr(f"transformers.modeling_utils.{name}", refuse, raising=False)
    config = shutil.copytree(tiny("bert"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/attention"}))
    model = load_model(transformers.AutoModel, config.parent, Device()).train()
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")
    assert load_encoder(config.parent, Device())(["a fine film"]).shape == (1, 32)


@pytest.mark.parametrize(
    "change",
    [
        {"quantization_config": {"quant_method": "eetq"}},
        {"text_config": {"quantization_config": {"quant_method": "mxfp4"}}},
        {"model_type": "rwkv"},
    ],
)
def test_a_model_that_must_fetch_its_kernels_is_refused(tiny, tmp_path, monkeypatch, change):
    config = shutil.copytree(tiny("bert"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    with pytest.raises(MethodError, match="code from the Hub"):
        load_model(transformers.AutoModel, config.parent, Device())
    with pytest.raises(MethodError, match="code from the Hub"):
        load_encoder(config.parent, Device())


def test_a_repository_of_pickles_is_taken_from_its_conversion(tiny, tmp_path, monkeypatch):
    snapshots = {None: tmp_path, "refs/pr/3": tiny("bert")}
    parents = {"refs/pr/4": "an older commit", "refs/pr/3": tmp_path.name}
    offers = [SimpleNamespace(git_reference=reference) for reference in parents]
    monkeypatch.setattr(
        "huggingface_hub.list_repo_commits", lambda repo, revision: [None, SimpleNamespace(commit_id=parents[revision])]
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, revision, **_: snapshots[revision])
    monkeypatch.setattr("huggingface_hub.get_repo_discussions", lambda repo, **_: offers)
    assert models.download("some/model") == tiny("bert")


def test_a_model_folder_is_known_by_its_content(prepare, tiny, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    for file in tiny("bert").iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    key = prepare("hf", model=str(tiny("bert"))).key
    assert prepare("hf", model=str(copy)).key == key
    (copy / "config.json").write_text((copy / "config.json").read_text() + " ")
    assert prepare("hf", model=f"{copy}/").key != key


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "\ufeffone\r\n\r\ntwo \x0b\u2028 three", ["one", "two \x0b\u2028 three"]),
        (
            "a.tsv",
            'text\tlabel\n"open\tp\nsaid "so"\tn\nNA\tn\n12" wide\tp\n',
            ['"open', 'said "so"', "NA", '12" wide'],
        ),
        ("a.tsv", 'text\tlabel\n"said ""so"""\tp\n"two\nlines"\tn\n', ['said "so"', "two\nlines"]),
        ("a.tsv", "a fine old film \t 1\r\ndull , and slow \t 0", ["a fine old film", "dull , and slow"]),
        ("a.CSV", 'Export, May\n\nReview;Mood\n"bon; très";Good\n;\nbroke;bad \n', ["bon; très", "broke"]),
        (
            "a.csv",
            "Export;;\nid;Words;mood\n1;it is so good;up\n2;it is so bad;down\n",
            ["it is so good", "it is so bad"],
        ),
        ("a.csv", "sep=|\nlabel| TEXT \n1|a, b\n", ["a, b"]),
        ("a.csv", 'text\n"one, two"\nreview\nthree\n', ["one, two", "review", "three"]),
        ("a.csv", "text,label\nfine,1\ntext,0\n", ["fine", "text"]),
        ("a.csv", "text,spam,2024\nbuy,spam,1\nhi,ham,2\n", ["buy", "hi"]),
        ("a.tsv", 'text\tn\n"it starts\t1\nand ends"\t0\n', ['"it starts', 'and ends"']),
        (
            "a.tsv",
            "text\nthe plot is thin, but fun\nthe cast is good, so\n",
            ["the plot is thin, but fun", "the cast is good, so"],
        ),
        ("a.jsonl", '{"Text": "one"}\n\n{"text": "two", "n": 1}\n', ["one", "two"]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert bkdbench.read_texts(tmp_path / name) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n\n", "no rows"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("a.txt", b"x" * 100_001, "100,000 characters"),
        ("a.csv", b'text,label\nfine,1\n"open,0\nmore,1\n', "line 3: a quote mark"),
        ("a.csv", b"text,label\nfine,1\nslow, dull,0\n", "line 3: 3 fields"),
        ("a.csv", b"text,label\nfine,1\n,0\n", "line 3: the text is empty"),
        ("a.csv", b"one fine film\nanother film\n", "whether .* has a header"),
        ("a.csv", b"it is all right,neutral\nit is good,pos\nit is fine,pos\n", "whether .* has a header"),
        ("a.csv", b"the plot is fine,\nit is good,1\nit is bad,0\n", "whether .* has a header"),
        ("a.csv", b"left,right,n\nso it goes,on and on,1\n", "Which column"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "line 2: not JSON"),
        ("a.jsonl", b"[1]", "must be an object"),
        ("a.parquet", b"no", "not a Parquet file"),
        ("a.xlsx", b"PK", r"must be a \.txt"),
    ],
)
def test_files_that_cannot_be_read_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        bkdbench.read_texts(tmp_path / name)


def test_parquet_and_the_size_limit(tmp_path, monkeypatch):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"a": ["x"], "b": ["y"]}), tmp_path / "a.parquet")
    assert bkdbench.read_texts(tmp_path / "a.parquet", "B") == bkdbench.read_texts(tmp_path / "a.parquet", "2") == ["y"]
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="limit"):
        bkdbench.read_texts(tmp_path / "a.parquet")


@given(
    st.lists(st.text('ab ,;|"\n', max_size=12).filter(str.strip).map(str.strip), min_size=1), st.sampled_from(",;\t")
)
def test_what_a_spreadsheet_writes_reads_back(tmp_path_factory, texts, separator):
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    path = tmp_path_factory.getbasetemp() / "sheet.csv"
    path.write_bytes(content.getvalue().encode())
    assert bkdbench.read_texts(path) == texts
