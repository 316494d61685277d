"""BiFlow in about half the time: pass biflow.py's flags, with half its --max-steps (docs/results.md).

    python -m experiments.quick --model DiT-S/2 --data-path DIRECTORY --max-steps 50000

None of its changes is the paper's: a trunk that both modes share, rotary positions, Muon for the blocks' matrices,
a --beta2 of 0.95, and a learning rate that falls from twice --lr to 0. The result is an ordinary BiFlow checkpoint.
"""

from argparse import Namespace

import torch

import biflow
from experiments.common import commands, loop
from models import MODELS
from support.cli import UserError, handle_cli_errors


def get_learning_rate(step: int, last_step: int, args: Namespace) -> float:
    return 2 * biflow.get_learning_rate(step, last_step, args)  # its mean is --lr, so a tuned value carries over


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    fixed = {"shared_trunk": True, "lr_schedule": "linear", "fsdp": False, "init_from": None}
    parser = commands.build_train_parser(biflow.add_flags, __doc__, "quick", fixed, model="DiT-XL/2", beta2=0.95)
    config = commands.resolve_config(parser, argv, biflow.RECIPES)
    args = config.args
    if (rotary_model := args.model.removesuffix("-rotary") + "-rotary") not in MODELS:
        raise UserError(f"the quick recipe is for the transformers, got --model {args.model}")
    args.model = rotary_model
    run = loop.open_biflow_run(config)
    networks = loop.build_networks(run)

    parameters = networks.model.named_parameters()
    matrices = [p for name, p in parameters if "blocks." in name and p.ndim == 2 and "adaLN" not in name]
    muon = torch.optim.Muon(matrices, args.lr, args.weight_decay, adjust_lr_fn="match_rms_adamw")
    loop.train_biflow(run, networks, get_learning_rate=get_learning_rate, extra_optimizer=muon)


if __name__ == "__main__":
    main()
