"""Fetching the feature networks' published weights, and putting them in our layout."""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float64

from diffusion_jax.errors import InputError, gist, require_one_of
from diffusion_jax.files import cache_folder, local_path
from diffusion_jax.metrics.dinov2 import GRID, PATCH, DINOv2
from diffusion_jax.metrics.features import FeatureNetwork
from diffusion_jax.metrics.inception import Inception
from diffusion_jax.storage.records import read_json
from diffusion_jax.storage.sources import locate
from diffusion_jax.storage.tensors import Tensors, checked, read_tensors

NetworkName = Literal["inception", "dinov2"]

INCEPTION_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
BATCH_NORM, BATCH_NORM_EPSILON = ("weight", "bias", "running_mean", "running_var"), 1e-3
DEFAULT_DINOV2, PUBLISHED_DINOV2 = "facebook/dinov2-small", "facebook/dinov2-large"
PUBLISHED_SIZE = 1024, 24  # ViT-L's width and depth
DINOV2_LAYERS = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    **{"out": "attention.output.dense", "fc1": "mlp.fc1", "fc2": "mlp.fc2"},
}


def feature_network(name: NetworkName, weights: str | os.PathLike[str] = "") -> FeatureNetwork:
    """Downloads it once, unless `weights` says where it is. No code in the files is run.

    Args:
      name: "inception" or "dinov2".
      weights: for Inception, a copy of pytorch-fid's file. For DINOv2, a hub id or a folder that
        transformers saved; by default, facebook/dinov2-small.
    """
    require_one_of("feature network", name, get_args(NetworkName))
    if name == "dinov2":
        return _read_dinov2(weights or DEFAULT_DINOV2)
    return _read_inception(local_path(weights) if weights else _download_inception())


def _download_inception() -> Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    folder, name = cache_folder("weights"), INCEPTION_URL.rpartition("/")[2]
    try:
        return Path(pooch.retrieve(INCEPTION_URL, f"sha256:{INCEPTION_SHA256}", name, folder))
    except (OSError, ValueError) as error:  # the latter, for another SHA-256
        raise InputError(
            f"Inception's weights could not be downloaded ({gist(error)[:100]}); fetch "
            f"{INCEPTION_URL} and name it as inception_weights, or use the metric fd_dinov2"
        ) from None


def _read_inception(path: Path) -> FeatureNetwork:
    module, pixels = Inception(), np.zeros((1, 1, 1, 3), np.uint8)
    ours = flatten_dict(jax.eval_shape(module.init, jax.random.key(0), pixels)["params"], sep=".")
    layers = [name.removesuffix(".kernel") for name in ours if name.endswith(".kernel")]
    classifier = ours["classifier"].shape[::-1]
    shapes = {"fc.weight": classifier, "fc.bias": classifier[:1]}
    for layer in layers:
        rows, columns, inputs, outputs = ours[f"{layer}.kernel"].shape
        shapes[f"{layer}.conv.weight"] = outputs, inputs, rows, columns
        shapes |= {f"{layer}.bn.{name}": (outputs,) for name in BATCH_NORM}
    stored = {k: v for k, v in read_tensors(path).items() if not k.endswith("num_batches_tracked")}
    theirs = checked(path, stored, shapes, "FID's Inception network")

    weights = {"classifier": theirs["fc.weight"].T}
    for layer in layers:
        scale, bias, mean, variance = (theirs[f"{layer}.bn.{name}"] for name in BATCH_NORM)
        gain = scale / np.sqrt(variance.astype(np.float64) + BATCH_NORM_EPSILON)
        weights[f"{layer}.kernel"] = theirs[f"{layer}.conv.weight"].transpose(2, 3, 1, 0) * gain
        weights[f"{layer}.bias"] = bias - mean * gain
    with path.open("rb") as file:
        standard = hashlib.file_digest(file, "sha256").hexdigest() == INCEPTION_SHA256
    return FeatureNetwork(module, _tree(weights), str(path), standard)


