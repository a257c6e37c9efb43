"""Files on disk are used, and others are fetched: here from a server on the loopback interface."""

import bz2
import gzip
import hashlib
import io
import struct
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import MissingFileError
from tests.oracle import on_both

PIXELS = np.arange(4 * 784).astype(np.uint8)
MNIST = {
    f"{part}-{kind}-ubyte": content
    for part in ("train", "t10k")
    for kind, content in {
        "images-idx3": struct.pack(">4I", 2051, 4, 28, 28) + PIXELS.tobytes(),
        "labels-idx1": struct.pack(">2I", 2049, 4) + bytes([3, 1, 4, 1]),
    }.items()
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves `files`, and notes the paths that it is `asked` for. "/short" breaks off."""
    state = SimpleNamespace(files={}, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            content = state.files.get(self.path, b"")
            self.send_response(200 if self.path in state.files else 404)
            self.send_header("Content-Length", str(len(content) + (self.path == "/short")))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        for name, value in {
            "MXNET_GLUON_REPO": state.url,
            "MXNET_HOME": str(tmp_path),
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield state
        running.shutdown()


def test_a_file_is_fetched_once_unless_it_is_wrong(server):
    server.files["/a/file.txt"], url = b"right", f"{server.url}/a/file.txt"
    for _ in range(2):
        assert mx.test_utils.download(url, dirname="new") == "new/file.txt"
    assert len(server.asked) == 1
    Path("new/file.txt").write_bytes(b"wrong")
    path = mx.gluon.utils.download(url, "new", sha1_hash=hashlib.sha1(b"right").hexdigest())
    assert Path(path).read_bytes() == b"right"


@pytest.mark.parametrize(
    ("path", "sha1", "cause"),
    [("/absent", None, "404"), ("/short", None, "closed 1 bytes early"), ("/whole", "00", "SHA-1")],
)
def test_a_failed_download_names_its_cause_and_leaves_the_old_file(server, path, sha1, cause):
    server.files |= {"/short": b"new", "/whole": b"new"}
    Path("file").write_bytes(b"old")
    with pytest.raises(MissingFileError, match=f"'file' could not be downloaded.*{cause}"):
        mx.gluon.utils.download(server.url + path, "file", True, sha1, retries=1)
    assert [(each.name, each.read_bytes()) for each in Path().iterdir()] == [("file", b"old")]
    assert len(server.asked) == 2


def test_mnist_is_fetched_for_gluon_and_then_serves_the_other_helpers(server):
    server.files = {
        f"/gluon/dataset/mnist/{name}.gz": gzip.compress(data) for name, data in MNIST.items()
    }
    assert [mx.gluon.data.vision.MNIST(train=train)[2][1] for train in (True, False)] == [4, 4]
    assert mx.test_utils.get_mnist()["test_label"].tolist() == [3, 1, 4, 1]
    mx.test_utils.get_mnist_ubyte()
    assert {path.name: path.read_bytes() for path in Path("data").iterdir()} == MNIST
    assert len(server.asked) == 4


def test_mnist_on_disk_gives_what_mxnet_does(mxnet, server):
    Path("data").mkdir()
    for name, content in MNIST.items():
        Path("data", name).write_bytes(content)
        Path(f"{name}.gz").write_bytes(gzip.compress(content))

    def run(mx):
        iterators = mx.test_utils.get_mnist_iterator(4, (1, 28, 28))
        batches = [each.next() for each in iterators]
        return mx.test_utils.get_mnist(), [(b.data[0].shape, b.data[0].sum()) for b in batches]

    on_both(mxnet, run)
    assert server.asked == []


def test_archives_are_unpacked(server):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("set/a.txt", "a")
    server.files = {"/set.zip": archive.getvalue(), "/b.bz2": bz2.compress(b"b")}
    for _ in range(2):
        mx.test_utils.get_zip_data("data", f"{server.url}/set.zip", "set.zip")
        mx.test_utils.get_bz2_data("data", "b", f"{server.url}/b.bz2", "b.bz2")
    assert [Path("data", name).read_text() for name in ("set/a.txt", "b")] == ["a", "b"]
    assert len(server.asked) == 2
