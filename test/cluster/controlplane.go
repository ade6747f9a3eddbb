package cluster

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// controllers are those that storage needs. The node lifecycle controller must
// stay out: it would declare nodes without a kubelet dead.
var controllers = []string{
	"disruption-controller",
	"ephemeral-volume-controller",
	"garbage-collector-controller",
	"namespace-controller",
	"persistentvolume-binder-controller",
	"persistentvolume-expander-controller",
	"persistentvolume-protection-controller",
	"persistentvolumeclaim-protection-controller",
	"pod-garbage-collector-controller",
	"serviceaccount-controller",
	"statefulset-controller",
}

func (c *Cluster) startControlPlane(ctx context.Context) error {
	etcdURL, err := c.startEtcd(ctx)
	if err != nil {
		return err
	}
	if err := c.startAPIServer(ctx, etcdURL); err != nil {
		return err
	}
	if !c.options.NoScheduler {
		c.Scheduler, err = c.startComponent(ctx, "kube-scheduler", c.clientArgs(), c.options.SchedulerArgs)
		if err != nil {
			return err
		}
	}
	return c.startControllerManager(ctx)
}

func (c *Cluster) startEtcd(ctx context.Context) (url string, err error) {
	binary, err := EtcdBinary(ctx)
	if err != nil {
		return "", err
	}
	clients, err := c.FreeAddress()
	if err != nil {
		return "", err
	}
	url = "http://" + clients
	c.Etcd, err = c.StartProcess("etcd", Command{Path: binary, Args: []string{
		"--data-dir=" + c.path("etcd"),
		"--listen-client-urls=" + url,
		"--advertise-client-urls=" + url,
		"--listen-peer-urls=http://127.0.0.1:0",
		"--unsafe-no-fsync",
		"--log-level=warn",
	}})
	if err != nil {
		return "", err
	}
	return url, c.Etcd.await(ctx, func(ctx context.Context) error {
		return download(ctx, http.DefaultClient, url+"/health", io.Discard)
	})
}

func (c *Cluster) startAPIServer(ctx context.Context, etcdURL string) error {
	address, err := c.FreeAddress()
	if err != nil {
		return err
	}
	if err := c.createCredentials(address); err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	c.APIServer, err = c.startComponent(ctx, "kube-apiserver", []string{
		"--etcd-servers=" + etcdURL,
		"--bind-address=" + host,
		"--advertise-address=" + host,
		"--secure-port=" + port,
		"--tls-cert-file=" + c.path(certFile),
		"--tls-private-key-file=" + c.path(keyFile),
		"--token-auth-file=" + c.path(tokenFile),
		"--authorization-mode=Node,RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + c.path(signingKeyFile),
		"--service-account-signing-key-file=" + c.path(signingKeyFile),
		"--service-cluster-ip-range=10.96.0.0/16",
		"--allow-privileged",
		// A loopback address is no valid endpoint.
		"--endpoint-reconciler-type=none",
		// No controller would lift the not-ready taint that this puts on new nodes.
		"--disable-admission-plugins=TaintNodesByCondition",
	}, c.options.APIServerArgs)
	if err != nil {
		return err
	}
	return c.awaitAPIServer(ctx)
}

// RestartAPIServer kills the API server, if it is alive, and returns once it
// serves again at the same address.
func (c *Cluster) RestartAPIServer(ctx context.Context) error {
	if err := c.APIServer.Restart(); err != nil {
		return err
	}
	return c.awaitAPIServer(ctx)
}

func (c *Cluster) awaitAPIServer(ctx context.Context) error {
	return c.APIServer.await(ctx, func(ctx context.Context) error {
		return c.Client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	})
}

func (c *Cluster) startControllerManager(ctx context.Context) (err error) {
	enabled := slices.Clone(controllers)
	if AtLeast("1.34") {
		enabled = append(enabled, "volumeattributesclass-protection-controller")
	}
	args := append(c.clientArgs(),
		"--controllers="+strings.Join(enabled, ","),
		// The default is a system directory, which it tries to create.
		"--flex-volume-plugin-dir="+c.path("flexvolume"),
	)
	c.ControllerManager, err = c.startComponent(ctx, "kube-controller-manager", args, c.options.ControllerManagerArgs)
	if err != nil {
		return err
	}
	// This account shows that controllers run, and pods are refused without it.
	return c.ControllerManager.await(ctx, func(ctx context.Context) error {
		_, err := c.Client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

// clientArgs are the flags that the scheduler and the controller manager share.
func (c *Cluster) clientArgs() []string {
	return []string{
		"--kubeconfig=" + c.Kubeconfig,
		"--leader-elect=false",
		"--secure-port=0",
		"--kube-api-qps=2000",
		"--kube-api-burst=4000",
	}
}

func (c *Cluster) startComponent(ctx context.Context, name string, args, overrides []string) (*Process, error) {
	binary, err := KubernetesBinary(ctx, name)
	if err != nil {
		return nil, err
	}
	return c.StartProcess(name, Command{Path: binary, Args: slices.Concat(args, overrides)})
}

// BackUpEtcd copies etcd's data. restore puts that back, with its old revision, and restarts the control plane.
func (c *Cluster) BackUpEtcd(ctx context.Context) (restore func() error, err error) {
	data, backup := c.path("etcd"), c.path("etcd-backup")
	whileDown := func(do func() error) error {
		c.APIServer.Kill()
		if err := errors.Join(c.Etcd.Stop(ctx), do(), c.Etcd.Restart(), c.RestartAPIServer(ctx)); err != nil {
			return err
		}
		return c.ControllerManager.Restart()
	}
	restore = func() error {
		return whileDown(func() error { return errors.Join(os.RemoveAll(data), os.Rename(backup, data)) })
	}
	return restore, whileDown(func() error { return os.CopyFS(backup, os.DirFS(data)) })
}
