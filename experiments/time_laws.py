"""The distributions of t and m that MixFlow's Table C.2 compares: python -m experiments.time_laws"""

from itertools import product

import torch

from experiments.common.figure import open_figure
from mixflow import sample_times
from support import cli


@cli.handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.flag("--gamma", "Table C.2 has 1", type=cli.parse_fraction, default=0.8)
    parser.flag("--out", "the figure", type=cli.parse_path, default="time_laws.png")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    with open_figure(args.out, 4) as axes:
        for axis, (m_law, t_law) in zip(axes, product(("slowed", "uniform"), ("beta", "uniform")), strict=True):
            axis.scatter(*sample_times(3000, args.gamma, t_law, m_law), s=2)
            axis.set(xlabel="t", ylabel="m", title=f"--t-law {t_law} --m-law {m_law}")


if __name__ == "__main__":
    main()
