# Every target sets up what it needs in a virtual environment. It takes Python 3.11+ and Java 17+.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint test-slow test-clusters test-oldest bench bench-growth clean

demo: .venv/has-product
	$(BIN)/sparknorm demo --overwrite

test: .venv/has-test
	$(BIN)/pytest

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Faults, two hosts, large rows, real models, spark-submit and the wheel.
test-slow: .venv/has-test
	$(BIN)/pytest -m slow

# The Spark suite on separate executor processes, a standalone cluster and Spark Connect.
test-clusters: .venv/has-test
	SPARKNORM_TEST_MASTER='local-cluster[2,2,1024]' $(BIN)/pytest tests/spark
	docker/with-cluster.sh standalone $(BIN)/pytest tests/spark
	docker/with-cluster.sh connect $(BIN)/pytest tests/spark

# Spark 3.5, and the oldest version of every other dependency.
test-oldest: .venv-oldest/has-test
	PATH=$(CURDIR)/.venv-oldest/bin:$$PATH .venv-oldest/bin/pytest \
		tests/nn tests/optim tests/spark tests/cli tests/formats/caffe tests/formats/bigdl

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ROWS)

bench-growth: .venv/has-bench
	$(BIN)/python -m benchmarks.growth

clean:
	rm -rf .venv .venv-oldest build output

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@

.venv-oldest/has-test: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt \
		--editable . pytest hypothesis scikit-learn 'opencv-python-headless<5' torch==2.13.0
	touch $@
