//go:build nodes

package nodes

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A controlPlane is the harness's, opened up to kubelets and pods.
type controlPlane struct {
	*cluster.Cluster
	// port and certificate are what the API server has at apiAddress.
	port        string
	certificate []byte
}

func startControlPlane(t testing.TB) *controlPlane {
	t.Helper()
	certificate, key, err := cert.GenerateSelfSignedCertKey(apiAddress, nil, nil)
	check(t, err)
	certFile, keyFile := filepath.Join(t.TempDir(), "api.crt"), filepath.Join(t.TempDir(), "api.key")
	check(t, os.WriteFile(certFile, certificate, 0o600))
	check(t, os.WriteFile(keyFile, key, 0o600))

	c, err := cluster.Start(t.Context(), cluster.Options{
		APIServerArgs: []string{
			"--bind-address=0.0.0.0",
			fmt.Sprintf("--tls-sni-cert-key=%s,%s:%s", certFile, keyFile, apiAddress),
			"--kubelet-preferred-address-types=InternalIP",
			"--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
		},
		ControllerManagerArgs: []string{
			// These add to the harness's own.
			"--controllers=daemonset-controller,deployment-controller,job-controller,replicaset-controller,root-ca-certificate-publisher-controller",
			"--root-ca-file=" + certFile,
		},
	})
	check(t, err)
	t.Cleanup(func() { check(t, c.Stop()) })
	server, err := url.Parse(c.Config.Host)
	check(t, err)

	p := &controlPlane{Cluster: c, port: server.Port(), certificate: certificate}
	p.advertisePort(t)
	p.serveServices(t)
	_, err = c.StartSnapshotController(t.Context())
	check(t, err)
	return p
}

// advertisePort gives the kubernetes Service the real port, as nothing translates 443.
func (p *controlPlane) advertisePort(t testing.TB) {
	t.Helper()
	patch := fmt.Appendf(nil, `[{"op":"replace","path":"/spec/ports/0/port","value":%s}]`, p.port)
	eventually(t, "the kubernetes Service has the API server's port", func() error {
		_, err := p.Client.CoreV1().Services(metav1.NamespaceDefault).
			Patch(t.Context(), "kubernetes", types.JSONPatchType, patch, metav1.PatchOptions{})
		return err
	})
}

// kubeletConfig acts as the node, by impersonation, and so has only a node's rights.
func (p *controlPlane) kubeletConfig(node string) clientcmdapi.Config {
	return clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{node: {
			Server:                   "https://" + net.JoinHostPort(apiAddress, p.port),
			CertificateAuthorityData: p.certificate,
		}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{node: {
			Token:             p.Config.BearerToken,
			Impersonate:       "system:node:" + node,
			ImpersonateGroups: []string{"system:nodes"},
		}},
		Contexts:       map[string]*clientcmdapi.Context{node: {Cluster: node, AuthInfo: node}},
		CurrentContext: node,
	}
}
