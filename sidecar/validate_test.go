package sidecar

import (
	"errors"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"
)

func validConfig() Config {
	c := DefaultConfig()
	c.API = &rest.Config{}
	c.NodeName = "a"
	c.Driver = "Disk.example.com"
	c.HTTPEndpoint = ":8080"
	c.EnablePprof = true
	return c
}

func TestDefaultsAreValid(t *testing.T) {
	c := validConfig()
	if err := errors.Join(c.validateSidecar(), c.validateCoordinator()); err != nil {
		t.Error(err)
	}
}

func TestEachMistakeIsNamed(t *testing.T) {
	for says, mistake := range map[string]func(*Config){
		"NODE_NAME environment variable": func(c *Config) { c.NodeName = "" },
		`NODE_NAME "a b"`:                func(c *Config) { c.NodeName = "a b" },
		`--driver "../x"`:                func(c *Config) { c.Driver = "../x" },
		`namespace "Ops"`:                func(c *Config) { c.LeaseNamespace = "Ops" },
		"--timeout is 0s":                func(c *Config) { c.Timeout = 0 },
		"at least 1s":                    func(c *Config) { c.HeartbeatInterval = time.Millisecond },
		"from 0 to 100":                  func(c *Config) { c.LostNodeMaxPercent = 101 },
		"from 1 to 32":                   func(c *Config) { c.VolumeNameUUIDLength = 0 },
		"--min-free":                     func(c *Config) { c.MinFree = "lots" },
		"--mover-bandwidth":              func(c *Config) { c.MoverBandwidth = "100m" },
		"needs the NAMESPACE":            func(c *Config) { c.EnableCapacity = true },
		"must start with /":              func(c *Config) { c.MetricsPath = "metrics" },
		"the path of a probe":            func(c *Config) { c.MetricsPath = "/readyz" },
		"serves profiles there":          func(c *Config) { c.MetricsPath = "/debug/pprof/" },
		`redirected to "/metrics"`:       func(c *Config) { c.MetricsPath = "//metrics" },
	} {
		c := validConfig()
		mistake(&c)
		if err := errors.Join(c.validateSidecar(), c.validateCoordinator()); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an error with %q", err, says)
		}
	}
}
