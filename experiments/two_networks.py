"""BiFlow's Table 3: one network for the velocity and another for the endpoint, tied only by the consistency loss.

torchrun --nproc_per_node=8 -m experiments.two_networks train --model DiT-L/4
python -m experiments.two_networks sample --ckpt results/two_networks --flow x
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import biflow
from experiments.common import commands, loop
from support.model_spec import ModelSpec, build_model, check_capacity
from support.solvers import Sampler


class TwoNetworks(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.v = build_model(replace(spec, modes=False))
        self.m = build_model(replace(spec, modes=False))
        self.flow = "mix"  # "v" or "x" skips the other network. Reading b for that would synchronize with the device.

    def forward(self, x: Tensor, t: Tensor, y: Tensor, b: Tensor | None = None) -> Any:
        """Return the output of mode b or, without b, those of both modes."""
        if self.flow != "mix":
            return self.v(x, t, y) if self.flow == "v" else self.m(x, t, y)
        v, m = self.v(x, t, y), self.m(x, t, y)
        return (v, m) if b is None else torch.where(loop.expand_like(b, x) == 1, m, v)


def train(argv: list[str]) -> None:
    fixed = {"init_from": None, "shared_trunk": False, "w_v": 1.0, "w_x": 1.0}
    parser = commands.build_train_parser(biflow.add_flags, __doc__, "two_networks", fixed)
    run = loop.open_biflow_run(commands.resolve_config(parser, argv, biflow.RECIPES), host="two_networks")
    networks = loop.build_networks(run, TwoNetworks)
    if not run.config.resumed:
        check_capacity(networks.ema.v, run.spec)
    loop.train_biflow(run, networks, both=networks.net)


def build_sampler(net: Any, metadata: dict[str, Any], flow: str | None, tau: float) -> Sampler:
    net.flow = flow or "mix"
    return biflow.build_sampler(net, metadata, flow, tau)


def generate_samples(argv: list[str]) -> None:
    args = commands.build_sample_parser(__doc__, {"model": None}).parse_args(argv)
    commands.sample_host(args, "two_networks", TwoNetworks, build_sampler)


main = commands.make_main(__doc__, train=train, sample=generate_samples)
if __name__ == "__main__":
    main()
