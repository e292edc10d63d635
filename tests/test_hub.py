"""Hub ids, against a small stand-in for the hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import flat

import diffusion_jax as dj
from diffusion_jax.sampling.fitted import Fitted
from diffusion_jax.storage.fits import fits_place, write_fit
from diffusion_jax.storage.sources import locate

COMMIT = "c0ffee" + "0" * 34


@contextlib.contextmanager
def serving(folder, requests):
    files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}
    listing = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    pages = {f"/some/model/resolve/{COMMIT}/{name}": data for name, data in files.items()}
    pages["/api/models/some/model/revision/main"] = json.dumps(info).encode()
    pages[f"/api/models/some/model/tree/{COMMIT}"] = json.dumps(listing).encode()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(path := self.path.split("?")[0])
            body = pages.get(path, b"")
            self.send_response(200 if body else 404)
            if not body:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if COMMIT in path else "RepoNotFound"
                )
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(params, tmp_path, monkeypatch):
    """Serves a model that has only the fp16 file name. Gives the requests, and a way to stop."""
    dj.export(params, folder := tmp_path / "served", "diffusers")
    (weights,) = folder.rglob("*.safetensors")
    weights.rename(weights.with_suffix(".fp16.safetensors"))
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(serving(folder, requests := []))
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield requests, stack.close


def test_a_hub_model_loads_keeps_its_fits_and_then_needs_no_hub(params, hub):
    _, stop = hub
    loaded, fit = dj.load("some/model"), Fitted((900.0,), ((0.0, 1.0),))
    np.testing.assert_array_equal(flat(loaded), flat(params))
    (folder := fits_place(locate("some/model")).local).mkdir(parents=True)
    stored = write_fit(folder, loaded, fit)
    stop()
    assert dj.load("some/model").spec.fits == (fit,)
    stored.unlink()


def test_a_missing_model_or_hub_is_one_line(hub, refused):
    _, stop = hub
    assert "404" in refused(["--mode=sample", "--model=some/other"])
    stop()
    line = refused(["--mode=sample", "--model=some/model"])
    assert "could not be fetched" in line and "refused" in line


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, refused):
    requests, _ = hub
    assert "no checkpoint" in refused(["--mode=sample", "--model=served/typo"])
    assert "no checkpoint" in refused(["--mode=sample", "--workdir=some/model"])
    assert not requests
