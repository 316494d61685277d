"""Importing this adds networks to MODELS that share no code with ours. As a job, it makes compilation cheap."""

from functools import partial

import torch
from contract_helpers import NETWORK_DIFF, apply_diffs
from torch import nn

import models
from models import MLP, MODELS

WIDTH = 8


class IrregularNetwork(nn.Module):
    """A small convolutional network with every kind of parameter, buffer and layer name."""

    def __init__(self, input_size, in_channels, num_classes, modes):
        super().__init__()
        self.register_buffer("frequencies", 4 * torch.randn(WIDTH), persistent=False)
        self.register_buffer("permutation", torch.randperm(WIDTH))
        self.register_buffer("mask", torch.arange(WIDTH) > 0, persistent=False)
        self.register_buffer("call_count", torch.tensor(0))  # in training mode
        self.pos_embed = nn.Parameter(torch.randn(WIDTH))  # in a DiT, this name is a fixed table
        self.y_embedder = nn.Embedding(num_classes + 1, WIDTH)
        self.b_embedder = nn.Parameter(torch.zeros(WIDTH)) if modes else None
        self.stem = nn.Conv2d(in_channels, WIDTH, 1)
        convolution = partial(nn.Conv2d, WIDTH, WIDTH, 1, bias=False)
        self.tied, self.frozen = convolution(), convolution().requires_grad_(False)
        normalized = nn.Sequential(convolution(), nn.GroupNorm(2, WIDTH))
        self.layers = nn.ModuleList([convolution(), nn.BatchNorm2d(WIDTH), nn.SiLU(), nn.Dropout(0.1), normalized])
        self.layers.extend([convolution().requires_grad_(False), nn.Identity()])
        self.tied.weight = self.layers[0].weight
        self.head = nn.Conv2d(WIDTH, in_channels, 1)
        self.projectors = nn.ModuleList([nn.Linear(WIDTH, 2)])  # never called

    def forward(self, x, t, y, b=None):
        self.call_count += self.training
        c = (t[:, None] * self.frequencies).cos() + self.y_embedder(y) + self.pos_embed
        if b is not None:
            c = c + b[:, None] * self.b_embedder
        h = self.stem(x) + (c * self.mask)[:, self.permutation, None, None]
        for layer in self.layers:
            h = h + layer(h)
        return self.head(self.frozen(self.tied(h)))


class VectorNetwork(nn.Module):
    """A batch-normalized MLP for flat data."""

    def __init__(self, input_size, in_channels, num_classes, modes, condition_size=0):
        super().__init__()
        self.embedding = nn.Linear(condition_size, 4) if condition_size else nn.Embedding(num_classes + 1, 4)
        hidden = [nn.Linear(in_channels + 6, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(32, in_channels))

    def forward(self, x, t, y, b=None):
        return self.layers(torch.cat([x, self.embedding(y), torch.stack([t, 0 * t if b is None else b], 1)], 1))


def build_diffusers_unet(input_size, in_channels, num_classes, modes):
    """The wrapper in docs/changing.md, at a smaller width."""
    namespace = {}
    exec(apply_diffs(models, NETWORK_DIFF), namespace)
    return namespace["DiffusersUNet"](WIDTH, input_size, in_channels, num_classes, modes)


def build_plain_vector_network(input_size, in_channels, num_classes, modes):
    return VectorNetwork(input_size, in_channels, num_classes, modes)


MODELS["TinyMLP"] = partial(MLP, 64, 1)
MODELS["Irregular"] = IrregularNetwork
MODELS["TinyDiffusers"] = build_diffusers_unet
MODELS["Vector"] = VectorNetwork
MODELS["PlainVector"] = build_plain_vector_network

compile_with_backend = torch.compile
traced_graphs = []


def compile_without_inductor(function, options, **arguments):
    """Trace as torch.compile does, and run the graphs eagerly."""
    return compile_with_backend(function, backend=lambda graph, _: traced_graphs.append(graph) or graph, **arguments)


def main(argv):
    torch.compile = compile_without_inductor
