package csiclient

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"
)

func limit(timeout time.Duration) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return invoke(ctx, method, req, reply, cc, opts...)
	}
}

// report logs and measures calls. Probes would drown out the rest.
func report(observe Observer) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		start := time.Now()
		err := invoke(ctx, method, req, reply, cc, opts...)
		if method == csi.Identity_Probe_FullMethodName {
			return err
		}
		if observe != nil {
			observe(method, err, time.Since(start))
		}
		klog.FromContext(ctx).V(5).Info("Called the driver", "method", method,
			"request", protosanitizer.StripSecrets(req), "response", protosanitizer.StripSecrets(reply), "err", err)
		return err
	}
}

// redact keeps a driver that quotes its request in an error from passing
// secrets on to logs and events.
func redact(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, cc, opts...)
	carrier, ok := req.(interface{ GetSecrets() map[string]string })
	if err == nil || !ok || len(carrier.GetSecrets()) == 0 {
		return err
	}
	message := status.Convert(err).Message()
	// The longest goes first, or a secret that holds another would be left in part.
	for _, secret := range slices.SortedFunc(maps.Values(carrier.GetSecrets()), func(a, b string) int { return len(b) - len(a) }) {
		secret = strings.TrimSpace(secret)
		if secret != "" {
			message = strings.ReplaceAll(message, secret, "***")
		}
	}
	return status.Error(status.Code(err), message)
}
