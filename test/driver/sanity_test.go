package driver_test

import (
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func TestSanity(t *testing.T) {
	n := start(t, func(c *driver.Config) {
		c.PublishUnpublish = true
		c.NodeExpansionRequired = true
		c.Pools[driver.DefaultPool] = 1000 * gib
	})
	config := sanity.NewTestConfig()
	config.Address = "unix://" + n.socket
	config.TargetPath = filepath.Join(t.TempDir(), "target")
	config.StagingPath = filepath.Join(t.TempDir(), "staging")
	config.TestVolumeMutableParameters = map[string]string{"iops": "100"}
	sanity.Test(t, config)
}
