"""BiFlow's Figure 2: how straight the sampling paths are, and how far the two modes disagree along them.

python -m experiments.paths results/biflow results/baseline --cfg-scale 1.5
"""

from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F

import sample
from experiments.common.figure import name_runs, open_figure
from support import cli, distributed, solvers


def trace_euler_path(field: solvers.Field, x: torch.Tensor, times: list[float]) -> torch.Tensor:
    """Return the state at each of `times`, (len(times), *x.shape)."""
    take_step = partial(solvers.integrate_runge_kutta, field, method="euler")
    return torch.stack(list(accumulate(pairwise(times), take_step, initial=x)))


def compute_straightness(states: torch.Tensor) -> tuple[float, float]:
    """(steps + 1, B, D) -> the steps' mean cosine with the chord, and the largest distance from it over its length."""
    chord, displacement = states[-1] - states[0], states - states[0]
    direction = F.normalize(chord, dim=-1)
    distance = (displacement - (displacement * direction).sum(-1, keepdim=True) * direction).norm(dim=-1)
    cosine = F.cosine_similarity(states.diff(dim=0), chord[None], dim=-1)
    return float(cosine.mean()), float((distance.amax(0) / chord.norm(dim=-1).clamp(min=1e-8)).mean())


@cli.handle_cli_errors
@torch.no_grad()
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.flag("runs", "checkpoints or run directories", type=cli.parse_path, nargs="+")
    parser.flag("--num-samples", "paths for each run", type=cli.parse_positive_int, default=64)
    parser.flag("--num-sampling-steps", "Euler steps", type=cli.make_number_parser(int, 1, 1000), default=250)
    parser.flag("--cfg-scale", "guidance, for conditional models", type=cli.parse_non_negative_float, default=1.0)
    parser.flag("--conditions", "an .npy file, for models with continuous conditions", type=cli.parse_path)
    parser.flag("--out", "the figure", type=cli.parse_path, default="paths.png")
    args = parser.parse_args(argv)
    device = distributed.init_distributed()
    nets = {name: sample.load_model(path) for name, path in name_runs(args.runs).items()}  # validates all runs first
    times = solvers.make_time_grid(args.num_sampling_steps)

    with open_figure(args.out, 3) as (loss_axis, cosine_axis, deviation_axis):
        for index, name in enumerate(list(nets)):
            net = nets.pop(name).to(device)
            build_field = partial(sample.build_velocity_field, net, conditions=args.conditions, precision="fp32")
            cfg_scale = args.cfg_scale if net.spec.num_classes or args.conditions else 1
            x0 = sample.make_noise_source(0, range(args.num_samples), net.spec.space.shape, device)()
            states = trace_euler_path(build_field(cfg_scale=cfg_scale, catch_up=False), x0, times)
            cosine, deviation = compute_straightness(states.flatten(2))
            print(f"{name}: mean cosine {cosine:.4f}, maximum deviation {deviation:.4f}")
            for axis, value in (cosine_axis, cosine), (deviation_axis, deviation):
                axis.bar_label(axis.bar(name, value, color=f"C{index}"), fmt="%.4f")
            if "mix" in net.spec.flows:  # Eq. 6's residual is 1 - t times the difference between X-flow and V-flow
                x_flow, v_flow = build_field(flow="x"), build_field(flow="v")
                residuals = ((1 - t) * (x_flow(t, x) - v_flow(t, x)) for t, x in zip(times[:-1], states, strict=False))
                loss_axis.plot(times[:-1], [float(r.square().mean()) for r in residuals], f"C{index}", label=name)
        loss_axis.set(xlabel="t", title="Consistency loss along the path", ylim=0)
        cosine_axis.set(title="Mean cosine with the chord")
        deviation_axis.set(title="Maximum deviation from the chord")


if __name__ == "__main__":
    main()
