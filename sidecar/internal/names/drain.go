package names

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

const (
	// OnDrain, OnFull and OnUnschedulable, on a class, say what becomes of its volumes in each case.
	OnDrain         = Domain + "/on-drain"
	OnFull          = Domain + "/on-full"
	OnUnschedulable = Domain + "/on-unschedulable"
	// Drain, on a Node, lets its drain pass whatever is on it.
	Drain = Domain + "/drain"

	// Draining, on a Node, says that a pod's eviction was refused while it was cordoned. It goes with the cordon.
	Draining = "status." + Domain + "/draining"
	// Automatic, on a VolumeMove, says that a class asked for it. Its value is Withdrawn once the cause has passed.
	Automatic = "status." + Domain + "/automatic"
	Withdrawn = "withdrawn"

	// IdleLabel says what one of our idle pods is for: Blocker or Placeholder.
	IdleLabel   = "status." + Domain + "/idle"
	Blocker     = "blocker"
	Placeholder = "placeholder"
	// IdleFor is a blocker's node, or a placeholder's claim.
	IdleFor = "status." + Domain + "/idle-for"
	// IdleName repeats an idle pod's name as a label, for its budget to select.
	IdleName = "status." + Domain + "/idle-name"

	// ManagedByLabel has the value Manager on our own evictions.
	ManagedByLabel = "app.kubernetes.io/managed-by"
	Manager        = "csi-node-provisioner"
)

// IdlePod names the Blocker of a node, or the Placeholder of a claim's key. It fits in a label.
func IdlePod(role, driver, subject string) string {
	sum := sha256.Sum256([]byte(driver + " " + subject))
	readable := strings.NewReplacer("/", "-", ".", "-").Replace(fmt.Sprintf("%.36s", subject))
	return fmt.Sprintf("%s-%s-%x", role, readable, sum[:5])
}
