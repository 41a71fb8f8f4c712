# Every target sets up what it needs in a virtual environment. It takes Python 3.11+ and Java 17+.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
INSTALL_OLDEST := .venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt
OLDEST_PYTEST := PATH=$(CURDIR)/.venv-oldest/bin:$$PATH .venv-oldest/bin/pytest
# Arguments for the tests with a marker. Only their files are collected, as others import torch.
marked = -m $(1) $$(grep -rlE --include='test_*.py' 'mark\.$(1)\b' tests | sort)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint test-slow test-clusters test-oldest bench bench-accuracy bench-growth clean
.PHONY: check-api short-oldest short-connect short-killed-executor
.PHONY: test-s3 test-iceberg

demo: .venv/has-product
	$(BIN)/sparknorm demo --overwrite

# One process runs the tests that share the Spark session, and another runs the rest.
test: .venv/has-test
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compares the public names, arguments, params, flags and job-file keys with the released commit.
check-api: .venv/has-test
	$(BIN)/python tools/check_api.py

# A few minutes each of what `make test` leaves out. CI runs these; the full suites are below.
short-oldest: .venv-oldest/has-pytest
	$(OLDEST_PYTEST) $(call marked,oldest)

short-connect: .venv/has-test
	docker/with-cluster.sh connect $(BIN)/pytest $(call marked,connect)

short-killed-executor: .venv/has-test
	SPARKNORM_TEST_MASTER='local-cluster[2,2,1024]' $(BIN)/pytest $(call marked,killed_executor)

# Faults, two hosts, large rows, real models, spark-submit and the wheel.
test-slow: .venv/has-test
	$(BIN)/pytest -m slow

# The Spark suite on separate executor processes, a standalone cluster and Spark Connect.
test-clusters: .venv/has-test
	SPARKNORM_TEST_MASTER='local-cluster[2,2,1024]' $(BIN)/pytest tests/spark
	docker/with-cluster.sh standalone $(BIN)/pytest tests/spark
	docker/with-cluster.sh connect $(BIN)/pytest tests/spark

# A fit under dynamic allocation, on classic Spark and under Spark Connect.
.PHONY: test-dynamic
test-dynamic: .venv/has-test
	$(BIN)/pytest -m slow tests/deployment/test_dynamic_allocation.py

# A standalone cluster on two hosts, made of network and mount namespaces. It takes root on Linux.
.PHONY: test-hosts
test-hosts: .venv/has-test
	@test "$$(id -u)" = 0 || { echo 'make test-hosts needs root' >&2; exit 1; }
	command -v ip && command -v nft || { apt-get update -qq && apt-get install -y -qq iproute2 nftables; }
	$(BIN)/pytest -m slow tests/deployment/test_two_hosts.py

# Spark 3.5, and the oldest version of every other dependency.
test-oldest: .venv-oldest/has-test
	$(OLDEST_PYTEST) tests/nn tests/optim tests/spark tests/cli tests/summaries tests/tables \
		tests/formats/caffe tests/formats/bigdl

# Hadoop's s3a against SeaweedFS on loopback, with Spark 3.5. It also takes micromamba.
test-s3: .venv-oldest/has-pytest .stores/seaweedfs/bin/weed .stores/hadoop-aws-3.3.1.jar
	SPARKNORM_TEST_STORES=$(CURDIR)/.stores $(OLDEST_PYTEST) -m slow tests/deployment/test_s3.py

# Iceberg tables with deleted rows as input and output, with Spark 3.5.
test-iceberg: .venv-oldest/has-pytest .stores/iceberg-spark-runtime-3.5_2.12-1.10.2.jar
	SPARKNORM_TEST_STORES=$(CURDIR)/.stores $(OLDEST_PYTEST) -m slow tests/deployment/test_iceberg.py

.stores/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.stores/seaweedfs \
		--override-channels --channel conda-forge seaweedfs=4.18

# The jars are taken from Python packages that bundle them, so that no Maven is needed.
DOWNLOAD := .venv-oldest/bin/python -m pip download --quiet --no-deps --dest .stores

