package diagnosis

import (
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A SnapshotCase is a VolumeSnapshot.
type SnapshotCase struct {
	// Cluster is nil if Content is.
	*Cluster
	// Blind says that the content cannot be read.
	Blind bool
	Name  string
	Age   time.Duration
	// Failure is the message of the error in its status.
	Failure      string
	Bound, Ready bool
	Content      *model.Content
	// PV is the volume that it was taken of, or nil.
	PV *model.Volume
}

// Finding diagnoses the snapshot.
func (q SnapshotCase) Finding() Finding {
	switch {
	case q.Blind && q.Ready:
		return fineAs(SnapshotReady, "Snapshot %s is ready.", q.Name)
	case q.Blind && q.Failure != "":
		return q.failed()
	case q.Blind:
		return q.beingTaken()
	case q.Bound && q.Content == nil:
		return stuck(SnapshotFailed, "Delete the snapshot.", "The content of snapshot %s does not exist.", q.Name)
	case q.Bound:
		return q.withContent()
	case q.Failure != "":
		return q.failed()
	case q.Age > DefaultGrace:
		return stuck(NoSnapshotController, "Check that the cluster's snapshot controller is installed and running.", "Nothing has made a content for snapshot %s.", q.Name)
	}
	return fineAs(Snapshotting, "Snapshot %s waits for the snapshot controller.", q.Name)
}

func (q SnapshotCase) failed() Finding {
	return stuck(SnapshotFailed, "Mend what the message names, and it is tried again.", "The last attempt at snapshot %s failed: %s", q.Name, q.Failure)
}

func (q SnapshotCase) unserved(f ContentFinding) Finding {
	return stuck(SnapshotUnserved, f.Advice, "Snapshot %s cannot be taken, restored or deleted. %s", q.Name, f.Cause)
}

func (q SnapshotCase) withContent() Finding {
	content := q.Content
	switch found := Content(q.View, content, q.PV); {
	case content.Node == "" && q.Ready:
		return fineAs(SnapshotReady, "Snapshot %s is ready.", q.Name)
	case found.Cause != "" && q.Heartbeats.Len() > 0:
		return q.unserved(found)
	case q.Failure != "":
		return q.failed()
	case found.Node != content.Node && (q.Age > q.Grace || q.Leaderless):
		return stuck(SnapshotNotRouted, "Run status, to see whether there is a coordinator and whether it may patch contents. Or give the snapshot controller --enable-distributed-snapshotting.",
			"Snapshot %s belongs on node %s, but its content lacks the label %s that sends it there.", q.Name, found.Node, names.SnapshotNode)
	case q.Ready:
		return fineAs(SnapshotReady, "Snapshot %s is ready, on node %s.", q.Name, found.Node)
	case !content.Answered && content.Node != "" && q.Age > q.Grace:
		return q.unserved(Untaken(content.Node))
	}
	return q.beingTaken()
}

func (q SnapshotCase) beingTaken() Finding {
	if q.Age > q.patience(slowGraces) {
		return stuck(Unknown, "See the logs of the driver and csi-snapshotter on its node. A large snapshot may just be slow.",
			"Snapshot %s is not ready after %s.", q.Name, q.Age.Round(time.Second))
	}
	return fineAs(Snapshotting, "Snapshot %s is being taken.", q.Name)
}
