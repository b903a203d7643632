import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import digit_files, nbl, offline
from test_image_datasets import write_hub_parquet

from libnbl.downloads import Unavailable, UrlFile, download_folder


@pytest.fixture
def server():
    """Serves `files` by path, with the headers that the hub's client needs."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = site.files.get(self.path)
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(site.files.get(self.path, b"")[: site.cut_at])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.cut_at, site.url = {}, None, f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def test_a_download_is_whole_and_checked_or_absent(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    server.files["/w"], server.cut_at = b"weights", 3
    good = UrlFile("w.pth", f"{server.url}/w", hashlib.md5(b"weights").hexdigest()[:8])
    with pytest.raises(Unavailable, match="closed early"):
        good.fetch()
    server.cut_at = None
    with pytest.raises(Unavailable, match=r"wrong checksum.*save it in"):
        UrlFile("w.pth", f"{server.url}/w", "00000000").fetch()
    assert list(download_folder().iterdir()) == []
    assert good.fetch().read_bytes() == b"weights"
    server.files.clear()
    assert good.fetch().read_bytes() == b"weights"


def test_plan_downloads_nothing_and_fetch_prepares_an_offline_run(server, tmp_path):
    for part, start in (("train", 0), ("test", 10)):
        contents = digit_files(0, start, start + 10) + digit_files(1, start, start + 10)
        write_hub_parquet(tmp_path / part, contents, [0] * 10 + [1] * 10, ["apple", "bear"], "fine_label")
        path = f"/datasets/uoft-cs/cifar100/resolve/main/cifar100/{part}-00000-of-00001.parquet"
        server.files[path] = (tmp_path / part).read_bytes()
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hub", "HF_HUB_CACHE": tmp_path / "hub"}
    online = offline(**hub, HF_HUB_OFFLINE=0)
    study = ["--dataset", "cifar100", "--backbone", "pixels", "--backbone", "simmim"]

    planned = nbl("plan", *study, cwd=tmp_path, env=online)
    assert "cifar100: a run will download" in planned
    assert "simmim_pretrain__vit_base__img224__800ep.pth from https://drive.google.com" in planned
    assert "Still missing: simmim" in nbl("fetch", *study, cwd=tmp_path, env=online, code=1)
    assert "cifar100: 20 training and 20 test rows" in nbl("plan", *study, cwd=tmp_path, env=offline(**hub))
    assert not (tmp_path / "runs").exists()