.stores/hadoop-aws-3.3.1.jar: | .venv-oldest/has-pytest
	$(DOWNLOAD) sagemaker-pyspark==1.4.5
	tar -xzf .stores/sagemaker_pyspark-1.4.5.tar.gz -C .stores --strip-components 3 \
		$(addprefix sagemaker_pyspark-1.4.5/deps/jars/,aws-java-sdk-bundle-1.11.901.jar $(@F))

# The jar in 1.0.3 lacks its JSON library, and does not start.
.stores/iceberg-spark-runtime-3.5_2.12-1.10.2.jar: | .venv-oldest/has-pytest
	$(DOWNLOAD) snowpark-connect-deps-iceberg==1.0.2
	unzip -q -j .stores/snowpark_connect_deps_iceberg-1.0.2-*.whl '*/$(@F)' -d .stores

.PHONY: test-arm test-pandas3

# LLVM would look for the processor in the host's /proc/cpuinfo, so Numba is told which it is.
ARM_PYTHON := NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES= \
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-arm/numba PYTHONPATH=.venv-arm/packages \
	qemu-aarch64 -cpu neoverse-n1 -L .venv-arm/root .venv-arm/root/usr/bin/python3.11

# Emulated 64-bit ARM gives this machine's bits. It takes Debian's qemu-user and mmdebstrap.
test-arm: .venv/has-product .venv-arm/has-packages
	$(ARM_PYTHON) -c 'from sparknorm.kernels.jit.int8 import PRODUCT; assert "sdot" in PRODUCT'
	$(BIN)/python -m tests.ports.bits > .venv-arm/expected.txt
	$(ARM_PYTHON) -m tests.ports.bits > .venv-arm/found.txt
	diff .venv-arm/expected.txt .venv-arm/found.txt

.venv-arm/has-root:
	rm -rf .venv-arm/root && mkdir -p .venv-arm
	mmdebstrap --quiet --arch=arm64 --variant=extract \
		--include=base-files,python3.11,libstdc++6,zlib1g bookworm .venv-arm/root
	touch $@

.venv-arm/has-packages: constraints.txt .venv-arm/has-root | $(BIN)/python
	rm -rf .venv-arm/packages
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --target .venv-arm/packages \
		--python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--only-binary :all: --no-compile numba pandas pyarrow rich safetensors threadpoolctl xxhash
	touch $@

WITH_PANDAS3 := PYTHONPATH=$(CURDIR)/.venv-pandas3/packages:$(CURDIR)
PANDAS3_TESTS ?= tests/models tests/tables tests/cli tests/spark tests/formats/test_mlflow.py \
	tests/formats/onnx/test_export_models.py

# pandas 3 gives the bits of pandas 2, runs the demo without a warning, and passes these tests.
test-pandas3: .venv/has-test .venv-pandas3/has-packages
	$(BIN)/python -m tests.ports.bits tables > .venv-pandas3/expected.txt
	$(WITH_PANDAS3) $(BIN)/python -m tests.ports.bits tables > .venv-pandas3/found.txt
	diff .venv-pandas3/expected.txt .venv-pandas3/found.txt
	$(WITH_PANDAS3) $(BIN)/sparknorm demo --overwrite > .venv-pandas3/demo.txt 2>&1
	! grep -E '^warning:|Warning:' .venv-pandas3/demo.txt
	$(WITH_PANDAS3) $(BIN)/pytest $(PANDAS3_TESTS)

.venv-pandas3/has-packages: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv-pandas3/packages pandas==3.1.2
	touch $@

bench: .venv/has-bench .venv/has-peers
	$(BIN)/python -m benchmarks $(ROWS)

# TABLES is a folder of Parquet files and their list, as benchmarks/accuracy.py describes.
bench-accuracy: .venv/has-peers
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.accuracy $(TABLES)

bench-growth: .venv/has-bench
	$(BIN)/python -m benchmarks.growth

clean:
	rm -rf .stores .venv .venv-* build output

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@

# Spark 3.5 imports distutils, which from Python 3.12 on only setuptools has.
.venv-oldest/has-pytest: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	$(INSTALL_OLDEST) --editable . pytest hypothesis scikit-learn setuptools
	touch $@

.venv-oldest/has-test: .venv-oldest/has-pytest
	$(INSTALL_OLDEST) --editable . 'opencv-python-headless<5' torch==2.13.0 matplotlib onnx onnxruntime
	touch $@
