# Every target sets up what it needs in .venv. It takes Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
VENV := .venv
BUILD := build/python
# The versions to install. Without this file, pip takes the newest.
CONSTRAINTS := constraints/locked.txt
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
INSTALL := $(BIN)/pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS))

NATIVE := CMakeLists.txt $(shell find cmake include kernels src python/binding -type f -not -name '*.pyc')
CPP = $(shell find examples include kernels src python/binding tests -name '*.[ch]pp' -o -name '*.cuh')
# From version 22 it skips system headers, which halves its time.
CLANG_TIDY ?= $(shell command -v clang-tidy-22 || echo clang-tidy)
# It reads only headers that the compiler of its own release has precompiled.
CLANG := $(shell command -v $(subst clang-tidy,clang++,$(CLANG_TIDY)))
# How far its static analyzer follows one function's paths. This is its default.
ANALYZER_NODES ?= 225000
# ON compiles the extension's sources in groups, so a full build is faster and one after a small change slower.
UNITY ?= OFF
HEADERS := $(abspath $(VENV))/headers
# The NVRTC of PyTorch's cu126, cu128 and cu129 wheels.
NVRTC_12 := $(addprefix $(VENV)/nvrtc/,12.6.85 12.8.93 12.9.86)
BUILD_REQUIRES := $(BIN)/python -c \
	'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")'
# All that the package and its extras need, but for the benchmarks.
REQUIRES := $(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	extras = project["optional-dependencies"]; del extras["bench"]; \
	print(*sum(extras.values(), project["dependencies"]), sep="\n")'
LOCK := $(BIN)/uv pip compile pyproject.toml $(VENV)/build-requirements.in --all-extras --universal \
	--python-version 3.11 --upgrade --no-annotate --quiet --custom-compile-command 'make lock'
# Only the modules that are used get bytecode, at their first import, which is much less work than all.
unexport PYTHONDONTWRITEBYTECODE

SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS

.PHONY: install demo test test-models test-newest test-oldest nvrtc-12 test-cpp sanitize-gpu bench schedules \
	lint lint-python lint-cpp format lock clean

install: $(VENV)/.built $(VENV)/.packages

demo: install
	$(BIN)/python examples/demo.py $(if $(TEXT),--text "$(TEXT)") $(ARGS)

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Every language model in the installed transformers, at a tiny size. If all pass, it rewrites their table.
test-models:
	$(MAKE) test ARGS="tests/hf/test_architectures.py --junitxml build/models.xml -o junit_family=xunit1"
	$(BIN)/python -m tests.support.model_table build/models.xml docs/architectures.md

# These two have environments of their own. This one starts afresh, so that nothing in it is out of date.
test-newest:
	rm -rf build/newest
	$(MAKE) test VENV=build/newest/venv BUILD=build/newest/python CONSTRAINTS=

test-oldest:
	$(MAKE) test VENV=build/oldest/venv BUILD=build/oldest/python CONSTRAINTS=constraints/oldest.txt

# With these installed, `make test` also compiles the kernels with each of them.
nvrtc-12: $(NVRTC_12)

# Needs GoogleTest from the system.
test-cpp: $(VENV)/.tools $(lastword $(NVRTC_12))
	cmake -G Ninja -B build/sanitized -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-g1 $(SANITIZERS)" -DSTRETTO_TESTS=ON \
		-DSTRETTO_UNITY=ON -DSTRETTO_HEADER_PACKAGES=$(HEADERS) -DPython_EXECUTABLE=$(BIN)/python --log-level=WARNING
	cmake --build build/sanitized --parallel "$$(nproc)" -- --quiet
	LD_LIBRARY_PATH="$$($(BIN)/python -c 'import scipy_openblas32 as blas; print(blas.get_lib_dir())'):$(lastword $(NVRTC_12))/nvidia/cuda_nvrtc/lib" \
		build/sanitized/stretto_tests --gtest_brief=1

# Needs a Hopper GPU and the CUDA toolkit. PyTorch's own allocator would hide an overrun inside its blocks.
sanitize-gpu: install
	for tool in memcheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python -m pytest -m gpu tests/kernels/test_every_kernel.py $(ARGS) || exit; \
	done

bench: install
	$(INSTALL) liger-kernel torchao
	$(BIN)/python -m bench $(ARGS)

schedules: install
	$(BIN)/stretto schedule all --output src/cuda/attention/solved_tables.hpp

lint: lint-python lint-cpp

lint-python: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Needs clang-format, clang-tidy and GoogleTest from the system. Nothing is built in build/lint but precompiled
# headers. An older clang-tidy does not know one of nanobind's flags.
lint-cpp: $(VENV)/.tools
	clang-format --dry-run --Werror $(CPP)
	cmake --fresh -G Ninja -B build/lint -DSTRETTO_PYTHON=ON -DSTRETTO_TESTS=ON \
		$(if $(CLANG),-DCMAKE_CXX_COMPILER=$(CLANG)) -DCMAKE_DISABLE_PRECOMPILE_HEADERS=$(if $(CLANG),OFF,ON) \
		-DSTRETTO_HEADER_PACKAGES=$(HEADERS) -DPython_EXECUTABLE=$(BIN)/python --log-level=WARNING
	$(if $(CLANG),MAKEFLAGS= ninja -C build/lint --quiet $(foreach each,stretto _native stretto_tests,CMakeFiles/$(each).dir/cmake_pch.hxx.pch))
	sed 's/ -mtls-dialect=gnu2//' build/lint/compile_commands.json > build/compile_commands.json
	printf '%s\n' $(filter %.cpp,$(CPP)) | xargs -P "$$(nproc)" -n 1 $(CLANG_TIDY) --quiet -p build \
		$(addprefix --extra-arg=,-I$(CURDIR) -I$(CURDIR)/include -I$(CURDIR)/src -Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES))

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	clang-format -i $(CPP)

