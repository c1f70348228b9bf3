PYTHON ?= python3
TORCH ?= 2.13.0
# A wheel to test in place of the checkout.
WHEEL ?=
# For `make gpu`: its seconds, and any choice of stages.
BUDGET ?= 300
STAGES ?=
VENV ?= .venv
BIN := $(VENV)/bin
CPP := CMakeLists.txt $(wildcard csrc/*/*.* csrc/*/*/*.*)
READY := $(VENV)/torch-$(TORCH)
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test types tests slow gpu dist sanitize emulate

demo: $(READY)
	@$(BIN)/python examples/demo.py

test: $(READY) $(VENV)/newest-triton
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(MAKE) -j2 types tests

types: $(READY)
	$(BIN)/mypy

tests: $(READY)
	$(PYTEST)

# All that `make test` leaves out at this commit. In one process, because some tests need 9 GB.
slow: $(READY) $(VENV)/newest-triton $(VENV)/libraries
	$(BIN)/pytest -q -m slow

# Installs and builds nothing: $(PYTHON) must have what docs/gpu.md lists.
gpu: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) -m gpu --budget $(BUDGET) $(STAGES)

dist: $(READY)
	$(BIN)/python -m build -C cmake.define.NORMFUSE_PORTABLE=ON

# The tests of the CPU kernels alone, for the other builds of the library below.
KERNEL_TESTS := $(addprefix tests/ops/test_,cases.py values.py same_bits.py activation.py) -k cpu-
built = build/$(1)/site/normfuse/libnormfuse_cpu.so

$(call built,sanitize): DEFINES := NORMFUSE_SANITIZE=ON
$(call built,x86_64): DEFINES := CMAKE_CXX_COMPILER=x86_64-linux-gnu-g++ NORMFUSE_PORTABLE=ON
$(call built,aarch64): DEFINES := CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	CMAKE_SYSTEM_NAME=Linux CMAKE_SYSTEM_PROCESSOR=aarch64
$(call built,%): $(CPP) | $(READY)
	$(BIN)/pip install -q --no-deps --upgrade --target build/$*/site . -C install.strip=false \
		-C build-dir=build/$*/objects $(addprefix -C cmake.define.,$(DEFINES))

sanitize: $(call built,sanitize) $(READY)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000 \
		$(PYTEST) --capture=sys --library $(call built,sanitize) $(KERNEL_TESTS)

# Needs an x86-64 machine with Debian's qemu-user and g++-aarch64-linux-gnu.
emulate: $(foreach cpu,x86_64 aarch64,build/$(cpu)/host $(call built,$(cpu))) $(READY)
	$(PYTEST) --emulator "qemu-x86_64 -cpu qemu64 build/x86_64/host $(call built,x86_64)" \
		$(KERNEL_TESTS)
	NORMFUSE_CPU_ISA=neon $(PYTEST) $(KERNEL_TESTS)neon --emulator \
		"qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/host $(call built,aarch64)"

build/%/host: FFI = build/$*/ffi/tvm_ffi
build/%/host: tests/support/emulator_host.cpp | $(READY)
	$(BIN)/pip install -q --no-deps --upgrade --target build/$*/ffi --only-binary :all: \
		--platform manylinux_2_28_$* "apache-tvm-ffi<0.2"
	$*-linux-gnu-g++ -std=c++20 -O1 $< -o $@ -I$(FFI)/include -L$(FFI)/lib -ltvm_ffi \
		-Wl,-rpath,$(abspath $(FFI))/lib

# torch's GPU builds bring their own Triton. Beside a CPU build, the tests get the oldest supported.
# The library builds while the tools download, and Python compiles only the modules that get used.
unexport PYTHONDONTWRITEBYTECODE
# What pyproject.toml asks for, with its extras.
NEEDED := 'apache-tvm-ffi<0.2' matplotlib rich typer 'transformers>=5' onnx onnxruntime
INSTALL := $(BIN)/pip install -q --no-compile
$(READY): pyproject.toml requirements-dev.txt $(or $(WHEEL),$(CPP)) | $(BIN)/pip
	$(MAKE) -j2 $(VENV)/tools-$(TORCH) $(VENV)/package
	$(BIN)/pip check
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/tools-$(TORCH): pyproject.toml requirements-dev.txt
	rm -f $(VENV)/torch-* $(VENV)/tools-*
	$(INSTALL) torch==$(TORCH) -r requirements-dev.txt $(NEEDED)
	$(BIN)/pip show -q triton || $(INSTALL) 'triton==3.6.0; sys_platform == "linux"'
	touch $@

$(VENV)/package: pyproject.toml $(or $(WHEEL),$(CPP))
	$(INSTALL) --force-reinstall --no-deps $(or $(WHEEL),-e .)
	touch $@

# The bound launch is compared with the newest supported Triton's own route too.
$(VENV)/newest-triton: | $(READY)
	mkdir -p $@
	$(INSTALL) --no-deps --target $@ 'triton==3.9.0; sys_platform == "linux"'

# For the slow tests. With their dependencies, these would replace torch.
LIBRARIES := timm==1.0.32 litgpt==0.5.13 torchtune==0.6.1 x-transformers==2.35.29 \
	einops==0.8.2 einx==0.4.3 frozendict==2.5.1 loguru==0.8.0 torch-einops-utils==0.2.11 \
	bitsandbytes==0.51.0
$(VENV)/libraries: Makefile | $(READY)
	rm -rf $@
	$(INSTALL) --no-deps --target $@ $(LIBRARIES)
	$(INSTALL) --upgrade --target $@ ipython
