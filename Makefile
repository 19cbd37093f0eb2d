PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALLER ?= $(BIN)/pip
INSTALLED := .venv/.installed
LOWEST := $(CURDIR)/.venv/lowest
LATEST := $(CURDIR)/.venv/latest
# The tests that depend on the version of torch, Lightning or wandb, and what they need beside isosweep.
VERSION_TESTS := tests/trainer tests/orchestrator/test_compat.py tests/orchestrator/script \
	tests/orchestrator/test_lost_names.py::test_the_installed_libraries_have_every_name \
	tests/end_to_end/test_script_sees_one_device.py \
	tests/end_to_end/test_resumed_scripts.py::test_the_best_checkpoint_is_found_on_a_machine_with_another_state_folder \
	tests/end_to_end/test_stored_data.py::test_stored_histories_reach_wandb \
	tests/end_to_end/test_unedited_scripts.py::test_without_randomness_in_training_the_value_is_that_of_plain_lightning
TEST_TOOLS := accelerate datasets hypothesis 'jsonargparse[signatures]<5' peft pytest pytest-timeout pytest-xdist torch-geometric transformers trl
# The latest pyarrow, which datasets needs, does not import beside NumPy 1.
LOWEST_TEST_TOOLS := $(TEST_TOOLS) 'pyarrow<23' 'pytorch-lightning==2.5.0' 'torchaudio==2.8.*' 'transformers==5.6.0'
LOWEST_SWEEPS := $(addprefix tests/end_to_end/,test_lowest_versions.py test_beside_torch.py test_as_tool.py)
SIMULATED_GPU := SIMULATED_GPUS='[{}]' PYTHONPATH=$(CURDIR)/tests/support/simulated_gpu/site:$(CURDIR)/tests
# Two threads that wait for each other are three times as slow as one, if other tests keep the cores busy.
ONE_THREAD := OMP_NUM_THREADS=1
HAS_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'

.PHONY: install demo test test-slow test-long test-gpu test-lowest test-latest test-services bench-gpu check format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "isosweep needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALLER) install --editable '.[dev]'
	touch $@

# Shows what fits in a small memory, sweeps on a large and a small agent, and trains the best trial in each one's memory.
# It runs on the CPU even beside a GPU, which could not start in so little memory.
demo: export CUDA_VISIBLE_DEVICES :=
demo: LARGE := --memory-limit 1GiB
demo: SMALL := --memory-limit 12MiB
demo: $(INSTALLED)
	$(BIN)/sweep probe sweeps/hubert.yaml $(SMALL)
	$(BIN)/sweep launch sweeps/hubert.yaml --new --agents 2 $(LARGE) $(SMALL)
	$(BIN)/sweep best --yaml > .venv/demo-best.yaml
	$(BIN)/sweep compare .venv/demo-best.yaml $(LARGE) $(SMALL)

# A third worker fills the time in which the others wait.
test: WORKERS = 3
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'not service and not slow and not long and not lowest and not gpu and not simulated_gpu'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'slow and not long'

# CI has no time for these. A few are service tests, which are skipped without root.
test-long: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m long

# On a simulated device, which needs g++, and then on the real one if there is any.
test-gpu: $(INSTALLED)
	$(SIMULATED_GPU) $(BIN)/pytest --numprocesses $(WORKERS) -m 'gpu or simulated_gpu'
	if $(HAS_GPU); then $(BIN)/pytest -m gpu; fi

# Measures on a GPU. Without one, it estimates on the simulated device.
bench-gpu: $(INSTALLED)
	if $(HAS_GPU); then $(BIN)/python benchmarks/gpu.py; else $(SIMULATED_GPU) SIMULATED_GPUS='[{"total_bytes": 85899345920}]' $(BIN)/python benchmarks/gpu.py; fi

# A second environment, with the lowest version of each dependency that pyproject.toml allows. Tests run in it,
# and then its `sweep` command is tried from outside, and the wheel is installed beside torch 2.8.
test-lowest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct --editable '.[postgres,s3,slurm,dashboard]'
	$(BIN)/uv pip freeze --quiet --python $(LOWEST)/bin/python --exclude-editable | grep -v '^pytorch-lightning' > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --constraint $(LOWEST)/versions.txt $(LOWEST_TEST_TOOLS)
	$(ONE_THREAD) $(LOWEST)/bin/pytest -m 'not long and not gpu and not simulated_gpu' $(VERSION_TESTS)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m lowest --lowest=$(LOWEST)/bin/sweep $(LOWEST_SWEEPS)

# A third environment, with what a plain install gets today.
test-latest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LATEST)
	$(BIN)/uv pip install --quiet --python $(LATEST)/bin/python --editable '.[slurm]' $(TEST_TOOLS) torchaudio
	$(ONE_THREAD) $(LATEST)/bin/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'not long and not gpu and not simulated_gpu' $(VERSION_TESTS)

test-services: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'service and not long' $(if $(CI),--require-services)

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
