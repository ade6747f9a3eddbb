//go:build nodes

package nodes

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
)

// dnsAddress is clusterDNS in machine/kubelet.yaml.
const dnsAddress = "10.96.0.10"

// A serviceProxy stands in for kube-proxy and the cluster's DNS. It runs beside the
// control plane, which has every Service's address, so no machine needs a firewall rule.
type serviceProxy struct {
	services listers.ServiceLister
	pods     listers.PodLister
}

func (p *controlPlane) serveServices(t testing.TB) {
	t.Helper()
	factory := informers.NewSharedInformerFactory(p.Client, 0)
	services := factory.Core().V1().Services()
	proxy := serviceProxy{services: services.Lister(), pods: factory.Core().V1().Pods().Lister()}
	_, err := services.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(object any) {
		service := object.(*corev1.Service)
		if len(service.Spec.Selector) == 0 || service.Spec.ClusterIP == corev1.ClusterIPNone {
			return
		}
		for _, port := range service.Spec.Ports {
			go proxy.listen(t.Context(), service, port)
		}
	}})
	check(t, err)
	factory.Start(t.Context().Done())

	socket, err := net.ListenPacket("udp", dnsAddress+":53")
	check(t, err)
	t.Cleanup(func() { check(t, socket.Close()) })
	go dns.ActivateAndServe(nil, socket, proxy) //nolint:errcheck // It ends when its socket is closed.
}

// ServeDNS knows SERVICE.NAMESPACE.svc.cluster.local.
func (s serviceProxy) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	question := query.Question[0]
	name, namespace, _ := strings.Cut(strings.TrimSuffix(question.Name, ".svc.cluster.local."), ".")
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative = true
	if service, err := s.services.Services(namespace).Get(name); err != nil {
		reply.Rcode = dns.RcodeNameError
	} else if question.Qtype == dns.TypeA {
		header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(service.Spec.ClusterIP)}}
	}
	_ = w.WriteMsg(reply) // The client asks again.
}

func (s serviceProxy) listen(ctx context.Context, service *corev1.Service, port corev1.ServicePort) {
	listener, err := net.Listen("tcp", net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(port.Port)))
	if err != nil {
		fmt.Printf("Service %s is not served: %v\n", service.Name, err)
		return
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
		go forward(client, s.endpoints(service, port))
	}
}

// endpoints returns the addresses of a Service's ready pods.
func (s serviceProxy) endpoints(service *corev1.Service, port corev1.ServicePort) (addresses []string) {
	pods, _ := s.pods.Pods(service.Namespace).List(labels.SelectorFromSet(service.Spec.Selector)) // A cache does not fail.
	for _, pod := range pods {
		if !isReady(pod) {
			continue
		}
		number := port.TargetPort.IntValue()
		for _, named := range pod.Spec.Containers[0].Ports {
			if named.Name != "" && named.Name == port.TargetPort.StrVal {
				number = int(named.ContainerPort)
			}
		}
		addresses = append(addresses, net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(number)))
	}
	return addresses
}

func isReady(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// forward takes the first endpoint that answers, as the pods of a dead machine stay Ready here.
func forward(client net.Conn, endpoints []string) {
	defer func() { _ = client.Close() }()
	for _, endpoint := range endpoints {
		server, err := net.DialTimeout("tcp", endpoint, time.Second)
		if err != nil {
			continue
		}
		go func() {
			_, _ = io.Copy(server, client) // Either end may go at any time.
			_ = server.Close()
		}()
		_, _ = io.Copy(client, server)
		return
	}
}
