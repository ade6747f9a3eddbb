package cluster

import (
	"cmp"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"
)

// quiet swallows the complaints about connections that we break on purpose.
var quiet = log.New(io.Discard, "", 0)

// Proxy stands between one client and the API server, to observe its requests
// and to fail it alone. Its methods are safe for concurrent use.
type Proxy struct {
	// Config and the file Kubeconfig lead through the proxy.
	Config     *rest.Config
	Kubeconfig string

	address     string
	certificate tls.Certificate
	forward     http.Handler

	serverMu sync.Mutex
	stop     func() // Nil while cut.

	mu         sync.Mutex
	requests   []*Request
	intercepts []*intercept
	holds      []*watchHold
}

// Request is a record of one request to a [Proxy].
type Request struct {
	Time   time.Time
	Method string
	Path   string
	Query  url.Values
	// Resource is the plural in Path, such as "persistentvolumes".
	Resource string
	Watch    bool
	// Status is zero until there is a response.
	Status int
	// Bytes counts the response's body so far, as sent.
	Bytes int64
}

// StartProxy starts a proxy for a client that would otherwise use config:
// [Cluster.Config], or one from [Cluster.ServiceAccountConfig]. The proxy has
// no credentials of its own, and ends with the cluster.
func (c *Cluster) StartProxy(config *rest.Config) (_ *Proxy, err error) {
	p := &Proxy{Config: rest.CopyConfig(config)}
	if p.address, err = c.FreeAddress(); err != nil {
		return nil, err
	}
	p.Config.Host = "https://" + p.address
	if p.Kubeconfig, err = c.WriteKubeconfig(p.Config); err != nil {
		return nil, err
	}
	if p.certificate, err = tls.LoadX509KeyPair(c.path(certFile), c.path(keyFile)); err != nil {
		return nil, err
	}
	if p.forward, err = c.forwarder(); err != nil {
		return nil, err
	}
	c.onStop(p.Cut)
	return p, p.Restore()
}

func (c *Cluster) forwarder() (http.Handler, error) {
	target, err := url.Parse(c.Config.Host)
	if err != nil {
		return nil, err
	}
	trust, err := rest.TLSConfigFor(c.Config)
	if err != nil {
		return nil, err
	}
	// Compression is left to the two ends, so that byte counts are theirs.
	transport := &http.Transport{TLSClientConfig: trust, ForceAttemptHTTP2: true, DisableCompression: true}
	c.onStop(transport.CloseIdleConnections)
	return &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:     transport,
		FlushInterval: -1,
		ErrorLog:      quiet,
	}, nil
}

// Cut drops the client's connections and refuses new ones, until Restore.
func (p *Proxy) Cut() {
	p.serverMu.Lock()
	defer p.serverMu.Unlock()
	if p.stop != nil {
		p.stop()
		p.stop = nil
	}
}

// Restore accepts connections again, at the same address.
func (p *Proxy) Restore() error {
	p.serverMu.Lock()
	defer p.serverMu.Unlock()
	if p.stop != nil {
		return nil
	}
	listener, err := net.Listen("tcp", p.address)
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:   http.HandlerFunc(p.serve),
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{p.certificate}},
		ErrorLog:  quiet,
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.ServeTLS(listener, "", "") }) // It ends with an error by design.
	p.stop = func() {
		_ = server.Close()
		serving.Wait()
	}
	return nil
}

// Requests returns what the client has asked for so far, oldest first.
func (p *Proxy) Requests() []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := make([]Request, len(p.requests))
	for i, request := range p.requests {
		all[i] = *request
	}
	return all
}

type watchHold struct {
	resource string
	released chan struct{}
}

// HoldWatches delays the events of present and future watches on a resource,
// such as "persistentvolumeclaims", so that the client's cache goes stale. On
// release they arrive in order. An informer that starts meanwhile may not sync,
// as its first list may be a watch too.
func (p *Proxy) HoldWatches(resource string) (release func()) {
	hold := &watchHold{resource: resource, released: make(chan struct{})}
	remove := addTo(&p.mu, &p.holds, hold)
	return sync.OnceFunc(func() {
		remove()
		close(hold.released)
	})
}

func (p *Proxy) holdOn(resource string) *watchHold {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, hold := range p.holds {
		if hold.resource == resource {
			return hold
		}
	}
	return nil
}

// addTo appends item to a list that mu guards, until remove is called.
func addTo[T comparable](mu *sync.Mutex, list *[]T, item T) (remove func()) {
	mu.Lock()
	defer mu.Unlock()
	*list = append(*list, item)
	return func() {
		mu.Lock()
		defer mu.Unlock()
		*list = slices.DeleteFunc(*list, func(other T) bool { return other == item })
	}
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	record := &Request{
		Time:     time.Now(),
		Method:   r.Method,
		Path:     r.URL.Path,
		Query:    query,
		Resource: resourceOf(r),
		Watch:    query.Get("watch") == "true" || query.Get("watch") == "1",
	}
	p.mu.Lock()
	p.requests = append(p.requests, record)
	p.mu.Unlock()

	p.handlerFor(r)(&response{ResponseWriter: w, proxy: p, request: r, record: record}, r, p.forward)
}

// response records what is sent to the client, and stalls held watches. Their
// events wait in the connection to the API server, which buffers megabytes.
type response struct {
	http.ResponseWriter
	proxy   *Proxy
	request *http.Request
	record  *Request
}

func (r *response) WriteHeader(status int) {
	r.proxy.mu.Lock()
	r.record.Status = status
	r.proxy.mu.Unlock()
	r.ResponseWriter.WriteHeader(status)
	if r.record.Watch {
		_ = r.FlushError() // The watch must open even if its first event is held.
	}
}

func (r *response) Write(data []byte) (int, error) {
	if err := r.awaitRelease(); err != nil {
		return 0, err
	}
	r.proxy.mu.Lock()
	r.record.Status = cmp.Or(r.record.Status, http.StatusOK)
	r.record.Bytes += int64(len(data))
	r.proxy.mu.Unlock()
	return r.ResponseWriter.Write(data)
}

// FlushError lets watches stream.
func (r *response) FlushError() error { return http.NewResponseController(r.ResponseWriter).Flush() }

func (r *response) awaitRelease() error {
	for r.record.Watch {
		hold := r.proxy.holdOn(r.record.Resource)
		if hold == nil {
			break
		}
		select {
		case <-hold.released:
		case <-r.request.Context().Done():
			return r.request.Context().Err()
		}
	}
	return nil
}
