"""The files that the authors of StyleBkd and Hidden Killer released. This module does not import torch."""

from bkdbench.api import Files, RemoteFile

_COMMITS = {
    "StyleAttack": "e7cd03b7ea870dca1878f7c2c232d111aee5bbed",
    "HiddenKiller": "a08e959e228327baa0c2906bf943e99a3c89961c",
}

_SHA256SUMS = """
d4c8e22d55e6c57224744fbf53f1bf919e0616f90b4c5c7c3ba0eb41b23e4f5f  HiddenKiller/data/clean/offenseval/dev.tsv
d68274569f59fe6ca493b85dd531a8aab31da5ef02bf797a631ce29d9da136f3  HiddenKiller/data/clean/offenseval/test.tsv
d431d5c1aebbaae506c45924b9f22d0d2ff5278e37d946681f80ee0d9afc2837  HiddenKiller/data/clean/offenseval/train.tsv
fdae8eadd02beecab2af2ee9b411bc3412560af06366398d097f70906853bc99  HiddenKiller/data/scpn/20/sst-2/test.tsv
c9592da1909dd4cd2461284304001fce30126e2c68d896001116b7fb0c4ed991  HiddenKiller/data/scpn/20/sst-2/train.tsv
2d37eda7abf2c817fa7983b7421021b80ca9d662a7d3ff50fe724ce3cf6b4cbd  StyleAttack/data/clean/ag/dev.tsv
b0ad9c2388cf05bf3e7153787f2cb0b8abc9b79e33b9cb84de9733b1e5b77579  StyleAttack/data/clean/ag/test.tsv
b7670378b280a8ee5df6299eee95aafda0ef5bf1c03687043c9e79f1aec51186  StyleAttack/data/clean/ag/train.tsv
ccd5777a7bdbbf467afd973f5eaa292b5d2e030bf042591a716fd587b39c1224  StyleAttack/data/clean/sst-2/dev.tsv
3018cb76b1046d70c147e234cb8e6ffa8d83ae937cf6ce8199f1bf11aeb90a12  StyleAttack/data/clean/sst-2/test.tsv
601d94f4671085e0b6ca7d96d8d1e92e469c02509f65bcc3a22a3ade32827151  StyleAttack/data/clean/sst-2/train.tsv
1c03b309ab7ffc01b30d2e7a868651d4a252222b6d6279510d3d7514917065ca  StyleAttack/data/transfer/bible/ag/dev.tsv
22bbafc9a8b1fa9f1055aa4940c233a0f6aadc00cd40fb30742a5f57b4e289d4  StyleAttack/data/transfer/bible/ag/test.tsv
bc98bb5028079385e8fb6b9d31126846101f9aa63fabd9cc40c8aab3b24ff577  StyleAttack/data/transfer/bible/ag/train.tsv
8df0453ce254746f837bcfa15aa31f55bc6c90a0e92d01b08fbbb98650c6da2e  StyleAttack/data/transfer/bible/sst-2/dev.tsv
d5cb9acf9991540f3d091f1467199b0f0544447a5a9dbc1c12be268eefe301f6  StyleAttack/data/transfer/bible/sst-2/test.tsv
729ba29f801042b0d864ded599078c860b985a1a7bd1c5fafb2b244221c30538  StyleAttack/data/transfer/bible/sst-2/train.tsv
5c92d7ca20d405cc93fefc1761d97e67078a521856e81b1aa26bfc3415d24608  StyleAttack/data/transfer/lyrics/sst-2/dev.tsv
c84156da1af12bf711500b636e3f9c723d802cc6fdfb055151d4e5fd60a15b8b  StyleAttack/data/transfer/poetry/sst-2/dev.tsv
fafec024a21a0a021bd636aa5b332bdb6c698b42636aaafe7730ef022ff5b0e7  StyleAttack/data/transfer/shakespeare/sst-2/dev.tsv
a10a8bcfb79de8139a588fa2376ed4c1054052de337ae32102620e70173443ba  StyleAttack/data/transfer/tweets/sst-2/dev.tsv
"""
_SHA256 = {path: sha256 for sha256, path in map(str.split, _SHA256SUMS.strip().splitlines())}


def published_file(path: str) -> RemoteFile:
    """The file at `REPOSITORY/PATH`."""
    repository, _, inside = path.partition("/")
    url = f"https://raw.githubusercontent.com/thunlp/{repository}/{_COMMITS[repository]}/{inside}"
    return RemoteFile(path, url, _SHA256[path])


def read_published(files: Files, path: str) -> list[tuple[str, int]]:
    """Each row's text and label. Quote marks are plain text in these files, and a rewrite may be blank."""
    lines = files.data_file(published_file(path)).read_text("utf-8").split("\n")[1:]
    return [(text.strip(), int(label)) for text, _, label in (line.rpartition("\t") for line in lines if line.strip())]
