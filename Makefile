# Each target installs what it needs: Debian's or Homebrew's packages through scripts/need.sh, and
# Python's into .venv. macOS has GNU Make 3.81, so this file keeps to that.
.PHONY: help run test test-cpp test-python test-rust test-sanitizers test-metal test-llama test-ascend test-release \
	test-packages test-tsan test-architectures test-large test-portable test-aarch64 test-macos test-clang \
	test-highway test-oldest-torch test-candle-cuda record-release build lint bench perplexity \
	extension gpu-deps gpu-check metal-check ascend-check ascend-tiles cuda-estimates asan-build crate-library \
	interface-tools tools wheel clean
.NOTPARALLEL:

PYTHON_RUN := PYTHONPATH=$(CURDIR)/python .venv/bin/python
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
ON_MACOS := $(filter Darwin,$(shell uname))
FUZZ_SEEDS ?= 4000
HIGHWAY ?= build/newest-highway/include
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
# So that a new clone, with its own path and its own copy of nvcc, finds what another has compiled.
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= true
export CCACHE_COMPILERCHECK ?= content
endif

# The nvcc that is installed, or else PyPI's, which goes beside the virtual environment's packages.
PYPI_NVCC := $(CURDIR)/.venv/cuda/nvidia/cu13/bin/nvcc
NVCC ?= $(or $(shell command -v "$${CUDACXX:-nvcc}"),$(PYPI_NVCC))
# `make test CUDA=OFF` leaves the CUDA back end out. Otherwise a missing nvcc fails the build.
CUDA ?= $(if $(ON_MACOS),OFF,ON)
# One architecture is enough to test with: that of this machine's GPU, if it has one.
CUDA_ARCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),native,90-real)
with_cuda = -DLOGITKIT_CUDA=$(CUDA) $(if $(filter ON,$(CUDA)),-DCMAKE_CUDA_COMPILER=$(NVCC))
with_highway = -DLOGITKIT_HIGHWAY_INCLUDE_DIR="$(abspath $(HIGHWAY))"
one_architecture = -DCMAKE_CUDA_ARCHITECTURES="$(CUDA_ARCH)"

# Configures and builds the preset $(1), or only its targets $(2). $(3) are more CMake options.
preset = cmake --preset $(1) --log-level=WARNING $(3) && \
	cmake --build build/$(1) --parallel $(JOBS) $(if $(2),--target $(2))
# Runs the tests of the preset $(1), or only those whose name matches $(2).
ctest = ctest --test-dir build/$(1) --parallel $(JOBS) --output-on-failure --no-tests=error \
	$(if $(2),--tests-regex $(2))
# Lets the crates link what `make build` has compiled, and share what cargo compiles.
with_library = LOGITKIT_LIB_DIR=$(CURDIR)/build/installed/lib CARGO_TARGET_DIR=$(CURDIR)/build/cargo
CANDLE_CRATE := --locked --manifest-path rust/logitkit-candle/Cargo.toml
# llama.cpp comes from conda-forge, and what needs it is skipped on a machine without micromamba.
LLAMA := $(if $(shell command -v micromamba),build/llama/include/llama.h)
# Installs conda-forge's packages $(2) into the folder $(1).
conda = @command -v micromamba >/dev/null || { echo "Install micromamba first." >&2; exit 2; }; \
	micromamba create --yes --quiet --prefix $(CURDIR)/$(1) --override-channels --channel conda-forge $(2)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]*:.*## / { printf "%-18s%s\n", $$1, $$2 }' Makefile

run: tools ## Build and run the C++ example
	$(call preset,example)
	build/example/examples/cross_entropy_example

test: test-cpp test-python test-rust test-sanitizers test-metal test-llama test-ascend ## The tests that CI runs

test-cpp: build ## The C++ tests, on each SIMD target and on the GPU if there is one
	$(call ctest,release,cpp)

