PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' api/__init__.py)

# For the image targets. Any of buildah, podman and docker will do.
BUILDER ?= podman
REGISTRY ?= registry.example.com
IMAGE ?= $(REGISTRY)/kmod-operator:$(VERSION)
BUNDLE_IMAGE ?= $(REGISTRY)/kmod-operator-bundle:$(VERSION)
CATALOG_IMAGE ?= $(REGISTRY)/kmod-operator-catalog:$(VERSION)
# For make release, which needs podman or buildah.
PLATFORMS ?= linux/amd64,linux/arm64
BUILD_FLAGS ?=
DIST ?= dist

.PHONY: help setup demo test test-all test-budget test-promise test-simulation test-faults test-upgrade guests test-kernel test-node test-agent \
	test-hosts test-build test-release test-image-python test-quick-image-python bench lint generate lock dist release \
	image-build image-push image-push-all bundle-build bundle-push catalog-build catalog-push

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed")'
	@echo "Installing Python packages into .venv ..."
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

setup: .venv/installed ## install the Python packages, and nothing else

demo: setup ## see it work on a local control plane; KEEP=1 leaves the cluster up
	@$(BIN)/python -m hack.demo $(if $(KEEP),--keep)

test: setup ## unit tests, and integration tests on a real API server
	@$(BIN)/python -m hack.lab.tools
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

test-all: test test-budget test-promise test-simulation test-faults test-upgrade test-build test-kernel test-hosts test-image-python test-release ## every suite

test-budget: setup ## rollouts, their builds and drains, and the budget's promise, on a real API server
	@$(BIN)/python -m hack.lab.tools
	$(BIN)/pytest -q -n 3 --dist worksteal tests/budget $(ARGS)

test-promise: setup ## nodes that hang, vanish and lose their devices, under the real node lifecycle controller
	@$(BIN)/python -m hack.lab.tools
	$(BIN)/pytest -q -n 4 --dist worksteal tests/promise $(ARGS)

test-simulation: setup ## seeded histories of a cluster in memory; ARGS='--replay SEED' shows one
	nice -n 19 $(BIN)/python -m tests.simulation --histories 1000 --jobs 2 $(ARGS)

test-faults: setup ## an API server that misbehaves, and an operator that is killed
	$(BIN)/pytest -q tests/faults $(ARGS)

test-upgrade: setup ## the released operator, taken from git, is replaced with this one
	$(BIN)/pytest -q tests/upgrade $(ARGS)

guests: setup
	@$(BIN)/python -m hack.vm.prepare

test-kernel: test-node test-agent ## the whole path, and the agent, in QEMU guests; needs root on Debian 12

# These share one guest. The second leaves it on another kernel, so it goes last.
NODE_TESTS := tests/kernel/test_real_device.py tests/kernel/test_real_node.py
# KMM's webhook listens on every address, so its lab gets a network that has only loopback.
LOOPBACK_ONLY := unshare --net sh -c 'ip link set lo up && exec "$$@"' sh

test-node: guests ## the whole path on a real node; with KMM_MANAGER, through real KMM too
	$(if $(KMM_MANAGER),$(LOOPBACK_ONLY)) $(BIN)/pytest -q $(NODE_TESTS) $(ARGS)

test-agent: guests
	$(BIN)/pytest -q tests/kernel $(addprefix --ignore=,$(NODE_TESTS)) $(ARGS)

test-hosts: guests ## ordinary hosts with systemd, udev and a real NIC driver: the agent alone, and two nodes
	$(BIN)/pytest -q tests/hosts $(ARGS)

test-build: guests ## building, signing and DKMS, with a real registry, buildah and Debian's packages
	$(BIN)/pytest -q tests/build $(ARGS)

test-release: guests ## make release into a registry on loopback, from which a real node installs it
	$(BIN)/pytest -q tests/release $(ARGS)

# The image's Python and the image's packages, with what the tests need beside them.
.venv-image/installed: Containerfile requirements.lock .venv/installed
	rm -rf .venv-image
	$(BIN)/python -m hack.image_python .venv-image
	@touch $@

test-image-python: .venv-image/installed guests ## the unit and registry tests, on the image's Python and packages
	.venv-image/bin/pytest -q -n 2 --dist loadfile tests/unit tests/build/test_registry.py $(ARGS)

# What CI has time for: the programs that run in pods on the nodes, with no guest.
test-quick-image-python: .venv-image/installed guests
	.venv-image/bin/pytest -q tests/unit/test_agent_rules.py tests/unit/test_builder.py tests/build/test_registry.py \
	  $(addprefix --deselect=tests/build/test_registry.py::,test_under_secure_boot test_a_compiled_module test_an_upcoming) $(ARGS)

bench: setup ## speed and memory, beside their baselines
	@$(BIN)/python -m hack.bench $(ARGS)

lint: setup ## style, types, import layers, and that generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m hack.generate --check

generate: setup ## rewrite config/ and the generated docs
	$(BIN)/python -m hack.generate

lock: setup ## rewrite requirements.lock; ARGS=--upgrade takes newer versions
	$(BIN)/uv pip compile --quiet --no-config pyproject.toml --group build --universal --python-version 3.11 --only-binary :all: \
	  --generate-hashes --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock $(ARGS)

release: setup ## push the image, its SBOM, the chart, the bundle and the catalog to REGISTRY
	@$(BIN)/python -m hack.release --registry '$(REGISTRY)' --builder '$(BUILDER)' --platforms '$(PLATFORMS)' \
	  --build-flags='$(BUILD_FLAGS)' --into '$(DIST)'

dist: setup ## write config/ with your image names to dist/
	$(BIN)/python -m hack.generate --into dist --image '$(IMAGE)' --bundle-image '$(BUNDLE_IMAGE)' --catalog-image '$(CATALOG_IMAGE)'

image-build: ## build IMAGE
	$(BUILDER) build -f Containerfile -t '$(IMAGE)' .

image-push-all: ## build IMAGE for amd64 and arm64, and push it; needs podman or buildah, and QEMU's binfmt handlers
	$(BUILDER) build -f Containerfile --platform linux/amd64,linux/arm64 --manifest '$(IMAGE)' .
	$(BUILDER) manifest push --all --rm '$(IMAGE)' 'docker://$(IMAGE)'

image-push: image-build ## build and push IMAGE
	$(BUILDER) push '$(IMAGE)'

bundle-build: dist ## build BUNDLE_IMAGE
	$(BUILDER) build -f dist/config/olm/bundle.Dockerfile -t '$(BUNDLE_IMAGE)' dist/config/olm

bundle-push: bundle-build ## build and push BUNDLE_IMAGE
	$(BUILDER) push '$(BUNDLE_IMAGE)'

catalog-build: dist ## build CATALOG_IMAGE
	$(BUILDER) build -f dist/config/olm/catalog.Dockerfile -t '$(CATALOG_IMAGE)' dist/config/olm

catalog-push: catalog-build ## build and push CATALOG_IMAGE
	$(BUILDER) push '$(CATALOG_IMAGE)'
