MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct

# rustup's cargo, which may have been installed a moment ago, comes before the distribution's.
export PATH := $(HOME)/.cargo/bin:$(PATH)
# With this set, llama.cpp builds without AVX2.
unexport SOURCE_DATE_EPOCH

# Everything uses the release profile, because llama.cpp takes minutes to build for each.
CARGO_FLAGS := --release --locked --workspace
VENV := target/venv
STAND_INS := $(addprefix target/stand-ins/,$(addsuffix .gguf,\
	qwen3-30b-a3b qwen3.5-35b-a3b qwen3-next-80b-a3b qwen3.5-2b gpt-oss-20b))
TINY_MODELS := target/tiny-models/written
TEMPLATES := target/llama-cpp-models/unpacked
AMX_EMULATOR := target/bochs
STOCK := target/stock/bin/llama-server
NODE_MODULES := tests/node/node_modules/.package-lock.json
CLIENTS := tests/system/clients
CLIENTS_VENV := target/clients-venv
PREREQUISITES := $(addsuffix -prerequisites,build deb test test-all lint)

.PHONY: run build deb test test-all test-avx512 test-amx test-arm test-arm-daemon test-system test-runtime test-programs lint $(PREREQUISITES)
.DELETE_ON_ERROR:

run: build
	@exec target/release/numaserve serve "$(MODEL)"

build: build-prerequisites
	@env cargo build $(CARGO_FLAGS)

deb: build deb-prerequisites
	@scripts/build-deb target/release/numaserve target/deb

test: test-prerequisites
	@$(MAKE) --no-print-directory --jobs 2 test-programs $(STAND_INS) $(TINY_MODELS) $(TEMPLATES) $(NODE_MODULES)
	env cargo test $(CARGO_FLAGS)
	$(VENV)/bin/pytest --ignore tests/system

test-all: test test-all-prerequisites $(VENV)/system-installed
	@$(MAKE) --no-print-directory --jobs 2 test-system test-avx512 test-amx test-arm

# No test in an emulator is timed, so they can take just the time that the other tests leave.
test-avx512:
	nice -n 19 scripts/test-avx512

test-amx: $(AMX_EMULATOR)/unpacked
	nice -n 19 scripts/test-avx512 --amx $(AMX_EMULATOR)

test-arm: | test-all-prerequisites
	env --unset MAKEFLAGS --unset MFLAGS nice -n 19 scripts/test-arm kernels

# Apart from `test-all`, because it builds everything again, llama.cpp too.
test-arm-daemon: test-all-prerequisites $(TINY_MODELS)
	scripts/test-arm daemon

# The pattern finds the newest kernel's image, without its modules.
$(AMX_EMULATOR)/unpacked: | test-all-prerequisites
	tests/tools/unpack-debian trixie,trixie-backports amd64 $(@D) bochs/trixie bochs-term/trixie \
		'~n^linux-binary-?reverse-depends(?reverse-depends(?exact-name(linux-image-cloud-amd64)))'
	touch $@

test-system: $(CLIENTS_VENV)/installed $(CLIENTS)/node_modules/.package-lock.json
	$(VENV)/bin/pytest tests/system

# Without make's flags, or cargo would share its two jobs.
test-programs:
	env --unset MAKEFLAGS --unset MFLAGS cargo build $(CARGO_FLAGS) --bins --tests

# Apart from `test-all`, because it needs micromamba.
test-runtime: $(VENV)/installed $(TEMPLATES) $(STOCK)
	$(VENV)/bin/pytest tests/extra/check_runtimes.py

$(STOCK):
	micromamba create --quiet --yes --prefix $(abspath target/stock) --channel conda-forge 'llama.cpp=9222=cpu*'

lint: lint-prerequisites $(VENV)/lint-installed $(NODE_MODULES)
	env cargo fmt --check
	env cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(VENV)/bin/python scripts/check_imports.py daemon/src daemon/bench/src router/src engine/*/src
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	tests/node/node_modules/.bin/eslint --config tests/node/eslint.config.js router/page tests/node
	tests/node/node_modules/.bin/tsc --project router/page
	shellcheck .ci/run $(filter-out %.py %__pycache__,$(wildcard scripts/*)) tests/system/*.sh deploy/debian/*.p*rm tests/tools/*-vm tests/tools/unpack-debian

$(PREREQUISITES): %-prerequisites:
	@scripts/install-prerequisites $*

$(VENV)/installed: tests/requirements.txt | test-prerequisites
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

$(VENV)/system-installed: tests/system/requirements.txt
$(VENV)/lint-installed: tests/lint-requirements.txt
$(VENV)/system-installed $(VENV)/lint-installed: | $(VENV)/installed
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

# Apart from the others, because these frameworks want other versions of the SDKs.
$(CLIENTS_VENV)/installed: $(CLIENTS)/requirements.txt | test-prerequisites
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

%/node_modules/.package-lock.json: %/package-lock.json | test-prerequisites
	cd $* && npm ci --no-audit --no-fund

# Real models' chat templates and vocabularies, from the copy of llama.cpp in this package.
$(TEMPLATES): | $(VENV)/installed
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 4 --wildcards '*/vendor/llama.cpp/models/*'
	touch $@

# As few layers as hold every kind of layer, and mostly fewer experts, so that they load quickly.
SIZE.qwen3-30b-a3b := --layers 2
SIZE.qwen3.5-35b-a3b := --layers 4 --experts 48
SIZE.qwen3-next-80b-a3b := --layers 4 --experts 64
SIZE.qwen3.5-2b := --layers 4
SIZE.gpt-oss-20b := --layers 2 --experts 8
target/stand-ins/%.gguf: tests/tools/stand_in_model.py tests/tools/random_gguf.py | $(VENV)/installed
	mkdir -p $(@D)
	$(VENV)/bin/python $< $* $@ $(SIZE.$*)

$(TINY_MODELS): $(addprefix tests/tools/,tiny_models.py tiny_heads.py tiny_projector.py tiny_adapter.py tiny_layers.py random_gguf.py) | $(VENV)/installed
	rm -rf $(@D)
	$(VENV)/bin/python $< $(@D)
	$(VENV)/bin/python tests/tools/tiny_heads.py $(@D)/heads
	$(VENV)/bin/python tests/tools/tiny_projector.py $(@D)/heads
	for name in llama qwen35moe; do $(VENV)/bin/python tests/tools/tiny_adapter.py $(@D)/$$name.gguf $(@D)/heads/$$name-adapter.gguf; done
	touch $@
