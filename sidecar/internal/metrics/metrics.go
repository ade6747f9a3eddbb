// Package metrics defines the metrics that are ours alone, and the capacity
// gauges that keep external-provisioner's names.
package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Cluster metrics are set by the coordinator, and are zero on other processes.
// A sidecar that does without a coordinator sets the audit's for its own node.
type Cluster struct {
	Rescues                 *prometheus.CounterVec
	WaitingClaims           prometheus.Gauge
	PodsDown, StuckClaims   prometheus.Gauge
	OrphanedVolumes         *prometheus.GaugeVec
	MissingVolumes          *prometheus.GaugeVec
	LostNodes               prometheus.Gauge
	LostNodeBrake           prometheus.Gauge
	LostVolumes             prometheus.Counter
	Moves, StalledMoves     prometheus.Gauge
	MovesEnded              *prometheus.CounterVec
	HeldDrains, UnheldNodes *prometheus.GaugeVec
}

// NewCluster registers the cluster metrics.
func NewCluster(r prometheus.Registerer) *Cluster {
	with := promauto.With(r)
	m := &Cluster{
		Rescues: with.NewCounterVec(prometheus.CounterOpts(opts("rescues_total",
			"Claims taken from a node that could not serve them, by event reason.")), []string{"reason"}),
		WaitingClaims: with.NewGauge(opts("waiting_claims",
			"Claims that have waited for a volume for longer than the rescue grace.")),
		PodsDown:    with.NewGauge(opts("pods_down", "Pods that storage keeps from starting, up to 100.")),
		StuckClaims: with.NewGauge(opts("stuck_claims", "Bound claims whose resize, change of attributes or move needs a person.")),
		OrphanedVolumes: with.NewGaugeVec(opts("orphaned_volumes",
			"Volumes that a node's driver holds and no PV points to."), []string{"node"}),
		MissingVolumes: with.NewGaugeVec(opts("missing_volumes",
			"PVs whose volume their node's driver does not hold."), []string{"node"}),
		LostNodes: with.NewGauge(opts("lost_nodes",
			"Nodes that no longer exist but still have PVs.")),
		LostNodeBrake: with.NewGauge(opts("lost_node_brake",
			"1 while too many nodes are lost for their claims to be deleted.")),
		LostVolumes: with.NewCounter(prometheus.CounterOpts(opts("lost_volumes_removed_total",
			"PVs removed because their node was lost."))),
		Moves:        with.NewGauge(opts("moves", "Moves that are under way.")),
		StalledMoves: with.NewGauge(opts("stalled_moves", "Claims whose move waits for a person, or has made no progress for five minutes.")),
		MovesEnded:   with.NewCounterVec(prometheus.CounterOpts(opts("moves_total", "Moves that have ended, by how.")), []string{"result"}),
		HeldDrains: with.NewGaugeVec(opts("held_drains",
			"1 for a node that is cordoned or being removed, and whose drain waits for its data."), []string{"node"}),
		UnheldNodes: with.NewGaugeVec(opts("unheld_nodes",
			"1 for a node whose drain should wait for its data, and that has no running blocker."), []string{"node"}),
	}
	// A counter that first appears at 1 shows no increase.
	for _, reason := range []names.Reason{names.NodeGone, names.NoDriver, names.SidecarDown, names.DriverUnavailable, names.NodeFailing, names.PodIncomplete} {
		m.Rescues.WithLabelValues(string(reason))
	}
	for _, result := range []string{"done", "failed", "canceled"} {
		m.MovesEnded.WithLabelValues(result)
	}
	return m
}

// Rescued counts a rescheduled claim.
func (m *Cluster) Rescued(reason names.Reason) { m.Rescues.WithLabelValues(string(reason)).Inc() }

// EndTerm clears the gauges, which the next coordinator will report.
func (m *Cluster) EndTerm() {
	m.WaitingClaims.Set(0)
	m.PodsDown.Set(0)
	m.StuckClaims.Set(0)
	m.Moves.Set(0)
	m.StalledMoves.Set(0)
	m.LostNodes.Set(0)
	m.LostNodeBrake.Set(0)
	m.OrphanedVolumes.Reset()
	m.MissingVolumes.Reset()
	m.HeldDrains.Reset()
	m.UnheldNodes.Reset()
}

// Node describes a sidecar.
type Node struct {
	DriverReady, BackingOff, JournalDurable func() bool
	OpenRecords, UnusableRecords            func() int
}

// Register adds the node's gauges to r.
func (n Node) Register(r prometheus.Registerer) {
	flag(r, opts("driver_ready", "1 while the driver answers."), n.DriverReady)
	flag(r, opts("backing_off", "1 while the node takes no claims, in one class or all, because its creates kept failing."), n.BackingOff)
	flag(r, opts("journal_durable", "0 if the state directory is unwritable, or was wiped."), n.JournalDurable)
	count(r, opts("journal_open_records", "Creates that are under way or not settled."), n.OpenRecords)
	count(r, opts("journal_unusable_records", "Records that are damaged or from a newer release."), n.UnusableRecords)
}

// Election describes the election as one process sees it.
type Election struct{ Leading, StandingBy, Held func() bool }

// Register adds the election's gauges to r.
func (e Election) Register(r prometheus.Registerer) {
	flag(r, opts("coordinator", "1 if this process is the coordinator."), e.Leading)
	flag(r, opts("standby", "1 if this process is the coordinator's standby."), e.StandingBy)
	flag(r, opts("coordinator_present", "1 if this process sees a live coordinator."), e.Held)
}

// Capacity counts a node's CSIStorageCapacity objects.
type Capacity struct{ Goal, Current, Obsolete func() int }

// Register adds the capacity gauges to r.
func (c Capacity) Register(r prometheus.Registerer) {
	count(r, prometheus.GaugeOpts{Name: "csistoragecapacities_desired_goal", Help: "CSIStorageCapacity objects that this node should have."}, c.Goal)
	count(r, prometheus.GaugeOpts{Name: "csistoragecapacities_desired_current", Help: "CSIStorageCapacity objects that this node should have, and has."}, c.Current)
	count(r, prometheus.GaugeOpts{Name: "csistoragecapacities_obsolete", Help: "CSIStorageCapacity objects of this node that are about to be deleted."}, c.Obsolete)
}

func opts(name, help string) prometheus.GaugeOpts {
	return prometheus.GaugeOpts{Name: names.MetricPrefix + name, Help: help}
}

func count(r prometheus.Registerer, o prometheus.GaugeOpts, value func() int) {
	promauto.With(r).NewGaugeFunc(o, func() float64 { return float64(value()) })
}

func flag(r prometheus.Registerer, o prometheus.GaugeOpts, set func() bool) {
	count(r, o, func() int {
		if set() {
			return 1
		}
		return 0
	})
}
