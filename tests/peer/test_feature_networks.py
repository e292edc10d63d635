"""The feature networks and distances, against pytorch-fid, torch-fidelity and transformers."""

import json

import numpy as np
import pytest
import torch
from helpers import normal, pixels
from PIL import Image
from pytorch_fid import inception
from torch_fidelity import metric_isc, metric_kid, metric_prc
from transformers import BitImageProcessorPil, Dinov2Model

import diffusion_jax as dj
from diffusion_jax.cli import main


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """pytorch-fid's network, and its random weights in the stream format of the 2019 file."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *a, **k: None)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *a: None)
        whole = inception.fid_inception_v3().requires_grad_(False)
        patch.setattr(inception, "fid_inception_v3", lambda: whole)
        network = inception.InceptionV3()
    for layer in whole.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1.5), layer.bias.uniform_(0.5, 1)
            layer.momentum = 1
    # Statistics of real activations, or the features would fade to the same for every image.
    network.train()(torch.cat([to_torch(blotches(side)) for side in (32, 32)]))
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(whole.state_dict(), path, _use_new_zipfile_serialization=False)
    return network.eval(), whole, path


def blotches(height, width=None, channels=3):
    size = (width or height, height)
    smooth = [Image.fromarray(pixels(n, 4 * n, 4 * n, 3)).resize(size) for n in (1, 3, 8)]
    return np.stack(smooth)[..., :channels]


def to_torch(images):
    return torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255


@pytest.mark.parametrize("shape", [(32, 32, 3), (400, 28, 1)])
def test_inception_matches_pytorch_fid_resizing_included(peer, shape):
    theirs, whole, path = peer
    images, network = blotches(*shape), dj.feature_network("inception", path)
    expected, ours = theirs(to_torch(images))[0].flatten(1), dj.features(network, images)
    print(
        f"largest difference in Inception's features: {np.abs(ours - expected.numpy()).max():.1e}"
    )
    assert expected.std(0).mean() > 0.05 and not network.standard
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(network.logits(ours), expected @ whole.fc.weight.T, atol=1e-4)


def test_the_default_metrics_through_the_command(peer, tmp_path):
    theirs, whole, _ = peer
    torch.save(whole.state_dict(), tmp_path / "zipped.pth")
    sets = {"samples": pixels(0, 10, 32, 32, 3), "reference": pixels(1, 6, 32, 32, 3) // 2}
    for name, images in sets.items():
        np.savez(tmp_path / f"{name}.npz", images)
    flags = [f"--{name}={tmp_path}/{name}.npz" for name in sets]
    flags += [f"--inception_weights={tmp_path}/zipped.pth", f"--output={tmp_path}/scores.json"]
    assert main(["--mode=eval", *flags]) == 0
    record = json.loads((tmp_path / "scores.json").read_text())
    expected = dj.frechet_distance(*(theirs(to_torch(x))[0].flatten(1) for x in sets.values()))
    assert record["metrics"]["fid"] == pytest.approx(expected, rel=1e-4)
    assert {"inception_score", "kid", "precision", "recall", "copies"} < record["metrics"].keys()
    assert any("not FID's Inception weights" in note for note in record["notes"])


def test_dinov2_matches_transformers_with_the_real_weights():
    name, images = "facebook/dinov2-small", blotches(32, 48)
    square = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    inputs = BitImageProcessorPil.from_pretrained(name, **square)([*images], return_tensors="pt")
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained(name)(**inputs).pooler_output.numpy()
    error = np.abs(dj.features(dj.feature_network("dinov2"), images) - expected).max()
    print(f"largest difference in DINOv2's features: {error:.1e}")
    assert error < 1e-4


def test_distances_match_torch_fidelity():
    a, b = normal(0, 200, 16).astype(float), 0.3 + normal(1, 200, 16).astype(float)
    kid = metric_kid.kernel_mmd(a, b)
    assert dj.kernel_distance(a, b).mean == pytest.approx(kid, rel=1e-9)
    shares = metric_prc.calculate_precision_recall_full(torch.tensor(a), torch.tensor(b))
    assert dj.precision_recall(a, b) == pytest.approx(shares)
    score, _ = metric_isc.isc_features_to_metric(torch.tensor(a), splits=1).values()
    assert dj.inception_score(a, splits=1).mean == pytest.approx(score, rel=1e-9)
