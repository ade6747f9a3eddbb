# Static binaries, which also share one build cache. Only -race needs cgo.
export CGO_ENABLED := 0

# The release of Kubernetes to test on: 1.30, 1.34, 1.37 or any patch release.
export KUBERNETES

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
UNIT := ./cmd/... ./csiclient/... ./internal/... ./topology/... ./sidecar/...
HARNESS := ./test/driver/... ./test/cluster/... ./test/bench/...

# go test would vet every dependency again for each build mode. The lint target does that once.
TEST := go test -vet=off

# The model tests run in one goroutine, so the race detector would only slow them down.
MODEL := IsLeakedOrLost

.PHONY: build demo test skipped test-unit test-e2e test-race test-disks test-nodes conformance release vulncheck chaos bench bench-recovery bench-move fuzz lint manifests

build: ## bin/csi-node-provisioner
	go build -ldflags "-X main.version=$(VERSION)" -o bin/ ./cmd/csi-node-provisioner

release: ## dist/: the binaries with their SBOMs, the chart, the CRD, a krew manifest and checksums. Needs helm and GNU tar.
	tools/release $(VERSION) dist

vulncheck: ## Known vulnerabilities that the shipped programs can reach.
	go tool -modfile tools/supply-chain/go.mod govulncheck $(ARGS) ./cmd/...

demo: ## Show where volumes land and why, and a drain that moves one. KEEP=1 leaves the cluster running.
	@go run ./test/demo $(if $(KEEP),--keep) $(ARGS)

test: test-unit test-e2e skipped ## Everything that needs no root.

skipped:
	@command -v helm >/dev/null || echo "Skipped, as helm is not on the PATH: the tests of the chart."
	@command -v promtool >/dev/null || echo "Skipped, as promtool is not on the PATH: the tests of the alerts."
	@command -v rsync >/dev/null || echo "Skipped, as rsync is not on the PATH: the tests that compare the mover with it."
	@test -n "$(KARPENTER)" -a -n "$(CLUSTER_AUTOSCALER)" || echo "Skipped, unless KARPENTER or CLUSTER_AUTOSCALER is set: the tests beside those."
	@test -n "$(PEER)" || echo "Skipped, as PEER is not set: the tests beside external-provisioner."
	@echo "Not run: make test-race, and make test-disks and make test-nodes, which mount volumes and need root."

test-unit: ## Unit and property tests, and csi-sanity.
	CGO_ENABLED=1 $(TEST) -race -skip $(MODEL) $(UNIT)
	$(TEST) $(HARNESS)
	$(TEST) -run $(MODEL) ./sidecar/internal/journal ./sidecar/internal/coordinator/move

# One package at a time. The test cache cannot see the binaries that these build.
# The tests are short of CPU and not of memory, so their processes collect garbage less often.
test-e2e test-race: export GOGC := 300
test-e2e: ## End-to-end, chart and short chaos tests. PEER=path adds those with external-provisioner.
	PEER_SIDECAR=$(PEER) $(TEST) -count=1 -p 1 -timeout 20m ./test/e2e ./test/deploy ./test/chaos

# Between them, these run every controller.
RACY := PodsClaimsAreMadeAllOrNothing CrashBeforeThePVLeaksNothing EveryEligibleNodeGetsACopy ResizeAndModifyOfOneClaimBothFinish \
	DeadNodeIsWithdrawnAndRestored StandbyTakesOverFromABlindCoordinator StatefulSetStartsAgainAfterLosingItsNode SnapshotIsTakenRestored \
	ClaimsAppliedBeforeAdoption WithoutACoordinatorNodesBid MoveTakesAPodsVolumesThereAndBack RevokedPermissionTurnsItsFeatureOff
test-race: ## A dozen end-to-end tests, against a sidecar that is built with the race detector.
	CGO_ENABLED=1 go build -race -o bin/race/ ./cmd/csi-node-provisioner
	$(TEST) -count=1 -timeout 10m -run '$(subst $() ,|,$(RACY))' ./test/e2e -sidecar $(CURDIR)/bin/race/csi-node-provisioner

test-disks: ## The mover on ext4, XFS, tmpfs and loop devices. Needs root, and mkfs for both.
	unshare --mount $(TEST) -tags disks -count=1 -run 'OnEachFileSystem|OnDisk' ./internal/mover $(ARGS)

test-nodes: ## The chart on real kubelets. Needs root.
	$(TEST) -tags nodes -count=1 -timeout 40m ./test/nodes

conformance: ## Kubernetes' external storage suite, against the chart on real kubelets. Needs root. FOCUS=pattern picks specs.
	CONFORMANCE='$(or $(FOCUS),External Storage)' go test -tags nodes -count=1 -timeout 2h -v -run Conformance ./test/nodes

chaos: ## Random faults under load, once for each driver profile. ARGS="-seed N -seeds 1" repeats one.
	go test -count=1 -timeout 0 -v ./test/chaos -seed 0 -seeds 8 -parallel 4 -faults 100 $(ARGS)

bench: ## Measure, side by side with PEER=path if it is given.
	go run ./test/bench $(if $(PEER),--peer $(PEER)) $(ARGS)

bench-recovery: ## Time the recovery from each kind of failure.
	go test -run - -bench Recovery -benchtime 1x -timeout 30m ./test/e2e $(ARGS)

bench-move: ## Time the movers beside rsync, and a move's downtime on two real kubelets. Needs root.
	go test -run - -bench Pass -benchtime 3x -timeout 30m ./test/copybench
	go test -run - -bench Scale -benchtime 1x -timeout 30m ./test/copybench
	go test -tags nodes -run - -bench Downtime -benchtime 3x -timeout 1h ./test/nodes

FUZZTIME ?= 30s
# By default, shrinking one new input may take a minute.
FUZZFLAGS := -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
fuzz: ## Fuzz each parser.
	go test -run - $(FUZZFLAGS) -fuzz FuzzDecode ./sidecar/internal/journal
	go test -run - $(FUZZFLAGS) -fuzz FuzzSecretTemplates ./sidecar/internal/volume
	go test -run - $(FUZZFLAGS) -fuzz FuzzReceiver ./internal/mover
	go test -run - $(FUZZFLAGS) -fuzz FuzzAnnotations ./sidecar/internal/model

lint:
	golangci-lint run ./...
	go vet -tags nodes,disks ./...
	actionlint .github/workflows/*.yaml

manifests: ## Generate the CRD from api/, deploy/manifests from the chart, and the manual's table of reasons.
	go tool -modfile tools/controller-gen/go.mod controller-gen object crd paths=./api/... output:crd:dir=deploy/crds
	go test -count=1 ./test/deploy -run TestManifests -update
	go test -count=1 ./sidecar/internal/diagnosis -run TestManualHasTheReasons -update
