PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint hardware offline

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup \
		$(if $(LOWGEMM_TEST_ALL),,-m "not thorough") $(PYTEST_ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs no network and no .venv: it uses the machine's own Python, with its torch and Triton.
hardware:
	$(PYTHON) benchmarks/hardware.py $(HARDWARE_ARGS)

# The pure-Python packages that `make hardware` needs, to copy to a machine that lacks them.
offline:
	$(PYTHON) -m pip install -q --upgrade --no-compile --target build/offline \
		threadpoolctl tqdm pytest pytest-xdist

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# One stamp for each extra in pyproject.toml.
.venv/.%: .venv/.base
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