def _read_dinov2(name: str | os.PathLike[str]) -> FeatureNetwork:
    source = locate(name)
    if not (path := source.place.fetch() / "config.json").is_file():
        raise InputError(f"{name} has no config.json; name a DINOv2 model's hub id or folder")
    module, grid = _dinov2_described(path)
    path = source.weights_file([source.folder / "model.safetensors"])
    theirs = checked(path, read_tensors(path), _dinov2_shapes(module, grid))

    def layer(ours: str, name: str, gain: np.ndarray | float = 1.0) -> Tensors:
        weight, bias = theirs[f"{name}.weight"], theirs[f"{name}.bias"]
        weight = (
            weight.transpose(2, 3, 1, 0).reshape(-1, len(bias)).T if weight.ndim == 4 else weight
        )
        kind = "scale" if weight.ndim == 1 else "kernel"
        return {f"{ours}.{kind}": weight.T * gain, f"{ours}.bias": bias * gain}

    first, patches = np.split(theirs["embeddings.position_embeddings"][0], [1])
    resize = _bicubic(grid, GRID)
    positions = [first + theirs["embeddings.cls_token"][0], np.kron(resize, resize) @ patches]
    weights = {"positions": np.concatenate(positions)} | layer("norm", "layernorm")
    weights |= layer("patches", "embeddings.patch_embeddings.projection")
    for n in range(module.depth):
        block = f"encoder.layer.{n}"
        gains = {k: theirs[f"{block}.layer_scale{i}.lambda1"] for k, i in (("out", 1), ("fc2", 2))}
        for ours, their_name in (DINOV2_LAYERS | {"norm1": "norm1", "norm2": "norm2"}).items():
            weights |= layer(f"layer{n}.{ours}", f"{block}.{their_name}", gains.get(ours, 1.0))
    return FeatureNetwork(
        module, _tree(weights), str(name), standard=(module.width, module.depth) == PUBLISHED_SIZE
    )


def _dinov2_described(path: Path) -> tuple[DINOv2, int]:
    """And the side of the grid of positions that it was trained with."""
    config = read_json(path)
    fixed = {"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": False}
    for name, value in (fixed | {"patch_size": PATCH}).items():
        if config.get(name) != value:
            raise InputError(
                f"{path} has {name} {config.get(name)!r}, not {value!r}; "
                "use DINOv2 small, base or large, without registers"
            )
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "image_size")
    width, depth, heads, ratio, side = (config.get(name, 0) for name in sizes)
    whole = all(isinstance(n, int) and 0 < n <= 4096 for n in (width, depth, heads, ratio, side))
    if not whole or width % heads or not isinstance(config.get("layer_norm_eps"), float):
        raise InputError(f"{path} does not describe a DINOv2 network; download it again")
    return DINOv2(width, depth, heads, ratio * width, config["layer_norm_eps"]), side // PATCH


def _dinov2_shapes(module: DINOv2, grid: int) -> dict[str, tuple[int, ...]]:
    width, hidden = module.width, module.hidden
    layers: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embeddings.projection": (width, 3, PATCH, PATCH),
        "layernorm": (width,),
    }
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 1 + grid**2, width),
    }
    within: dict[str, Any] = dict.fromkeys(DINOV2_LAYERS.values(), (width, width))
    within |= {"mlp.fc1": (hidden, width), "mlp.fc2": (width, hidden)}
    within |= {"norm1": (width,), "norm2": (width,)}
    for n in range(module.depth):
        layers |= {f"encoder.layer.{n}.{name}": shape for name, shape in within.items()}
        shapes |= {f"encoder.layer.{n}.layer_scale{i}.lambda1": (width,) for i in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _bicubic(inputs: int, outputs: int) -> Float64[np.ndarray, "outputs inputs"]:
    """torch's: Keys' kernel with a = −¾, where JAX and Pillow have −½, and no antialiasing."""
    centres = (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    u = np.abs(centres[:, None] - taps)
    shares = np.where(u < 1, (1.25 * u - 2.25) * u**2 + 1, -0.75 * (u - 1) * (u - 2) ** 2)
    return np.einsum("ot,oti->oi", shares, np.eye(inputs)[taps.clip(0, inputs - 1)])


def _tree(weights: Tensors) -> dict[str, Any]:
    single = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
    return unflatten_dict(single, sep=".")
