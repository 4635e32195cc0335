# Everything is installed inside this folder: Python packages in .venv, servers in .tools.
PYTHON ?= python3
DEVICE ?= cuda
PIP = .venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin
# Only what is used gets compiled, at its first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-megatron test-torch lint lint-examples benchmark gpu-check schema servers conda-servers guest

demo: .venv/installed
	.venv/bin/ckptbench run

test: .venv/installed servers
	.venv/bin/pytest -n 4 -m 'not thorough' $(ARGS)

test-all: .venv/installed servers
	.venv/bin/pytest -n 4 $(ARGS)

# Megatron's current release needs Python 3.12, so it gets an environment of its own.
test-megatron: servers
	test -x .venv-megatron/bin/pip || $(PYTHON) -m venv .venv-megatron
	.venv-megatron/bin/pip install --quiet '.[safetensors]' 'megatron-core==0.21.*' \
		'nvidia-resiliency-ext>=0.7.1' hypothesis pytest pytest-timeout pytest-xdist
	.venv-megatron/bin/pytest tests/rank/engines tests/rank/state/test_cuda.py -k 'megatron or odd_divisions'

# Each release of torch gets an environment of its own. conda-forge's builds for the CPU are small.
test-torch: test-torch-2.1 test-torch-2.4 test-torch-2.7 test-torch-2.10 test-torch-newest

test-torch-%: .venv-torch-%/installed servers
	.venv-torch-$*/bin/python -m pytest -n 2 tests/test_torch_releases.py $(ARGS)

.PRECIOUS: .venv-torch-%/installed
.venv-torch-2.1/installed: BESIDE = 'numpy<2'
.venv-torch-%/installed: pyproject.toml
	if [ $* = newest ]; then \
		$(PYTHON) -m venv $(@D) && $(@D)/bin/python -m pip install --quiet --upgrade torch; \
	else \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" -c conda-forge \
			python=3.11 pip pytorch-cpu=$* $(BESIDE); \
	fi
	$(@D)/bin/python -m pip list --format freeze | grep '^torch==' | tee $(@D)/torch.txt
	$(@D)/bin/python -m pip install --quiet --no-compile '.[safetensors]' $(BESIDE) \
		hypothesis pytest pytest-timeout pytest-xdist
	$(@D)/bin/python -m pip list --format freeze | grep '^torch==' | cmp - $(@D)/torch.txt
	touch $@

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# The linters of Kubernetes and of GitHub Actions get an environment of their own.
lint-examples:
	test -x .venv-examples/bin/actionlint || \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-examples" -c conda-forge actionlint
	test -x .venv-examples/python/bin/pip || $(PYTHON) -m venv .venv-examples/python
	.venv-examples/python/bin/pip install --quiet check-jsonschema kubernetes-validate
	.venv-examples/bin/actionlint docs/examples/github-*.yml .github/workflows/*.yml
	.venv-examples/python/bin/check-jsonschema --builtin-schema github-actions action.yml
	.venv-examples/python/bin/kubernetes-validate --strict docs/examples/kubernetes*.yaml

benchmark: .venv/installed servers
	.venv/bin/python -m benchmarks $(ARGS)

# It installs nothing, and takes the torch that $(PYTHON) has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) $(ARGS)

schema: .venv/installed
	.venv/bin/python -c 'import json, msgspec, ckptbench; \
		print(json.dumps(msgspec.json.schema(ckptbench.Result), indent=1))' >docs/result.schema.json
	.venv/bin/python docs/generate_options.py >docs/reference/options.md

# torchtitan requires all that its trainer needs, and the tests use only its checkpoints.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11 or newer: make PYTHON=...")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) -e '.[dev]'
	$(PIP) --no-deps torchtitan
	touch $@

servers: .tools/bin/azurite-blob

# Microsoft's emulator of Azure Blob Storage. Its tests skip where there is no npm.
.tools/bin/azurite-blob: | conda-servers
	mkdir -p .tools/bin
	if command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --prefix .tools/azurite azurite@3.35.0 && \
		ln -sf ../azurite/node_modules/.bin/azurite-blob $@; \
	fi

conda-servers:
	@if ! { command -v minio && command -v garage && command -v s5cmd; } >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" -c conda-forge minio-server garage s5cmd; \
	fi; \
	command -v minio >/dev/null || { \
		echo "MinIO is missing, and micromamba did not install it: S3 tests fall back to moto."; \
		test "$$CI" != true || { echo "With CI=true that is a failure."; exit 1; }; }

# Debian's promtool checks the alert rules. Installing its package would start a server.
.tools/bin/promtool: | servers
	mkdir -p .tools/prometheus .tools/bin
	cd .tools/prometheus && apt-get download -qq prometheus && dpkg --extract *.deb .
	mv .tools/prometheus/usr/bin/promtool $@
	rm -r .tools/prometheus

# Debian's kernel, for the guest that the NFS test boots. It is unpacked here, and not installed.
guest: .tools/kernel/ready

.tools/kernel/ready: | servers
	mkdir -p .tools/kernel
	cd .tools/kernel && \
		apt-get download -qq $$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $$2 }') && \
		dpkg --extract *.deb . && rm *.deb && depmod --basedir . $$(ls lib/modules)
	touch $@
