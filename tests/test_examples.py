import runpy

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

import diffusion_jax as dj


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_each_example_draws_its_picture(script, params, tmp_path, monkeypatch):
    dj.export(params, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(script), "model"])
    runpy.run_path(str(script))
    first_image = np.asarray(Image.open(f"{script.stem}.png"))[2:10, 2:10]
    assert first_image.std() > 10
