package eviction

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	admissionregistrationv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"
	"k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

const (
	// maxTrusted bounds the CA bundle. Each process adds itself, and the oldest fall out.
	maxTrusted = 16
	// certificateLife is longer than any process lasts, and the key goes with the process.
	certificateLife = 10 * 365 * 24 * time.Hour
)

type configuration = admissionregistrationv1.ValidatingWebhookConfiguration

// A Server serves the webhook of one ValidatingWebhookConfiguration. It makes its own certificate, whose key
// never leaves its memory, and keeps that in the configuration's CA bundle beside those of the other replicas.
type Server struct {
	name     string
	api      typed.ValidatingWebhookConfigurationInterface
	own      *cache.Cache[configuration]
	trusting loop.Task
	identity atomic.Pointer[identity]
}

type identity struct {
	host string
	pair tls.Certificate
	// authority has signed the certificate. It is in DER.
	authority []byte
}

// NewServer returns a server for the configuration with a name. api serves requests, and watch long-lived watches.
func NewServer(name string, api, watch typed.ValidatingWebhookConfigurationInterface) *Server {
	s := &Server{name: name, api: api, own: cache.New(watch, cache.Named(name), cache.Whole[configuration])}
	s.trusting = loop.NewTask(s.getTrusted, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	s.own.OnEach(func(*configuration) { s.trusting.Kick() })
	return s
}

// Serve answers on a listener until ctx ends, and closes it.
func (s *Server) Serve(ctx context.Context, listener net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, TLSConfig: &tls.Config{GetCertificate: s.certificate}}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	loop.All(ctx, s.own.Run, s.trusting.Run, func(ctx context.Context) {
		if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
			klog.FromContext(ctx).Error(err, "The eviction webhook stopped")
		}
	})
}

func (s *Server) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if id := s.identity.Load(); id != nil {
		return &id.pair, nil
	}
	return nil, fmt.Errorf("ValidatingWebhookConfiguration %s has not been read", s.name)
}

func (s *Server) getTrusted(ctx context.Context) (time.Duration, error) {
	config := s.own.Get(s.name)
	if config == nil || len(config.Webhooks) == 0 {
		return 0, nil
	}
	endpoint := &config.Webhooks[0].ClientConfig
	id, err := s.identityFor(hostOf(endpoint))
	if err != nil {
		return 0, err
	}
	bundle := trusting(endpoint.CABundle, id.authority)
	if bytes.Equal(bundle, endpoint.CABundle) {
		return 0, nil
	}
	// An update would drop the fields that a later Kubernetes has and we do not know.
	patch := client.Patch(client.Fields{
		"metadata": client.Fields{"resourceVersion": config.ResourceVersion},
		"webhooks": []client.Fields{{"name": config.Webhooks[0].Name, "clientConfig": client.Fields{"caBundle": bundle}}},
	})
	_, err = s.api.Patch(ctx, s.name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
	return 0, client.Failure(err, "add our certificate to ValidatingWebhookConfiguration "+s.name)
}

func hostOf(endpoint *admissionregistrationv1.WebhookClientConfig) string {
	if service := endpoint.Service; service != nil {
		return service.Name + "." + service.Namespace + ".svc"
	}
	parsed, _ := url.Parse(*endpoint.URL) // The API server has checked that there is one, and that it parses.
	return parsed.Hostname()
}

func (s *Server) identityFor(host string) (*identity, error) {
	if id := s.identity.Load(); id != nil && id.host == host {
		return id, nil
	}
	chain, key, err := cert.GenerateSelfSignedCertKeyWithOptions(cert.SelfSignedCertKeyOptions{Host: host, MaxAge: certificateLife})
	if err != nil {
		return nil, fmt.Errorf("make the webhook's certificate: %w", err)
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	id := &identity{host: host, pair: pair, authority: pair.Certificate[len(pair.Certificate)-1]}
	s.identity.Store(id)
	return id, nil
}

// trusting returns a bundle that has an authority, and is unchanged if it had.
func trusting(bundle, authority []byte) []byte {
	var trusted [][]byte
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if bytes.Equal(block.Bytes, authority) {
			return bundle
		}
		trusted = append(trusted, pem.EncodeToMemory(block))
	}
	trusted = append(trusted, pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: authority}))
	return slices.Concat(trusted[max(len(trusted)-maxTrusted, 0):]...)
}
