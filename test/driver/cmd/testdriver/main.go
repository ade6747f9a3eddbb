// Testdriver runs the test CSI driver as a process.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

type options struct {
	config          driver.Config
	socket          string
	loseReplies     float64
	seed            uint64
	failWhile       string
	registrationDir string
	kubeletEndpoint string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, parseFlags())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "testdriver:", err)
		os.Exit(1)
	}
}

func parseFlags() options {
	o := options{config: driver.Config{NoCallLog: true}}
	o.config.AddFlags(flag.CommandLine)
	flag.StringVar(&o.socket, "csi-address", "/csi/csi.sock", "unix socket to serve on")
	flag.Float64Var(&o.loseReplies, "lose-replies", 0, "probability that a create, delete or expand is done but answered with Unavailable")
	flag.StringVar(&o.failWhile, "fail-while", "", "a file; while it exists, creates fail with Internal")
	flag.Uint64Var(&o.seed, "seed", 1, "seed for --lose-replies")
	flag.StringVar(&o.registrationDir, "registration-dir", "", "kubelet's plugins_registry directory; if set, the driver registers there")
	flag.StringVar(&o.kubeletEndpoint, "kubelet-endpoint", "", "the CSI socket's path as kubelet sees it")
	flag.Parse()
	o.socket = strings.TrimPrefix(o.socket, "unix://")
	return o
}

func run(ctx context.Context, o options) error {
	if (o.registrationDir == "") != (o.kubeletEndpoint == "") {
		return errors.New("--registration-dir and --kubelet-endpoint go together")
	}
	d, err := driver.New(o.config)
	if err != nil {
		return err
	}
	d.Inject("CreateVolume", driver.Fault{Code: codes.Internal, Match: func(any) bool {
		_, err := os.Stat(o.failWhile)
		return err == nil
	}})
	loseReplies(d, o.loseReplies, o.seed)
	if err := d.Serve(o.socket); err != nil {
		return err
	}
	defer d.Stop()
	log.Printf("Serving %s for node %s on %s", o.config.Name, o.config.NodeID, o.socket)

	if o.registrationDir != "" {
		return register(ctx, o.registrationDir, o.config.Name, o.kubeletEndpoint)
	}
	<-ctx.Done()
	return nil
}

func loseReplies(d *driver.Driver, probability float64, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	for _, method := range []string{"CreateVolume", "DeleteVolume", "ControllerExpandVolume"} {
		d.Inject(method, driver.Fault{
			Match:       func(any) bool { return random.Float64() < probability },
			AfterEffect: true,
			Reached:     func(any) { log.Printf("Losing the reply to %s", method) },
			Code:        codes.Unavailable,
		})
	}
}
