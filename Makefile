PYTHON ?= python3
SEEDS ?= 0 300
BIN := .venv/bin
ETCD := $(if $(shell command -v etcd),,.tools/bin/etcd)
TLC := $(if $(TLA2TOOLS_JAR),,.tools/tla2tools.jar)
NFT := $(if $(shell command -v nft),,$(if $(filter 0,$(shell id -u)),.tools/bin/nft))
SANDBOX := $(BIN)/python -m tests.pods.sandbox
MINIO := .tools/minio/bin/minio
# The Debian releases whose etcd `make test-long` runs too. They had 3.5.16 and 3.5.30.
ETCD_RELEASES ?= trixie forky
TORCHES ?= oldest between newest
WITH_SLOW := -m 'not campaign and not slurm and not k8s and not pods'
ON_OLDEST_IN_CI := tests/compat tests/launcher tests/worker/test_state.py tests/worker/test_exact_resume.py
ON_EVERY_TORCH := tests/compat tests/launcher tests/drop_in tests/checkpoint tests/worker tests/fences tests/hf tests/dcp tests/drill \
	tests/in_place/test_set_up.py tests/in_place/test_recovery.py tests/in_place/test_fallbacks.py
JAVA := $(if $(shell command -v java),,.tools/bin/java)
# The GPU targets install nothing: they run this checkout with $(PYTHON). DEVICE=cpu runs them without a GPU.
DEVICE ?= cuda
UNINSTALLED = TEST_DEVICE=$(DEVICE) PYTHONPATH="$(CURDIR):$(CURDIR)/launcher$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(if $(filter cpu,$(DEVICE)),CUDA_VISIBLE_DEVICES=) $(PYTHON)

.PHONY: test-gpu bench-gpu
.PHONY: run test test-slow test-k8s test-pods bench-pods image test-long test-etcd test-oldest test-versions test-scripts chaos verify slurm lint bench bench-parts mutants clean

run: .venv/installed
	$(BIN)/phalanx drill --snapshot-every 5 examples/train_gpt.py --steps 100

test: .venv/installed $(ETCD) $(TLC) $(JAVA) $(NFT)
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-slow: .venv/installed $(ETCD) $(TLC) $(JAVA) $(NFT)
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'slow and not campaign'

test-k8s: .venv/installed $(ETCD) $(TLC) $(JAVA) .tools/k8s/bin/kube-apiserver
	$(BIN)/pytest -m 'k8s and not campaign' tests/k8s

test-pods: image
	$(SANDBOX) $(BIN)/pytest -m pods tests/pods

bench-pods: image
	$(SANDBOX) $(BIN)/python -m benchmarks.pods

image: .venv/installed
	@$(SANDBOX)
	$(MAKE) $(ETCD) .tools/k8s/bin/kube-apiserver .tools/containers
	scripts/build-image $(BIN)/python .tools

test-long: .venv/installed $(ETCD) $(TLC) $(JAVA) $(NFT) $(MINIO) .tools/k8s/bin/kube-apiserver test-etcd
	$(BIN)/pytest -m campaign --ignore tests/specs --ignore tests/simulation

test-etcd: .venv/installed $(TLC) $(JAVA) $(ETCD_RELEASES:%=.tools/etcd-%/etcd)
	for release in $(ETCD_RELEASES); do \
		PATH="$(CURDIR)/.tools/etcd-$$release:$$PATH" $(BIN)/pytest $(WITH_SLOW) tests/store tests/jobs/test_recovery.py || exit; \
	done

# The tools are this checkout's, and Phalanx is installed over each torch.
test-versions: $(ETCD) $(TLC) $(JAVA)
	for name in $(TORCHES); do \
		scripts/install-over-torch .tools $$name && \
		.tools/torch-$$name/bin/pytest --numprocesses 3 --dist worksteal $(WITH_SLOW) $(ON_EVERY_TORCH) && \
		.tools/torch-$$name/bin/pytest -m campaign -k tiny_model tests/jobs/test_finetune.py || exit; \
	done

test-oldest: .tools/torch-oldest/installed $(ETCD) $(TLC) $(JAVA)
	.tools/torch-oldest/bin/pytest --numprocesses 3 --dist worksteal $(ON_OLDEST_IN_CI)

test-gpu:
	@$(UNINSTALLED) -m tests.gpu.device
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(UNINSTALLED) -m pytest -p pytest_timeout -m gpu -W 'ignore:Unknown config option' \
		$$(grep -rl --include 'test_*.py' 'mark\.gpu' tests | sort)

bench-gpu:
	@$(UNINSTALLED) -u -m benchmarks.gpu

test-scripts: .venv/installed
	$(BIN)/python -m tests.generated $(SEEDS)

chaos: .venv/installed .tools/torch-oldest/installed $(ETCD) $(TLC) $(JAVA) $(NFT)
	$(BIN)/python -m tests.chaos $(CHAOS)

verify: .venv/installed $(ETCD) $(TLC) $(JAVA)
	$(BIN)/pytest -m '' -s --timeout 0 tests/specs tests/simulation

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

slurm: .venv/installed
	$(BIN)/pytest -m slurm tests/slurm

bench: .venv/installed .tools/peers/installed
	$(BIN)/python -m benchmarks.peers --out docs $(BENCH)

bench-parts: .venv/installed .tools/peers/installed $(ETCD) $(MINIO) .tools/k8s/bin/kube-apiserver
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.losses
	$(BIN)/python -m benchmarks.pace
	$(BIN)/python -m benchmarks.silence
	$(BIN)/python -m benchmarks.commit
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.event_loop
	$(BIN)/python -m benchmarks.bucket
	$(BIN)/python -m benchmarks.tensors
	$(BIN)/python -m benchmarks.batches
	$(BIN)/python -m benchmarks.trainer
	$(BIN)/python -m benchmarks.frameworks
	$(BIN)/python -m benchmarks.endurance
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.gangs
	$(BIN)/python -m benchmarks.control_plane

mutants: .venv/installed $(ETCD) $(TLC) $(JAVA)
	$(BIN)/python -m tests.fences.mutants

clean:
	rm -rf .venv .tools

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.tools/torch-oldest/installed: pyproject.toml tests/compat/oldest.txt $(shell find launcher phalanx_train -name '*.py')
	scripts/install-over-torch .tools oldest
	touch $@

.tools/bin/etcd:
	scripts/fetch-etcd .tools

.tools/etcd-%/etcd:
	scripts/fetch-debian-etcd .tools $*

$(MINIO):
	scripts/fetch-minio .tools

.tools/tla2tools.jar: | .venv/installed
	scripts/fetch-tlc $(BIN)/python .tools

.tools/k8s/bin/kube-apiserver:
	scripts/fetch-k8s .tools

.tools/containers:
	scripts/unpack-debs $@ containerd runc containernetworking-plugins buildah debootstrap busybox-static

.tools/peers/installed: scripts/fetch-peers constraints.txt
	scripts/fetch-peers $(PYTHON) .tools

.tools/bin/nft:
	scripts/fetch-nft .tools

.tools/bin/java:
	scripts/fetch-java .tools
