"""A network whose flow has a closed form, for tests of what the samplers compute."""

import torch
from torch import nn

from support.checkpoint import restore_model
from support.model_spec import Checkpoint, DataSpec, ModelSpec

SHAPE = (3, 4, 4)
NUM_CLASSES = 10
CLASS_MEANS = torch.cat([torch.linspace(-0.45, 0.45, NUM_CLASSES), torch.zeros(1)])  # the last is the null label's
DEVIATION = 0.2


def compute_path_deviation(t, deviation=DEVIATION):
    """The standard deviation of (1 - t)·x0 + t·x1."""
    return ((t * deviation) ** 2 + (1 - t) ** 2) ** 0.5


class GaussianNetwork(nn.Module):
    """The exact velocity (b = 0) and endpoint (b = 1) for Gaussian data with the mean CLASS_MEANS[y].

    The data's standard deviation is `brightness_deviation` along the all-ones direction, and DEVIATION along the
    others. So the flow of isotropic data maps x0 to CLASS_MEANS[y] + DEVIATION·x0.
    """

    def __init__(self, brightness_deviation=DEVIATION):
        super().__init__()
        self.means = nn.Parameter(CLASS_MEANS.clone())
        self.brightness_deviation = brightness_deviation

    def forward(self, x, t, y, b=None):
        t, mean = t.view(-1, 1, 1, 1), self.means[y].view(-1, 1, 1, 1)
        offset = x - t * mean
        brightness = offset.mean((1, 2, 3), keepdim=True)
        velocity = mean
        for component, deviation in (brightness, self.brightness_deviation), (offset - brightness, DEVIATION):
            velocity = velocity + (t * deviation**2 - (1 - t)) / compute_path_deviation(t, deviation) ** 2 * component
        return velocity if b is None else torch.where(b.view_as(t) == 1, x + (1 - t) * velocity, velocity)


def build_gaussian_network(flows=("mix", "v", "x"), brightness_deviation=DEVIATION, **config):
    """Return the network as load_model() would. `config` is its checkpoint's."""
    spec = ModelSpec("Gaussian", DataSpec(SHAPE[1], SHAPE[1], SHAPE[0]), NUM_CLASSES, None, True, list(flows))
    checkpoint = Checkpoint(1, spec, {"means": CLASS_MEANS}, config)
    return restore_model(checkpoint, lambda _: GaussianNetwork(brightness_deviation))
