package sidecar

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
)

func (c Config) stateDir() (string, error) {
	if c.StateDir != "" {
		return c.StateDir, nil
	}
	return c.defaultStateDir()
}

func (c Config) defaultStateDir() (string, error) {
	socket, isUnix := strings.CutPrefix(c.CSIAddress, "unix:")
	if !isUnix && !filepath.IsAbs(socket) {
		return "", fmt.Errorf("--csi-address %s is not a socket that it could be kept beside", c.CSIAddress)
	}
	return filepath.Join(filepath.Dir(socket), "csi-node-provisioner"), nil
}

// journalDir returns the driver's directory under root, once any state from the default place is in it.
// State that cannot be taken along is used where it is, and the next start tries again.
func (s *connection) journalDir(ctx context.Context, root string) (string, error) {
	dir := filepath.Join(root, s.driver.Name)
	defaultRoot, noDefault := s.config.defaultStateDir()
	if noDefault != nil {
		return dir, nil //nolint:nilerr // Then there is nothing to take along.
	}
	old := filepath.Join(defaultRoot, s.driver.Name)
	err := journal.TakeAlong(ctx, old, dir)
	if err == nil {
		s.reportLeftBehind(ctx, old, dir)
		return dir, nil
	}
	if ctx.Err() != nil {
		return "", err
	}
	if _, gone := os.Stat(old); gone != nil {
		return "", fmt.Errorf("take along the state from %s: %w", old, err)
	}
	s.problem(ctx, fmt.Sprintf("The state stays in %s, as it cannot be moved to --state-dir: %v", old, err))
	return old, nil
}

// reportLeftBehind speaks up if both places have state. Records of unknown age are not merged.
func (s *connection) reportLeftBehind(ctx context.Context, old, dir string) {
	if records := journal.LeftBehind(old, dir); records > 0 {
		s.problem(ctx, fmt.Sprintf("%s has %s, but is not used, as --state-dir has state of its own. "+
			"Look for their volumes, and then remove that directory",
			old, model.Count(records, "open record")))
	}
}

// openStore opens the journal's directory, or falls back on memory. It returns
// the function that closes it.
func (s *connection) openStore(ctx context.Context) (closeStore func()) {
	root, err := s.config.stateDir()
	if err == nil {
		err = s.openDisk(ctx, root)
	}
	if err != nil {
		s.store = journal.Memory{}
		s.volatile = fmt.Errorf("state directory %q: %w", root, err)
		return func() {}
	}
	s.store = s.disk
	return func() { _ = s.disk.Close() } // The lock ends with the process in any case.
}

func (s *connection) openDisk(ctx context.Context, root string) error {
	dir, err := s.journalDir(ctx, root)
	if err != nil {
		return err
	}
	s.disk, s.found, err = journal.OpenDisk(ctx, dir)
	return err
}

func (s *connection) reportStore() {
	node := events.Node(s.config.NodeName)
	if s.volatile != nil {
		problem := fmt.Sprintf("The journal is kept in memory, so a crash can leak a volume: %v", s.volatile)
		s.events.Warn(node, names.JournalUnwritable, "%s. Point --state-dir at a writable directory on the node.", problem)
		s.problems = append(s.problems, problem)
	}
	for i, problem := range s.found.Unusable {
		s.events.Warn(node, names.JournalDamaged, "%s. Its volume is not touched, and may have no PV.", problem)
		if i < 5 { // Heartbeats stay small.
			s.problems = append(s.problems, problem)
		}
	}
}

// checkHooks warns of a hook that would wipe the journal, before it does. Without the sidecar's own pod it cannot tell.
func (s *connection) checkHooks(ctx context.Context) {
	c := s.config
	seesOwnPod := c.PodName != "" && c.Namespace != "" && s.grant.Allows(rbac.SeePods)
	if s.disk == nil || !seesOwnPod {
		return
	}
	pod, err := s.clients.api.CoreV1().Pods(c.Namespace).Get(ctx, c.PodName, metav1.GetOptions{})
	if err != nil {
		return
	}
	dir, _ := c.stateDir() // It has been opened.
	if container := inventory.WipingHook(pod, dir); container != "" {
		problem := fmt.Sprintf("The preStop hook of container %s removes the state directory, so each restart of the pod can leak a volume. "+
			"Point --state-dir at a hostPath that it leaves alone", container)
		s.events.Warn(events.Node(c.NodeName), names.JournalAtRisk, "%s.", problem)
		s.problems = append(s.problems, problem)
	}
}