test-python: crate-library ## The Python tests, of which one runs the GPT-2 that is written in candle
	$(with_library) $(PYTHON_RUN) -m pytest -q

test-rust: crate-library ## The two crates' tests
	cd rust && $(with_library) cargo test --quiet
	$(with_library) cargo test --quiet $(CANDLE_CRATE)

test-sanitizers: asan-build ## The C++ tests and the CUDA stand-in under ASan and UBSan
	$(call ctest,asan,cpp)

test-metal: build asan-build interface-tools ## The Metal kernels on the stand-in, and their language
	$(call ctest,release,metal)
	$(call ctest,asan,metal)
	$(PYTHON_RUN) -m pytest -q -m metal

test-llama: crate-library $(LLAMA) ## <logitkit/llama.h> in llama.cpp's sampler chains, from C and C++
	$(if $(LLAMA),tests/llama/run.sh build/installed build/llama,@echo "Skipped: llama.cpp needs micromamba.")

build/llama/include/llama.h:
	$(call conda,build/llama,'llama.cpp=9222=cpu*')

test-ascend: extension ## The Ascend kernels in Triton's interpreter, and lowered for a 910B2
	scripts/ascend.sh "not large"

asan-build: tools
	@scripts/need.sh libgtest-dev libgmock-dev
	@# The CUDA stand-in needs Linux's linker.
	$(call preset,asan,logitkit_tests,$(if $(ON_MACOS),-DLOGITKIT_CUDA=OFF))

test-release: test-packages test-tsan test-architectures ## The next three, for a release

test-packages: crate-library ## Install each package outside the checkout and use it
	@scripts/need.sh gcc=gcc pkg-config=pkgconf
	tests/packaging/run.sh build/release

