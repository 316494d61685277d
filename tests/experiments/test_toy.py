import re

import pytest
import torch
from helpers import build_argv, compute_mixture_velocity
from plots import has_content

from experiments import toy


def test_exact_velocity_at_gamma_zero_is_that_of_the_gaussian_mixture():
    x = torch.linspace(-2, 2, 9)[:, None]
    expected = compute_mixture_velocity(0.6, x, (-2.0, 2.0), 0.1)
    torch.testing.assert_close(toy.compute_exact_velocity(toy.MODES, 0, 0.6, x), expected, atol=1e-4, rtol=1e-4)


def test_trained_networks_approach_the_exact_minimisers(capsys):
    toy.main(build_argv("--steps 300 250 --batch-size 256"))
    means = map(float, re.findall(r"mean ([\d.]+)", capsys.readouterr().out))
    standard, exact_standard, mixflow, exact_mixflow = means
    assert (standard, mixflow) == pytest.approx((exact_standard, exact_mixflow), abs=0.15)
    assert exact_standard - exact_mixflow > 0.3  # so the tolerance separates the two methods
    assert has_content("toy.png")
