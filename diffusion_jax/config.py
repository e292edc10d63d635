"""The config's fields and defaults, and reading a `ConfigDict` into frozen dataclasses."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, FieldReference
from pydantic import Field, NonNegativeInt, PositiveInt

from diffusion_jax.errors import InputError
from diffusion_jax.networks.unet import Architecture
from diffusion_jax.process.losses import LossKind, Timesteps
from diffusion_jax.sampling.plans import SamplerName
from diffusion_jax.spec import MAX_FINAL_ALPHA_BAR, Diffusion, Sampling, Side, Spec

T = TypeVar("T")
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

MAX_SEED = 2**32 - 1  # JAX keeps a seed's low 32 bits


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = ""
    split: str = "train"  # of a TFDS source
    image_size: Side | tuple[Side, Side] = 32  # a side, or height and width
    channels: Literal[1, 3] = 3
    flip: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        size = self.image_size
        height, width = (size, size) if isinstance(size, int) else size
        return height, width, self.channels


@dataclasses.dataclass(frozen=True)
class Train:
    steps: PositiveInt = 800_000
    batch_size: PositiveInt = 128  # over all devices
    loss: LossKind = "simple"
    timesteps: Timesteps = "uniform"
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: Positive = 2e-4
    warmup_steps: NonNegativeInt = 5_000
    clip_norm: Positive = 1.0
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.9999
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt = 5_000
    keep_checkpoints: PositiveInt = 3
    preview_every: PositiveInt = 5_000
    preview_samples: Annotated[int, Field(gt=0, le=1024)] = 16
    preview_sampler: SamplerName = "ddim"
    preview_steps: PositiveInt = 20


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are the paper's CIFAR-10 recipe."""

    seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = 0
    data: Data = Data()
    network: Architecture = Architecture()
    diffusion: Diffusion = Diffusion()
    sampling: Sampling = Sampling()
    train: Train = Train()

    def __post_init__(self) -> None:
        if not self.diffusion.reaches_noise:
            raise InputError(
                f"this schedule never reaches noise: its last ᾱ is above {MAX_FINAL_ALPHA_BAR}; "
                "raise diffusion.beta_end or diffusion.steps, or use the cosine schedule"
            )
        steps = self.sampling.steps
        if steps is not None and not 1 <= steps <= self.diffusion.steps:
            raise InputError(
                f"sampling.steps ({steps}) must lie from 1 to diffusion.steps "
                f"({self.diffusion.steps})"
            )

    @property
    def spec(self) -> Spec:
        return Spec(self.data.shape, self.network, self.diffusion, self.sampling)


def default_config() -> ConfigDict:
    """The shared defaults, locked so that a misspelt field is an error."""
    fields = dataclasses.asdict(Config())
    # A ConfigDict fixes each field's type from its first value, which is too narrow for these.
    fields["data"]["image_size"] = FieldReference(Data.image_size, field_type=object)
    fields["sampling"]["steps"] = FieldReference(Sampling.steps, field_type=object)
    fields["network"]["head_channels"] = FieldReference(None, field_type=object)
    return ConfigDict(fields).lock()


def flat_fields(config: Config) -> dict[str, Any]:
    """Each field by its dotted name."""
    return dict(flatten_dict(dataclasses.asdict(config), sep="."))


def read_config(config: ConfigDict) -> Config:
    return parse(Config, config.to_dict(), "config")


def parse(cls: type[T], fields: Mapping[str, Any], name: str) -> T:
    """Nested dictionaries as a checked dataclass. An error names the field."""
    try:
        return pydantic.TypeAdapter(cls).validate_python(fields, extra="forbid")
    except pydantic.ValidationError as errors:
        error = max(errors.errors(), key=lambda error: len(error["loc"]))  # the most exact
        field = ".".join([name, *(part for part in map(str, error["loc"]) if part.isidentifier())])
        if error["type"] == "value_error":
            raise InputError(f"{field}: {error['ctx']['error']}") from None
        if error["type"] == "unexpected_keyword_argument":
            raise InputError(f"{field} is not a field; check its spelling") from None
        raise InputError(f"{field} is {error['input']!r}: {error['msg']}") from None
