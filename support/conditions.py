"""What each sample of a job is conditioned on: a class label, or a continuous condition."""

from typing import Any

import numpy as np

from support.cli import UserError, suggest_name
from support.data.float_arrays import read_conditions
from support.model_spec import ModelSpec

MAX_SAMPLES = 10_000_000


def resolve_conditions(
    spec: ModelSpec, classes: Any, conditions: Any, count: int | None, order: str = "in-turn", seed: int = 0
) -> np.ndarray:
    """Return each sample's continuous condition or label, or the null label. By default, one for each one given."""
    if spec.space.condition_shape:
        if conditions is None or classes is not None:
            raise UserError("this model is conditioned by --conditions alone")
        return read_conditions(conditions, spec.space, count)
    if conditions is not None:
        raise UserError("this model is conditioned by --classes, if at all, not by --conditions")

    if classes is None:
        indices = spec.trained_classes or [0]  # without classes, 0 is the null label
    else:
        classes = classes.tolist() if hasattr(classes, "tolist") else classes
        classes = [classes] if isinstance(classes, int | float | str) else classes
        indices = [get_class_index(spec, name_or_index) for name_or_index in classes]
    if count is None or not indices:
        count = len(indices)
    if not (isinstance(count, int | np.integer) and 1 <= count <= MAX_SAMPLES):
        raise UserError(f"the number of samples must be an integer in [1, {MAX_SAMPLES}], got {count}")
    pool = np.array(indices, np.int64)
    rng = np.random.default_rng([seed, MAX_SAMPLES])  # a stream that no sample's noise has
    labels = rng.choice(pool, count) if order == "random" else pool[np.arange(count) % len(pool)]
    return rng.permutation(labels) if order == "balanced" else labels


def get_class_index(spec: ModelSpec, name_or_index: Any) -> int:
    """An integer is an index, and a string is a name."""
    if not spec.num_classes:
        raise UserError("the model is unconditional, so it takes no --classes")
    name_or_index = name_or_index.tolist() if hasattr(name_or_index, "tolist") else name_or_index
    if (
        isinstance(name_or_index, int)
        and name_or_index >= spec.num_classes
        and str(name_or_index) in (spec.classes or [])
    ):
        name_or_index = str(name_or_index)  # such as 2019, which can only be a name
    if isinstance(name_or_index, str) and spec.classes:
        if spec.classes.count(name_or_index) != 1:
            raise UserError(f"{name_or_index} does not name one class: {suggest_name(name_or_index, spec.classes)}")
        return spec.classes.index(name_or_index)
    if not (isinstance(name_or_index, int) and 0 <= name_or_index < spec.num_classes):
        raise UserError(f"--classes must be integers from 0 to {spec.num_classes - 1}, got {name_or_index}")
    return name_or_index
