PYTHON ?= python3

VERSIONS = test-oldest test-py312 test-py313 test-newest

.PHONY: test test-slow test-quick test-versions $(VERSIONS) test-posix test-windows test-package test-slurm
.PHONY: test-core test-frameworks test-libraries lint lint-style lint-types lint-windows-types lint-workflow demo benchmark soak

OLD_NNUNETS = $(addprefix .venv-dev/old/,nnunet-1.7.1 nnunetv2-2.2.1 nnunetv2-2.4.2 nnunetv2-2.5.2 nnunetv2-2.6.2 \
	nnunetv2-2.7.0 nnunetv2-2.8.0 fft_conv_pytorch-1.2.0 $(addprefix batchgeneratorsv2-,0.2.1 0.3.0 0.3.2 0.3.5))

# Three on two cores, as many of these tests wait.
CORE = -m pytest -n 3 --ignore tests/frameworks --ignore tests/libraries $(ARGS)
QUICK = tests/unit tests/released $(addprefix tests/test_,$(addsuffix .py, \
	augmenters bad_samples deaths events exceptions layers public_names replay scan))
# The lower bounds in pyproject.toml.
OLDEST = 'numpy==1.24.*' batchgenerators==0.25 click==8.1.0 cloudpickle==3.0.0 jinja2==3.0.0 psutil==5.9.0 \
	rich==13.0.0 tblib==3.0.0 threadpoolctl==3.1.0
CONDA = micromamba create --quiet --yes -c conda-forge --prefix $(CURDIR)/$(@D)
PACKAGES = import sysconfig; print(sysconfig.get_path("purelib"))

# Bytecode is written on first use: most installed modules are never imported, and ours very often.
unexport PYTHONDONTWRITEBYTECODE

# The frameworks run apart, because a process that has imported them is slow to fork.
test: .venv-dev/ready
	$(MAKE) --jobs 2 --output-sync test-core test-frameworks $(THEN)

test-core: .venv-dev/ready
	.venv-dev/bin/python $(CORE) -m 'not slow'

test-frameworks: .venv-dev/ready
	.venv-dev/bin/python -m pytest tests/frameworks -m 'not slow' $(ARGS)

test-slow: .venv-dev/ready $(OLD_NNUNETS)
	.venv-dev/bin/python $(CORE) -m slow
	.venv-dev/bin/python -m pytest -n 2 tests/frameworks -m slow $(ARGS)

test-quick: .venv-dev/ready
	.venv-dev/bin/python -m pytest -n 3 $(QUICK) -m 'not slow' $(ARGS)

# fastai apart, because importing it changes torch's tensors for the other libraries.
test-libraries: FASTAI = tests/libraries/test_fastai.py
test-libraries: .venv-libraries/ready
	.venv-libraries/bin/python -m pytest -n 2 tests/libraries --ignore $(FASTAI) $(ARGS)
	.venv-libraries/bin/python -m pytest -n 2 $(FASTAI) $(ARGS)

test-versions: $(VERSIONS)

$(VERSIONS): test-%: .venv-%/ready
	.venv-$*/bin/python $(CORE)

test-posix: .venv-dev/ready
	_STURDYLOADER_PLAIN_POSIX=1 .venv-dev/bin/python $(CORE)

test-windows:
	tests/beds/wine.sh -m pytest -n 2 $(ARGS)
	tests/beds/wine.sh -m sturdyloader stress --quick

test-package: .venv-dev/ready
	PYTHON=$(CURDIR)/.venv-dev/bin/python tests/beds/package.sh $(ARGS)

test-slurm: .venv-dev/ready
	PATH="$(CURDIR)/.venv-dev/bin:$$PATH" tests/beds/slurm.sh $(ARGS)

lint: lint-style lint-types lint-windows-types

lint-style: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .

lint-types: .venv-dev/ready
	.venv-dev/bin/mypy --exclude 'windows'

lint-windows-types: .venv-dev/ready
	.venv-dev/bin/mypy --exclude 'posix|launcher' --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32

lint-workflow: .venv-actionlint/ready
	.venv-actionlint/bin/actionlint

demo: .venv-demo/ready
	.venv-demo/bin/python examples/nnunet/demo.py

benchmark: .venv-dev/ready
	.venv-dev/bin/python benchmarks/throughput.py $(ARGS)
	.venv-dev/bin/python benchmarks/augmentation.py
	.venv-dev/bin/python benchmarks/augmentation.py --costs
	.venv-dev/bin/python benchmarks/resampling.py
	.venv-dev/bin/python benchmarks/waiting.py
	.venv-dev/bin/python benchmarks/pool.py
	.venv-dev/bin/python benchmarks/memory.py
	.venv-dev/bin/python benchmarks/storage.py
	.venv-dev/bin/python benchmarks/report.py
	.venv-dev/bin/python benchmarks/scaling.py
	.venv-dev/bin/python benchmarks/generators.py
	.venv-dev/bin/python benchmarks/restart.py
	.venv-dev/bin/python benchmarks/stopping.py

soak: .venv-libraries/ready
	.venv-dev/bin/python benchmarks/soak.py $(ARGS)
	.venv-libraries/bin/python benchmarks/exactness.py
	.venv-libraries/bin/python benchmarks/exactness.py --method spawn --seeds 2000 2120

.venv-dev/old/%: | .venv-dev/ready
	.venv-dev/bin/python -m pip install --quiet --no-deps --target $@ $(subst -,==,$*)

.venv-oldest/ready: pyproject.toml
	$(CONDA) python=3.10 pip 'pytorch=2.1.0=cpu*' numpy=1.24
	$(@D)/bin/python -m pip install --quiet --editable '.[test]' $(OLDEST)
	touch $@

.venv-py312/ready: PINS = python=3.12 'pytorch=2.5.1=cpu*'
.venv-py313/ready: PINS = python=3.13 'pytorch=2.8.0=cpu*'
.venv-py312/ready .venv-py313/ready: pyproject.toml
	$(CONDA) $(PINS) pip numpy
	$(@D)/bin/python -m pip install --quiet --editable '.[test]'
	touch $@

.venv-newest/ready: pyproject.toml
	$(CONDA) python=3.14 pip
	$(@D)/bin/python -m pip install --quiet --upgrade --editable '.[test]' torch numpy batchgenerators
	touch $@

# It sees the packages of .venv-dev behind its own, which saves a second copy of torch.
.venv-libraries/ready: .venv-dev/ready
	.venv-dev/bin/python -m venv $(@D)
	.venv-dev/bin/python -c '$(PACKAGES)' > "$$($(@D)/bin/python -c '$(PACKAGES)')/dev.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[libraries]'
	touch $@

.venv-actionlint/ready:
	$(CONDA) actionlint
	touch $@

# uv unpacks on all cores, in a fifth of the time that pip takes.
.venv-dev/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/python -m uv pip install --quiet --editable '.[dev]'
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable '.[demo]'
	touch $@
