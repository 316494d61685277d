PYTHON ?= python3
BIN := .venv/bin
# .venv if `make setup` has made one, and otherwise the environment that you are in.
EITHER = $(if $(wildcard .venv/dev),$(BIN)/python,$(PYTHON))

.PHONY: demo test gpu compare setup lock

demo: .venv/core
	$(BIN)/python biflow.py --data-path digits --results-dir results/demo
	$(BIN)/python sample.py --ckpt results/demo --cfg-scale 2 --num-samples 50 --out results/demo/digits.png

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal

# The device tests, and then, whether or not they pass, as much of the benchmark as fits into ten minutes in all.
gpu: export HF_HUB_OFFLINE = 1
gpu:
	@$(EITHER) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no GPU: run make test")'
	start_time=$$(date +%s); \
	TEST_DEVICE=cuda timeout --foreground --signal=INT --kill-after=20 240 \
		$(EITHER) -m pytest tests/test_device.py -q --tb=short -n logical --maxprocesses 16; \
	test_status=$$?; \
	$(EITHER) -m experiments.benchmark --timeout $$((start_time + 560 - $$(date +%s))) && exit $$test_status

# Both methods and their controls on CIFAR-10, with the paper's U-Net, for as many steps as fit the time on one GPU.
# Compiling the U-Net for each size of batch would take a large and unforeseeable part of that time.
compare:
	$(EITHER) -m experiments.compare --out results/compare --minutes 18 \
		--seeds 0 --num-samples 2000 --dinov2-size 224 \
		-- --model UNet --val-path cifar10 --lr 5e-4 --warmup-steps 200 --no-compile

setup: .venv/dev

.venv/core: requirements.txt requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("error: Python 3.15 is required: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -c requirements.lock
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install -r requirements.lock
	touch $@

# Pin the latest release of every dependency, including the extras.
lock: .venv/core
	$(BIN)/pip install --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --upgrade --no-annotate --quiet \
		--custom-compile-command "make lock" --output-file requirements.lock
