"""The flags, and which mode takes which."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from diffusion_jax.errors import InputError

SAMPLE_FLAGS = ("model", "output", "num_samples", "seed", "batch_size", "sampler", "steps")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """The result's `overrides` holds the `--config.FIELD` flags, which ml_collections reads."""
    parser = _Parser(description="Train a diffusion model, or sample from one.", allow_abbrev=False)
    parser.add_argument("--mode", choices=("train", "sample"), default="train")
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run's folder; training's default is runs/CONFIG"
    )
    train = parser.add_argument_group("--mode=train starts a run, or resumes it")
    train.add_argument(
        "--config",
        help="a config file, or a bundled one's name, such as quickstart or cifar10; "
        "change a field with --config.FIELD=VALUE, as in --config.train.steps=1000",
    )
    sample = parser.add_argument_group("--mode=sample draws from the newest checkpoint")
    sample.add_argument(
        "--model", metavar="DIR", help="a workdir or one checkpoint, in place of --workdir"
    )
    sample.add_argument("--output", help="a .png grid, an .npz file or a new folder")
    sample.add_argument("--num_samples", type=_positive, metavar="N", help="default: 16")
    sample.add_argument("--seed", type=int, help="default: 0")
    sample.add_argument("--batch_size", type=_positive, metavar="N", help="over all devices")
    sample.add_argument("--sampler", help="ancestral or ddim; default: the model's")
    sample.add_argument("--steps", type=int, metavar="N", help="default: the model's")

    flags, overrides = parser.parse_known_args(argv)
    flags.overrides = overrides
    if flags.mode == "train":
        if not flags.config:
            parser.error("training needs --config, such as --config=quickstart")
        for name in SAMPLE_FLAGS:
            if getattr(flags, name) is not None:
                parser.error(f"--{name} is for --mode=sample; training takes --config.FIELD=VALUE")
        if flags.workdir is None:
            flags.workdir = str(Path("runs", Path(flags.config).stem))
    else:
        if overrides:
            parser.error(f"--mode=sample does not take {overrides[0]}")
        if (flags.workdir is None) == (flags.model is None):
            parser.error("--mode=sample needs either --workdir or --model")
    if "" in (flags.workdir, flags.model):
        parser.error("--workdir or --model is empty")
    return flags


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, not {text!r}")
    return int(text)
