"""MixFlow on SD 3.5 and Qwen-Image, with LoRA or all weights, through their diffusers pipelines.

    torchrun --nproc_per_node=8 -m experiments.text_to_image train --pipeline Qwen/Qwen-Image --data-path photos --fsdp
    torchrun --nproc_per_node=8 -m experiments.text_to_image sample --pipeline Qwen/Qwen-Image \\
        --weights results/text_to_image/export-0010000 --layout geneval --prompts evaluation_metadata.jsonl --out images

--gamma 0 is the control. A finished run writes export-STEP into its directory, which the stock pipeline loads.
"""

from functools import partial

from experiments.common.commands import make_main
from experiments.text_to_image.sampling import sample_benchmark
from experiments.text_to_image.training import train_model

main = make_main(__doc__, train=partial(train_model, __doc__), sample=partial(sample_benchmark, __doc__))
