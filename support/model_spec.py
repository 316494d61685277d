"""What a checkpoint records about its data and its network, and how the network is built from that record."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models import MODELS, ConcatenatedCondition
from support.cli import UserError

Weights = dict[str, Tensor]
Size = int | list[int]  # the side of a square, or the list of spatial dimensions: [], [L] or [H, W]


def get_dimensions(size: Size) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def get_size(dimensions: Any) -> Size:
    return dimensions[0] if len(dimensions) == 2 and dimensions[0] == dimensions[1] else list(dimensions)


def expand_channels(values: float | list[float], ndim: int) -> np.ndarray:
    """Shape one value, or one for each channel, to broadcast against a batch with `ndim` dimensions."""
    return np.reshape(values, (-1, *[1] * (ndim - 2)))


@dataclass(frozen=True)
class DataSpec:
    """What the network sees of a sample: pixels in [-1, 1], or (a VAE's latent or a float array - shift) × scale."""

    image_size: Size
    input_size: Size
    in_channels: int
    vae: str = "none"
    vae_scale: float | list[float] = 1.0  # a list has one value for each channel
    vae_shift: float | list[float] = 0.0
    is_array: bool = False  # samples are float arrays in the data's units, not images
    condition_shape: list[int] | None = None  # of a continuous condition: [D], or [C, *the spatial dimensions]
    condition_scale: float | list[float] = 1.0
    condition_shift: float | list[float] = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.in_channels, *get_dimensions(self.input_size)

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "DataSpec":
        return DataSpec(**{item.name: config[item.name] for item in fields(DataSpec) if item.name in config})

    def standardize(self, rows: np.ndarray) -> np.ndarray:
        """Float arrays in the data's units -> the network's space. In float64, so that a large offset loses nothing."""
        shift, scale = (expand_channels(values, rows.ndim) for values in (self.vae_shift, self.vae_scale))
        return ((rows - shift) * scale).astype(np.float32)

    def destandardize(self, x: np.ndarray) -> np.ndarray:
        shift, scale = (expand_channels(values, x.ndim) for values in (self.vae_shift, self.vae_scale))
        return (x / scale + shift).astype(np.float32)

    def encode_conditions(self, rows: np.ndarray) -> np.ndarray:
        """Return y: the standardized conditions, and a last channel of ones.

        The null condition is all zeros, so it differs from every real one. A model with a continuous condition has
        num_classes = 0, so filling y with num_classes gives the null condition for classes and arrays alike.
        """
        shift, scale = (expand_channels(values, rows.ndim) for values in (self.condition_shift, self.condition_scale))
        return np.concatenate([(rows - shift) * scale, np.ones_like(rows[:, :1])], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is required to build a network again. A checkpoint stores the fields in its flat `config`."""

    model: str
    space: DataSpec
    num_classes: int
    classes: list[str] | None  # the class names; other codebases' files have none
    modes: bool = False
    flows: list[str] = field(default_factory=lambda: ["v"])  # what it predicts; "v" is the velocity
    path_type: str = "Linear"
    has_custom_drift: bool = False  # only its method file's compute_drift can sample it
    host: str | None = None  # the module under experiments/ that builds it, if MODELS cannot
    empty_classes: list[int] = field(default_factory=list)  # the classes that had no training sample
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of the network's constructor

    @property
    def trained_classes(self) -> list[int]:
        return sorted(set(range(self.num_classes)) - set(self.empty_classes))

    @property
    def is_conditional(self) -> bool:
        return bool(self.num_classes or self.space.condition_shape)

    def find_difference(self, other: "ModelSpec") -> str | None:
        """Describe the first field that gives the two networks' inputs or outputs different meanings."""
        keys = "input_size in_channels vae_scale vae_shift condition_shape condition_scale num_classes path_type"
        config, other_config = self.to_config(), other.to_config()
        for key in keys.split() + (["classes"] if self.classes and other.classes else []):
            if config[key] != other_config[key]:
                return f"{key}: {config[key]!s:.80} and {other_config[key]!s:.80}"
        return None

    def describe(self) -> str:
        conditions = f" and conditions of the shape {self.space.condition_shape}" if self.space.condition_shape else ""
        return f"{self.model} for inputs of the shape {self.space.shape}{conditions}"

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "ModelSpec":
        """A flag with the name of a constructor argument is passed as that argument."""
        values = {item.name: config[item.name] for item in fields(ModelSpec) if item.name in config}
        values["space"] = DataSpec.from_config(config)
        option_keys = get_constructor_arguments(config["model"]) - values.keys() - asdict(values["space"]).keys()
        values["options"] = {key: config[key] for key in option_keys if key in config}
        return ModelSpec(**values)

    def to_config(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("space") | values.pop("options") | values


@dataclass
class Checkpoint:
    step: int
    spec: ModelSpec
    ema: Weights
    config: dict[str, Any] = field(default_factory=dict)  # the flags and the metadata of the run that saved it
    model: Weights | None = None  # this and `opt` are present only if the run can be resumed
    opt: dict[str, Any] | None = None
    buffers: Weights = field(default_factory=dict)  # the non-persistent ones, which a state dict omits

    def release_tensors(self) -> None:
        """Unmap the file, so that deleting it frees its disk space."""
        self.ema, self.buffers, self.model, self.opt = {}, {}, None, None


def get_constructor_arguments(model_name: str) -> set[str]:
    return set(inspect.signature(MODELS[model_name]).parameters) if model_name in MODELS else set()


def pass_mode_zero(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A forward pre-hook, so that net(x, t, y) is the velocity however the network treats b=None."""
    if len(args) == 3 and "b" not in kwargs:
        args = (*args, torch.zeros_like(args[1], dtype=torch.long))
    return args, kwargs


def build_model(spec: ModelSpec, **options: Any) -> nn.Module:
    """Call MODELS[spec.model](input_size, in_channels, num_classes, modes=..., **options).

    A constructor with a `condition_size` argument receives a vector condition as y. Any other continuous condition is
    concatenated to x, so the network needs no support for it.
    """
    if spec.model not in MODELS:
        raise UserError(f"the model {spec.model} is not in MODELS: add it to models.py")
    space = spec.space
    input_size = space.input_size if isinstance(space.input_size, int) else tuple(space.input_size)
    options = spec.options | options
    extra_channels = space.condition_shape[0] + 1 if space.condition_shape else 0
    if len(space.condition_shape or []) == 1 and "condition_size" in get_constructor_arguments(spec.model):
        options["condition_size"], extra_channels = extra_channels, 0
    try:
        in_channels = space.in_channels + extra_channels
        model = MODELS[spec.model](input_size, in_channels, spec.num_classes, modes=spec.modes, **options)
    except ValueError as error:
        raise UserError(f"cannot build {spec.describe()}: {error}") from error
    for module in model.modules():  # as a buffer, a plain tensor attribute such as random frequencies is saved too
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and not value.requires_grad:
                delattr(module, name)
                module.register_buffer(name, value, persistent=False)
    if extra_channels:
        model = ConcatenatedCondition(model)
    if spec.modes:
        model.register_forward_pre_hook(pass_mode_zero, with_kwargs=True)
    return model


def check_capacity(model: nn.Module, spec: ModelSpec) -> None:
    """Reject a network that is too narrow for the velocity, which contains every value of the input's noise."""
    limit = getattr(getattr(model, "network", model), "max_velocity_channels", spec.space.in_channels)
    if spec.space.in_channels > limit and "v" in spec.flows and not spec.has_custom_drift:
        raise UserError(
            f"{spec.describe()}, channels first, is too narrow to predict a velocity (its limit is {limit} "
            "channels), so its samples would be noise: choose a smaller patch or a wider model, or train X-flow "
            "alone with --w-v 0 --w-c 0"
        )


def make_example_inputs(spec: ModelSpec, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, t and y for a batch of two."""
    y = torch.zeros(2, dtype=torch.long)
    if spec.space.condition_shape:
        y = torch.from_numpy(spec.space.encode_conditions(np.zeros((2, *spec.space.condition_shape))))
    return torch.zeros(2, *spec.space.shape, device=device), torch.zeros(2, device=device), y.to(device)