wheel: tools build/wheel-tools/installed $(if $(filter ON,$(CUDA)),$(NVCC)) ## Linux's wheel in dist/, tried on PYTHONS
	build/wheel-tools/bin/cibuildwheel --print-build-identifiers
	rm -f build/wheel/*.whl dist/*-abi3-*.whl
	SKBUILD_WHEEL_PY_API=cp310 CMAKE_ARGS="$(with_cuda) $$CMAKE_ARGS" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		.venv/bin/pip wheel --verbose --no-deps --no-build-isolation -Cbuild-dir=build/wheel -w build/wheel .
	PATH="$(CURDIR)/build/wheel-tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	build/wheel-tools/bin/abi3audit --strict dist/*-abi3-*.whl
	tests/packaging/wheel.sh $(if $(filter ON,$(CUDA)),--cuda) dist/*-abi3-*.whl $(or $(PYTHONS),python3)

build/wheel-tools/installed: tests/packaging/requirements.txt | .venv/installed
	test -d $(@D) || .venv/bin/python -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

test-tsan: tools ## The C++ tests under TSan
	@scripts/need.sh libgtest-dev libgmock-dev
	$(call preset,tsan,logitkit_tests)
	@# TSan cannot see how oneDNN's OpenMP threads synchronise.
	OMP_NUM_THREADS=1 $(call ctest,tsan)

test-architectures: tools $(NVCC) ## Compile the kernels for every GPU that packages serve
	tests/packaging/gpus.sh $(NVCC)
	cmake --preset architectures --log-level=WARNING $(with_cuda)
	tests/packaging/architectures.sh build/architectures $(JOBS)

test-large: build ## Tensors past 2^31 elements, a long fuzz run and Python's heavy tests; 10 GB
	$(call preset,release,logitkit_large_tests)
	@# The Metal stand-in would take hours for these.
	build/release/tests/logitkit_large_tests --gtest_brief=1 --gtest_filter='-*metal*'
	$(call preset,asan,logitkit_tests)
	LOGITKIT_FUZZ_SEEDS=$(FUZZ_SEEDS) build/asan/tests/logitkit_tests --gtest_filter='*Fuzz*'
	$(PYTHON_RUN) -m pytest -q -m large
	scripts/ascend.sh large

test-portable: test-aarch64 test-macos test-clang test-highway test-oldest-torch test-candle-cuda ## The next six

test-aarch64: tools ## The C++ tests, cross-compiled for 64-bit Arm and run under qemu
	@scripts/need.sh aarch64-linux-gnu-g++=g++-aarch64-linux-gnu qemu-aarch64=qemu-user googletest
	$(call preset,aarch64,logitkit_tests)
	$(call ctest,aarch64)

test-macos: export ZIG := $(CURDIR)/.venv/zig/ziglang/zig
test-macos: tools .venv/zig build/macos-tools/bin/cargo $(HIGHWAY)/hwy/highway.h ## Cross-compile for a Mac
	@scripts/need.sh googletest
	build/macos-tools/bin/actionlint
	$(call preset,macos,logitkit logitkit_static logitkit_tests logitkit_limits \
		cross_entropy_example _native,$(with_highway))
	cmake --install build/macos --prefix build/macos/installed >/dev/null
	PATH="$(CURDIR)/build/macos-tools/bin:$$PATH" LOGITKIT_LIB_DIR=$(CURDIR)/build/macos/installed/lib \
		CARGO_TARGET_DIR=$(CURDIR)/build/macos/cargo cargo clippy --quiet $(CANDLE_CRATE) \
		--target aarch64-apple-darwin --features metal --all-targets -- -D warnings

# This zig has the clang and the libc++ of LLVM 17, as Xcode 16 does.
.venv/zig: | .venv/installed
	.venv/bin/pip install --quiet --target $@ ziglang==0.12.1

build/macos-tools/bin/cargo:
	$(call conda,build/macos-tools,rust=1.96.0 rust-std-aarch64-apple-darwin=1.96.0 actionlint)

test-candle-cuda: crate-library $(NVCC) ## Compile the crate for candle with its cuda feature
	PATH="$(dir $(NVCC)):$$PATH" CUDA_COMPUTE_CAP=$${CUDA_COMPUTE_CAP:-90} $(with_library) \
		cargo clippy --quiet $(CANDLE_CRATE) --features cuda --all-targets -- -D warnings

test-clang: tools ## The C++ tests and the stand-ins, built by clang and with a CBLAS
	@scripts/need.sh clang++=clang libgtest-dev libgmock-dev libopenblas0-pthread
	$(call preset,clang,logitkit_tests)
	$(call ctest,clang)

test-highway: tools $(HIGHWAY)/hwy/highway.h ## The C++ tests on the newest Highway, or HIGHWAY=dir
	@scripts/need.sh libgtest-dev libgmock-dev libdnnl-dev
	$(call preset,highway,logitkit_tests,$(with_highway))
	$(call ctest,highway)

test-oldest-torch: crate-library interface-tools build/oldest-torch/installed ## The Python tests on the oldest torch
	$(with_library) PYTHONPATH=$(CURDIR)/python build/oldest-torch/bin/python -m pytest -q
	PYTHONPATH=$(CURDIR)/python build/oldest-torch/bin/python -m pytest -q -m metal

# It has the Python of .venv, so that it can import the same extension, and pyproject.toml's torch.
build/oldest-torch/installed: requirements-dev.txt pyproject.toml | .venv/installed
	test -d $(@D) || .venv/bin/python -m venv $(@D)
	{ grep -v '^torch==' requirements-dev.txt; grep -o 'torch>=[0-9.]*' pyproject.toml | tr '>' =; } \
		>$(@D)/requirements.txt
	$(@D)/bin/pip install --quiet -r $(@D)/requirements.txt
	@touch $@

record-release: extension interface-tools ## Record today's interface in tests/released/
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/tests/python .venv/bin/python -m interface.records

# The tests of the interface read the headers with clang, and ffi.rs with rustc.
test-python: interface-tools
interface-tools:
	@scripts/need.sh clang=clang rustc=rustc

build/newest-highway/include/hwy/highway.h:
	$(call conda,build/newest-highway,--no-deps libhwy)

build: tools .venv/installed $(if $(filter ON,$(CUDA)),$(NVCC)) ## Build everything into build/release
	@scripts/need.sh libgtest-dev libgmock-dev libdnnl-dev
	$(call preset,release,,$(with_cuda) $(one_architecture))

lint: crate-library $(LLAMA) ## Formatters' checks, linters and the type checker
	@scripts/need.sh git=git clang-format=clang-format clang-tidy=clang-tidy libomp-dev
	$(with_library) scripts/lint.sh

bench: crate-library .venv/peers-installed $(LLAMA) ## Time logitkit beside its peers; ARGS="--help" lists the choices
	$(with_library) $(PYTHON_RUN) benchmarks/run.py $(ARGS)

perplexity: ## distilgpt2's loss on TEXT=file
	@test -n "$$TEXT" || { echo "Usage: make perplexity TEXT=file" >&2; exit 2; }
	@$(MAKE) --no-print-directory extension
	$(PYTHON_RUN) examples/perplexity.py -- "$$TEXT"

extension: tools .venv/installed ## Build only the Python package, for PYTHONPATH=python
	@scripts/need.sh libgtest-dev libgmock-dev
	$(call preset,release,logitkit_python,$(one_architecture))

cuda-estimates: tools $(NVCC) .venv/cuda-tools ## Estimate the hot kernels from their machine code
	@scripts/need.sh libgtest-dev libgmock-dev libdnnl-dev c++filt=binutils
	$(call preset,release,logitkit_objects,$(with_cuda) -DCMAKE_CUDA_ARCHITECTURES=90-real) >&2
	@PATH="$(CURDIR)/.venv/cuda-tools/nvidia/cu13/bin:$$PATH" \
		.venv/bin/python scripts/cuda_estimates.py build/release

gpu-deps: .venv/installed ## Prepare gpu-deps/ for an offline gpu-check
	@scripts/need.sh libhwy-dev googletest
	scripts/gpu-deps.sh

gpu-check: ## On a machine with a GPU: STEPS=tests, sanitizers or bench; the report goes to OUT=dir
	$(or $(PYTHON),python3) scripts/gpu_check.py $(STEPS) $(if $(OUT),--out "$(OUT)") \
		$(if $(REHEARSE),--rehearse)

metal-check: crate-library .venv/peers-installed ## On a Mac: test and time Metal, and print a report
	@$(with_library) $(PYTHON_RUN) scripts/metal_check.py $(if $(REHEARSE),--rehearse)

ascend-check: ## On a machine with an NPU: test CANN Bench's cases, and time them beside torch_npu
	@$(or $(PYTHON),python3) ascend/device_check.py

ascend-tiles: .venv/installed ## Print those cases' tiles, programs and bytes moved
	@scripts/ascend.sh

crate-library: build
	@scripts/need.sh cargo=cargo cargo-clippy=rust-clippy rustfmt=rustfmt
	cmake --install build/release --prefix build/installed >/dev/null

tools:
	@scripts/need.sh g++=g++ cmake=cmake ninja=ninja-build libhwy-dev

.venv/installed: requirements-dev.txt
	@scripts/need.sh python3-venv python3-dev ca-certificates
	test -d .venv || python3 -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt
	@touch $@

.venv/peers-installed: benchmarks/requirements.txt | .venv/installed
	.venv/bin/pip install --quiet -r $<
	@touch $@

$(PYPI_NVCC): | .venv/installed
	PYTHON=.venv/bin/python scripts/fetch-cuda.sh .venv/cuda

.venv/cuda-tools: | .venv/installed
	.venv/bin/pip install --quiet --no-deps --target $@ \
		nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86

clean: ## Remove what was built
	rm -rf build gpu-deps python/logitkit/_native.*
