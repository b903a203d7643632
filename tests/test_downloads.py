import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download
from support import digit_files, nbl, offline
from test_image_datasets import write_hub_parquet

from libnbl.downloads import HubFile, Unavailable, UrlFile


@pytest.fixture
def server():
    """Serves `files` by path, with the headers that the hub's client needs."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = site.files.get(self.path)
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.send_header("ETag", hashlib.sha256(site.published or content or b"").hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            site.requests += 1
            self.wfile.write(site.files.get(self.path, b"")[: site.cuts.pop() if site.cuts else None])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.cuts, site.requests, site.url = {}, [], 0, f"http://127.0.0.1:{site.server_port}"
        site.published = None
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def test_a_download_is_whole_and_checked_or_absent(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NBL_DOWNLOADS", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    server.files["/w"], server.cuts = b"weights", [3] * 3
    good = UrlFile("w.pth", f"{server.url}/w", hashlib.md5(b"weights").hexdigest()[:8])
    with pytest.raises(Unavailable, match="closed early"):
        good.fetch()
    with pytest.raises(Unavailable, match=r"wrong checksum.*save it in"):
        UrlFile("w.pth", f"{server.url}/w", "00000000").fetch()
    assert list(tmp_path.iterdir()) == []
    server.cuts = [3]
    assert good.fetch().read_bytes() == b"weights"
    assert server.requests == 3 + 3 + 2
    assert good.fetch().read_bytes() == b"weights"
    assert server.requests == 8


def test_a_full_checksum_is_checked_to_its_last_digit(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("libnbl.downloads._RETRIES", 0)
    server.files["/w"], md5 = b"weights", hashlib.md5(b"weights").hexdigest()
    with pytest.raises(Unavailable, match="wrong checksum"):
        UrlFile("a/w.pth", f"{server.url}/w", md5[:-1] + "x").fetch()
    path = UrlFile("a/w.pth", f"{server.url}/w", md5).fetch()
    assert path.read_bytes() == b"weights"
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode


def test_offline_mode_makes_no_request(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Unavailable, match=r"^get w.pth from"):
        UrlFile("w.pth", f"{server.url}/w").fetch()
    assert server.requests == 0


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Points the hub's client at the server, with an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", partial(hf_hub_download, endpoint=server.url))
    return server


def test_a_hub_file_falls_back_only_if_the_repository_lacks_it(hub):
    for repository, name in (("old", "w.bin"), ("new", "w.bin"), ("new", "w.safetensors")):
        hub.files[f"/me/{repository}/resolve/main/{name}"] = name.encode()
    old, new = (HubFile(f"me/{name}", "w.safetensors", fallbacks=("w.bin",)) for name in ("old", "new"))
    assert old.fetch().read_bytes() == b"w.bin"
    assert old.find().read_bytes() == b"w.bin"
    HubFile("me/new", "w.bin").fetch()
    assert new.find() is None
    assert new.fetch().read_bytes() == b"w.safetensors"
    with pytest.raises(Unavailable, match=r"from me/none .*the hub has no such file"):
        HubFile("me/none", "w.safetensors", fallbacks=("w.bin",)).fetch()


def test_a_damaged_hub_file_is_not_kept(hub):
    file, path = HubFile("me/net", "w.bin"), "/me/net/resolve/main/w.bin"
    hub.files[path], hub.published = b"weighty", b"weights"
    with pytest.raises(Unavailable, match="wrong checksum"):
        file.fetch()
    assert file.find() is None
    hub.files[path] = b"weights"
    assert file.fetch().read_bytes() == b"weights"


def test_plan_downloads_nothing_and_fetch_prepares_an_offline_run(server, tmp_path):
    for part, start in (("train", 0), ("test", 10)):
        contents = digit_files(0, start, start + 10) + digit_files(1, start, start + 10)
        write_hub_parquet(tmp_path / part, contents, [0] * 10 + [1] * 10, ["apple", "bear"], "fine_label")
        path = f"/datasets/uoft-cs/cifar100/resolve/main/cifar100/{part}-00000-of-00001.parquet"
        server.files[path] = (tmp_path / part).read_bytes()
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hub", "HF_HUB_CACHE": tmp_path / "hub"}
    online = offline(**hub, HF_HUB_OFFLINE=0, HF_HUB_ETAG_TIMEOUT=10**9)  # A timeout that is meant as none.
    study = ["--dataset", "cifar100", "--backbone", "pixels", "--backbone", "simmim"]

    planned = nbl("plan", *study, cwd=tmp_path, env=online)
    assert "cifar100: a run will download" in planned
    assert "simmim_pretrain__vit_base__img224__800ep.pth from https://drive.google.com" in planned
    assert "Still missing: simmim" in nbl("fetch", *study, cwd=tmp_path, env=online, code=1)
    assert "cifar100: 20 training and 20 test rows" in nbl("plan", *study, cwd=tmp_path, env=offline(**hub))
    assert not (tmp_path / "runs").exists()
