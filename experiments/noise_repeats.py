"""BiFlow's Table 4: each image of a batch is used four times, each with its own noise and (ours) its own time.

python -m experiments.noise_repeats --model UNet
"""

import torch
from torch import Tensor

import biflow
from experiments.common import commands, loop
from support.cli import handle_cli_errors, parse_positive_int


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = commands.build_train_parser(biflow.add_flags, __doc__, "noise_repeats")
    parser.flag("--repeats", type=parse_positive_int, default=4, help="noise samples for each image")
    run = loop.open_biflow_run(commands.resolve_config(parser, argv, biflow.RECIPES))

    def repeat_batch(batch: loop.Batch) -> tuple[Tensor, ...]:
        x1, y = (torch.cat([tensor] * run.config.args.repeats) for tensor in (batch.x1, batch.y))
        t = biflow.sample_timesteps(len(x1), run.config.args, x1.device)
        return torch.randn_like(x1), x1, t, y

    loop.train_biflow(run, loop.build_networks(run), repeat_batch)


if __name__ == "__main__":
    main()
