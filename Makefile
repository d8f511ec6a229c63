# Everything is installed into .venv, and built in build/.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_DEPEND := true
endif

TRIMTAB_CUDA ?= ON
WERROR := TRIMTAB_WERROR=$(if $(CI),ON,OFF)
OPTIONS := $(WERROR) TRIMTAB_CUDA=$(TRIMTAB_CUDA)
ENGINE := CMakeLists.txt $(shell find cmake include src -type f)
CXX_FILES := $(shell find include src tests/cpp examples/cpp -name '*.cpp' -o -name '*.h' -o -name '*.cu')
PACKAGE := $(shell find python -name '*.py')
# With OpenMP's long spins, the two processes would slow each other several times over.
PYTEST := GOMP_SPINCOUNT=3000 $(BIN)/pytest -n 2 --dist loadfile
HAS_APT := [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null

.PHONY: install demo test test-all test-install test-oldest sanitize lint format docs benchmark benchmark-checkpoints clean
install: .venv/with-dev

demo: .venv/with-demo
	$(BIN)/python examples/demo/demo.py

test: install build/tests llama.cpp
	$(BIN)/ctest --test-dir build --output-on-failure --parallel 2
	$(PYTEST) -m 'not long'

test-all: test cluster-tools
	$(PYTEST) -m long

# Each of these builds the engine again, in a new environment. With the folder and the flags of our
# own build, the first takes most of its objects from ccache.
test-install: install
	SKBUILD_BUILD_DIR=build SKBUILD_CMAKE_DEFINE=$(WERROR) \
	  $(BIN)/pytest --slow tests/python/test_install.py::test_the_readme

test-oldest: install
	$(BIN)/pytest --slow tests/python/test_install.py::test_the_oldest_versions

sanitize: build/sanitized
	$(BIN)/ctest --test-dir build --output-on-failure --parallel 2 -C Sanitized -R _sanitized

lint: install build/tests
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python -c 'import trimtab.engine, nanobind.stubgen as s; s.main()' \
	  -q -m trimtab._engine -o python/trimtab/_engine.pyi
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python tools/includes.py
	$(BIN)/python tools/tidy.py build

format: install
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

docs: install
	$(BIN)/python -m trimtab.settings.reference > docs/settings.md

benchmark: install
	$(if $(DOLLY),,$(error name a JSON Lines file of databricks-dolly-15k rows: make $@ DOLLY=FILE))
	$(BIN)/python benchmarks/targets.py --dataset "$(DOLLY)" $(ARGS)

benchmark-checkpoints: install
	$(BIN)/python benchmarks/checkpoints.py

clean:
	rm -rf .venv build

# DeepSpeed comes as source, and is built without isolation too: hence setuptools and wheel.
.venv/build-tools: pyproject.toml CMakeLists.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trimtab needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python tools/requirements.py > $@.txt
	$(BIN)/pip install --quiet -r $@.txt setuptools wheel
	touch $@

# The package with one of its extras. They share the build.
.venv/with-%: .venv/build-tools $(ENGINE) $(PACKAGE)
	@echo "Installing the dependencies and building the engine; the first time takes a few minutes."
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build -Cinstall.strip=false \
	  $(addprefix -Ccmake.define.,$(OPTIONS)) -e '.[$*]'
	$(BIN)/python -m compileall -q python
	touch $@

.PHONY: llama.cpp cluster-tools doctest ccache build/tests build/sanitized

# The tests of GGUF files run them in it.
export LLAMA_CPP ?= $(CURDIR)/build/llama.cpp
llama.cpp:
	tests/install_llama_cpp.sh "$(LLAMA_CPP)"

# The tests of several nodes start their own Slurm, and skip without root or these programs.
cluster-tools:
	@if $(HAS_APT); then tests/install_cluster_tools.sh; fi

# doctest comes from the system, or from Debian's packages for root; otherwise CMake downloads it.
doctest:
	@if [ ! -d /usr/include/doctest ] && $(HAS_APT); then \
	  apt-get update -qq && apt-get install -y -qq doctest-dev; fi

ccache:
	@if ! command -v ccache >/dev/null && $(HAS_APT); then \
	  apt-get update -qq && apt-get install -y -qq ccache; fi

build/tests: install doctest
	$(BIN)/cmake -S . -B build -DTRIMTAB_TESTS=ON $(addprefix -D,$(OPTIONS)) --log-level=WARNING
	$(BIN)/cmake --build build

build/sanitized: build/tests
	$(BIN)/cmake --build build --target sanitized
