PYTHON ?= python3

.PHONY: test test-slurm lint demo benchmark soak

OLD_NNUNETS = $(addprefix .venv-dev/old/,nnunet-1.7.1 nnunetv2-2.2.1 nnunetv2-2.4.2 nnunetv2-2.5.2 nnunetv2-2.6.2)

# Apart, because a process that has imported the frameworks is slow to fork.
test: .venv-dev/ready $(OLD_NNUNETS)
	.venv-dev/bin/python -m pytest -n 2 --ignore tests/frameworks $(ARGS)
	.venv-dev/bin/python -m pytest -n 2 tests/frameworks $(ARGS)

test-slurm: .venv-dev/ready
	PATH="$(CURDIR)/.venv-dev/bin:$$PATH" tests/beds/slurm.sh $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy --exclude 'windows'
	.venv-dev/bin/mypy --exclude 'posix|launcher' --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32

demo: .venv-demo/ready
	.venv-demo/bin/python examples/nnunet/demo.py

benchmark: .venv-dev/ready
	.venv-dev/bin/python benchmarks/throughput.py $(ARGS)
	.venv-dev/bin/python benchmarks/scaling.py
	.venv-dev/bin/python benchmarks/restart.py
	.venv-dev/bin/python benchmarks/stopping.py

soak: .venv-dev/ready
	.venv-dev/bin/python benchmarks/soak.py $(ARGS)

.venv-dev/old/%: | .venv-dev/ready
	.venv-dev/bin/python -m pip install --quiet --no-deps --target $@ $(subst -,==,$*)

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