# Moves the locked versions to the newest releases, and the oldest ones to the newest that fit oldest.in.
lock: $(VENV)/.tools
	$(BIN)/pip install --quiet uv
	$(BUILD_REQUIRES) | grep -v ^nvidia- > $(VENV)/build-requirements.in
	$(LOCK) --output-file constraints/locked.txt
	$(LOCK) --output-file constraints/oldest.txt --constraints constraints/oldest.in

clean:
	rm -rf $(VENV) build

# An environment keeps the Python that made it. NVIDIA's headers get a folder of their own, because PyTorch asks for
# other versions of those packages.
$(VENV)/.tools: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) cmake ninja scipy-openblas32 $$($(BUILD_REQUIRES) | grep -v ^nvidia-)
	rm -rf $(HEADERS)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(HEADERS) $$($(BUILD_REQUIRES) | grep ^nvidia-)
	touch $@

# Without build isolation the build folder stays valid, so a change recompiles only what it touches.
$(VENV)/.built: $(VENV)/.tools $(NATIVE)
	@echo "Building Stretto. The first time, this takes a few minutes."
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings=build-dir=$(BUILD) \
		--config-settings=cmake.define.STRETTO_HEADER_PACKAGES=$(HEADERS) \
		--config-settings=cmake.define.STRETTO_UNITY=$(UNITY) \
		--config-settings=cmake.define.STRETTO_WERROR=$(if $(CI),ON,OFF) --editable .
	touch $@

# After the build, so that with two jobs clang-tidy can run meanwhile.
$(VENV)/.packages: $(VENV)/.tools | $(VENV)/.built
	@echo "Installing PyTorch and the other packages."
	$(INSTALL) --no-compile $$($(REQUIRES) | grep -v ^stretto)
	touch $@

$(VENV)/nvrtc/%: | $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ nvidia-cuda-nvrtc-cu12==$*
