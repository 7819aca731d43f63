# Each target makes its own environment on first use, and installs again when the requirements change.
#
#   make demo  [DATA=shards]
#   make test  [ARGS="-k shuffle"]
#   make lint
#   make bench [ROWS="1 3"] [CORPUS=folder] [ARGS=--details]
#
# PYTHON= names the interpreter that the environments are made with.

PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(if $(DATA),--data "$(DATA)")

test: .venv/installed
	@# Hundreds of worker processes import the source.
	@.venv/bin/python -m compileall -q src
	.venv/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src

bench: .venv-bench/installed
	@.venv-bench/bin/python -m benchmarks $(ROWS) $(if $(CORPUS),--corpus "$(CORPUS)") $(ARGS)

.venv-demo/installed: requirements/demo.txt
.venv/installed: requirements/dev.txt requirements/demo.txt requirements/storage.txt
.venv-bench/installed: requirements/bench.txt requirements/storage.txt

# This file holds the interpreter's name, so naming another one starts the environment afresh.
.PHONY: always
%/python-choice: always
	@test "$$(cat $@ 2>/dev/null)" = "$(PYTHON)" || { $(PYTHON) -m venv --clear $* && echo "$(PYTHON)" > $@; }

.PRECIOUS: %/python-choice
%/installed: pyproject.toml %/python-choice
	$*/bin/python -m pip install --quiet $(addprefix -r ,$(filter requirements/%,$^))
	@touch $@
