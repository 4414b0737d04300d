# The short way to every task. Each target installs the Debian packages that it lacks, and says so.
# docs/development.md describes the variables and the plain CMake commands underneath.

BUILD ?= build/release
VENV ?= build/venv
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
MPIRUN ?= mpirun
OPENMPI ?=
SANITIZE ?= address,undefined

comma := ,
sanitized := build/$(subst $(comma),-,$(SANITIZE))
configure = cmake -S . -G Ninja --log-level=WARNING $(CMAKE_FLAGS) \
	$(if $(shell command -v ccache),-DCMAKE_C_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
cuda = -DSENNIT_CUDA_INCLUDE="$$(tools/cuda-headers build/cuda-headers)"
openmpi = -DSENNIT_OPENMPI="$(OPENMPI);$$(tools/openmpi-headers build/openmpi-headers)"
compile = cmake --build $(BUILD) -j $(JOBS)
ctest = ctest --output-on-failure --no-tests=error -j $(JOBS)

.NOTPARALLEL:
.PHONY: all help run test test-sanitized test-restless test-fuzz test-model test-gpu test-rdma test-nic test-python \
	test-vllm test-launchers test-debian-13 gpu-kit test-gpu-kit bench bench-native lint install deb wheel clean \
	configure configure-tests configure-python

all: configure ## Build the sennit command, the provider and the libraries
	$(compile)

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-16s%s\n", $$1, $$2 }'

run: packages-build packages-mpi ## Run an MPI program over shared memory and over TCP
	$(configure) -B $(BUILD) $(cuda) $(openmpi) -DSENNIT_EXAMPLES=ON
	$(compile) --target sennit_command sennit-fi mpi_tour
	@examples/mpi/run $(BUILD) $(MPIRUN)

test: packages-deb configure-tests ## Run the tests that need no special hardware or emulator
	$(compile)
	$(ctest) --test-dir $(BUILD) -LE rdma $(CTEST_FLAGS)

test-sanitized: packages-build packages-mpi packages-test ## Run the GoogleTest programs with SANITIZE=address,undefined or thread
	$(configure) -B $(sanitized) -DCMAKE_BUILD_TYPE=Sanitize $(cuda) -DSENNIT_TESTS=ON -DSENNIT_SANITIZE=$(SANITIZE)
	cmake --build $(sanitized) -j $(JOBS) --target googletest_programs
	$(ctest) --test-dir $(sanitized) -L googletest -LE rdma $(CTEST_FLAGS)

test-restless: ## Hunt for rare races: the same under ThreadSanitizer, with endpoint threads that keep stepping in
	$(MAKE) test-sanitized SANITIZE=thread sanitized=build/restless CMAKE_FLAGS="$(CMAKE_FLAGS) -DSENNIT_RESTLESS=ON"

test-gpu: packages-gpu ## Run the GPU tests and their benchmark on this node's GPU
	$(configure) -B $(BUILD) $(cuda) -DSENNIT_TESTS=ON
	$(compile) --target gpu_kit_programs
	tests/memory/gpu/kit/assemble $(BUILD) build/gpu-kit
	build/gpu-kit/run build/gpu-results

gpu-kit: configure-tests wheel ## Make build/gpu-kit, which does that and more on a node with nothing but the driver
	$(compile) --target gpu_kit_programs
	tests/memory/gpu/kit/assemble $(BUILD) build/gpu-kit dist/sennit-*.whl

test-gpu-kit: gpu-kit ## Rehearse the kit against the doubles
	tests/memory/gpu/kit/rehearse $(BUILD) build/gpu-kit

test-fuzz: packages-build packages-test packages-fuzz ## Fuzz the decoders; FUZZ='60 frames' gives one of them longer
	CC=clang CXX=clang++ $(configure) -B build/fuzz -DCMAKE_BUILD_TYPE=Fuzz -DSENNIT_TESTS=ON \
		-DSENNIT_CUDA=OFF -DSENNIT_ROCM=OFF -DSENNIT_WERROR=OFF -DSENNIT_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz -j $(JOBS) --target fuzz
	tests/fuzz/run build/fuzz $(FUZZ)

test-model: packages-build packages-model ## Check the lock-free protocols with spin, and the ring on emulated aarch64
	tests/model/run

test-rdma: packages-rdma configure-tests ## Run the NIC link over real verbs (Soft-RoCE in QEMU) and under libfabric 2.6
	$(compile)
	$(ctest) --test-dir $(BUILD) -L rdma -j 1 $(CTEST_FLAGS)

test-nic: configure-tests ## Check the NIC link on this host's RDMA NIC
	$(compile) --target link_contract_test provider_test sennit_command mpi_tour
	tests/transport/ofi/nic-suite $(BUILD) $(MPIRUN)

test-python: packages-python configure-tests wheel ## Test the wheels, with NIXL too, and the install from git
	$(compile) --target sennit_cuda_double sennit_hsa_double
	SENNIT_CUDA_DOUBLE=$(abspath $(BUILD))/gpu-doubles/libcuda.so.1 tests/package/python build/wheel dist

test-vllm: packages-test wheel ## Run vLLM's prefill and decode over the wheel, on the CPU; it takes 8 GB
	tests/frontends/vllm/run build/vllm dist

test-launchers: packages-slurm configure-tests ## Run MPI programs under Open MPI 5, MPICH, Intel MPI and Slurm
	$(compile) --target sennit_command sennit-fi
	SENNIT_BUILD=$(abspath $(BUILD)) python3 tests/frontends/mpi/launchers_test.py

test-debian-13: packages-debian ## Run `make run test` on a Debian 13 that debootstrap makes; needs root
	tools/with-debian trixie build/debian-13 make run test JOBS=$(JOBS) CMAKE_FLAGS="$(CMAKE_FLAGS)" CTEST_FLAGS="$(CTEST_FLAGS)"

bench: packages-bench configure-tests $(VENV)/ready ## Measure Sennit beside its peers; BENCH='compare shm' runs one part
	$(compile) --target sennit_command sennit-fi floors rail_bench fabric_bench load_bench
	$(VENV)/bin/python bench/run --build $(BUILD) $(BENCH)

bench-native: packages-bench configure-python ## Measure the native API beside NIXL, Mooncake and ucx_perftest
	$(compile) --target sennit_command _native sennit-nixl
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps -r bench/native/requirements.txt
	tools/testhost bench/native/perftest $(BUILD)/bin/sennit "$$(bench/peers)/openmpi/bin/ucx_perftest"
	set -e; for link in shm tcp; do for direction in read write; do \
		PYTHONPATH=$(BUILD)/python tools/testhost $(VENV)/bin/python bench/native/scatter $$link $$direction; \
	done; done
	PYTHONPATH=$(BUILD)/python tools/testhost $(VENV)/bin/python bench/native/awaiters
	SENNIT_PYTHON=$(VENV)/bin/python $(BUILD)/bin/sennit nixl install
	set -e; for link in shm tcp; do tools/testhost $(VENV)/bin/python -B bench/native/back-ends $$link; done

lint: packages-lint configure-python ## Check the layout and lint all code; CHECK=format runs one check
	VENV=$(VENV) tools/lint $(BUILD) $(CHECK)

install: all ## Install into PREFIX
	cmake --install $(BUILD) --prefix $(PREFIX)

deb: packages-deb all ## Make a Debian package in BUILD
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)

wheel: packages-build packages-mpi ## Make the manylinux wheels in dist/; needs micromamba
	CMAKE_FLAGS="$(CMAKE_FLAGS)" tools/wheel build/wheel dist

clean: ## Remove everything that was built
	rm -rf build dist

configure: packages-build packages-mpi
	$(configure) -B $(BUILD) $(openmpi)

configure-tests: packages-build packages-mpi packages-test
	$(configure) -B $(BUILD) $(cuda) $(openmpi) -DSENNIT_TESTS=ON

configure-python: packages-python configure-tests $(VENV)/ready
	$(configure) -B $(BUILD) -DSENNIT_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python

packages-%:
	@tools/install-packages $*

$(VENV)/ready: tools/requirements.txt | packages-build
	@echo "Installing the Python tools into $(VENV)"
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@
