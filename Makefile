# Each target installs what it needs into a virtual environment of its own, under .venvs/.
#
#   make demo                  train an autoencoder with hessian_free, and with Adam beside it
#   make test                  run the tests; with ARGS="-m slow", further combinations of options
#   make lint                  run ruff and mypy
#   make bench DATA=folder     race the peers; see benchmarks/README.md
#   make language-model        race on a GPT; SIZE=gpu tunes and races a larger one with CUDA
#   make docs                  build the manual into site/
#   make dist                  build the wheel and the source distribution into dist/
#
# PYTHON=python3.13 chooses another interpreter.

PYTHON ?= python3
VENVS := .venvs/$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

.PHONY: demo test lint bench language-model docs dist

# LAPACK's threads would otherwise compete with XLA's.
demo: $(VENVS)/examples/installed
	OPENBLAS_NUM_THREADS=1 $(<D)/bin/python examples/autoencoder.py $(ARGS)

# The tests of a file share compiled functions, so a file stays in one process.
test: $(VENVS)/test/installed
	$(<D)/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENVS)/lint/installed
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

# The races end by running `python -m benchmarks.nist`.
bench: $(VENVS)/bench/installed $(VENVS)/kfac/installed
	$(<D)/bin/python -m benchmarks --data "$(DATA)" --kfac-python $(VENVS)/kfac/bin/python $(ARGS)

# No tuned settings are stored for the GPU. Each contestant is a process, and they share its memory.
language-model: export XLA_PYTHON_CLIENT_PREALLOCATE = false
language-model: $(VENVS)/bench/installed
ifeq ($(SIZE),gpu)
	$(<D)/bin/python -m pip install --quiet --disable-pip-version-check "jax[cuda13]"
	$(<D)/bin/python -m benchmarks.sweep --tasks language_model_gpu
	$(<D)/bin/python -m benchmarks --tasks language_model_gpu $(ARGS)
else
	$(<D)/bin/python -m benchmarks --tasks language_model $(ARGS)
endif

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifndef DATA
$(error make bench needs DATA=folder, which holds mnist.npz and nist/. See benchmarks/README.md)
endif
endif

docs: $(VENVS)/docs/installed
	$(<D)/bin/mkdocs build --strict

dist: $(VENVS)/dist/installed
	$(<D)/bin/python -m build

# An environment is named for its extra in pyproject.toml.
$(VENVS)/%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

$(VENVS)/kfac/installed: benchmarks/requirements-kfac.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

$(VENVS)/dist/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check build
	touch $@
