"""Run several of the project's commands in one process, or in one set of torchrun's processes.

A job is (module, argv), or (module, argv, text) if every rank should reject it with a message that contains the text.
"""

import gc
import importlib
import json
import sys
from pathlib import Path

gc.set_threshold(100_000)  # as in conftest.py
sys.path += [str(Path(__file__).parent.parent), "."]

import tiny_models  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402

for module, argv, *expected_error in json.loads(sys.argv[1]):
    try:
        importlib.import_module(module).main(argv)
    except SystemExit as error:
        if not expected_error or expected_error[0] not in str(error):
            raise  # before the barrier, which would meet another collective of the other rank and hide this error
        print(f"rejected: {error}", flush=True)
    else:
        assert not expected_error, f"{module} was not rejected"
    if dist.is_initialized():
        dist.barrier()

gc.freeze()  # otherwise the interpreter traverses all objects again at exit
