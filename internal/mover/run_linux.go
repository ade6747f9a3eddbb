package mover

import (
	"context"
	"crypto/tls"
	"io"
)

// run gives either end its keys, and logs its progress and its outcome.
func (c Config) run(ctx context.Context, log io.Writer, end func(context.Context, *tls.Config, *chunker, *meter) error) error {
	// The connection is closed only once the outcome has been logged, so a failure shows before the other end's.
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	m := newMeter(log)
	return m.during(func() error {
		config, chunks, err := c.keys()
		if err != nil {
			return err
		}
		return end(ctx, config, chunks, m)
	})
}
