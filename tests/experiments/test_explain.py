from functools import partial

import torch
from plots import has_content

import sample
from experiments import explain


def test_exact_field_transports_noise_to_the_data():
    field = partial(explain.compute_exact_velocity, explain.MEANS, 0)
    x = sample.solve_ode(field, torch.randn(200, 2), "euler", 100)
    assert torch.cdist(x, explain.MEANS).amin(1).max() < 4 * explain.DEVIATION and x[:, 1].std() > 1


def test_command_writes_the_diagram():
    explain.main([])
    assert has_content("methods.png")
