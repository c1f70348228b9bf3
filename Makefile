PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu

demo: .venv/installed
	$(BIN)/normfuse info
	$(BIN)/normfuse bench --quick --output results/demo.json
	$(BIN)/python examples/transformer.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal

# Installs and builds nothing: $(PYTHON) must have what docs/gpu.md lists.
gpu: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 16 -m gpu --junit-xml results/gpu-tests.xml
	$(PYTHON) -m normfuse bench --device cuda --output results/cuda.json

.venv/installed: pyproject.toml requirements-dev.txt CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[hf,bench]"
	touch $@
