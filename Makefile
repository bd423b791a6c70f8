PYTHON ?= python3

.PHONY: test lint demo benchmark soak

test: .venv-dev/ready
	.venv-dev/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy --strict

demo: .venv-demo/ready
	.venv-demo/bin/python examples/nnunet/demo.py

benchmark: .venv-dev/ready
	.venv-dev/bin/python benchmarks/throughput.py $(ARGS)
	.venv-dev/bin/python benchmarks/restart.py
	.venv-dev/bin/python benchmarks/stopping.py

soak: .venv-dev/ready
	.venv-dev/bin/python benchmarks/soak.py $(ARGS)

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
