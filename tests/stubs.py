"""Simple replacements for the feature extractor and the Fréchet distance."""

import numpy as np
import torch


class InceptionStub(torch.nn.Module):
    """A fast replacement for Inception. The features are an image's first four pixels; the brightest is its class."""

    name = fingerprint = "stub"
    is_standard = True
    feature_sizes = {"": 4}

    def __init__(self, weights):
        super().__init__()
        self.net = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 4).requires_grad_(False)})
        self.net.fc.weight.copy_(torch.eye(4))

    def forward(self, images):
        return {"": images[:, 0, 0, :4].float()}


def compute_exact_distance(a, b):
    """The Fréchet distance of two sets of rows, from singular values, which is exact at any rank."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    root_trace = np.linalg.svd((a - a.mean(0)) @ (b - b.mean(0)).T, compute_uv=False).sum()
    variance = a.var(0, ddof=1).sum() + b.var(0, ddof=1).sum()
    return ((a.mean(0) - b.mean(0)) ** 2).sum() + variance - 2 * root_trace / ((len(a) - 1) * (len(b) - 1)) ** 0.5
