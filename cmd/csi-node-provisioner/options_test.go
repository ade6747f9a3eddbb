package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func writeKubeconfig(t *testing.T, server string) string {
	file := filepath.Join(t.TempDir(), "kubeconfig")
	text := `{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "mine"}}],
		"clusters": [{"name": "c", "cluster": {"server": "` + server + `"}}]}`
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func TestWhereADaemonFindsItsServer(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	byFlag := writeKubeconfig(t, "https://flag.invalid")
	byVariable := writeKubeconfig(t, "https://variable.invalid")
	for _, tc := range []struct{ variable, kubeconfig, master, want string }{
		{kubeconfig: byFlag, want: "https://flag.invalid"},
		{kubeconfig: byFlag, variable: byVariable, want: "https://variable.invalid"},
		{kubeconfig: byFlag, master: "https://master.invalid", want: "https://master.invalid"},
		{master: "https://master.invalid", want: "https://master.invalid"},
	} {
		t.Setenv("KUBECONFIG", tc.variable)
		config, err := (&options{kubeconfig: tc.kubeconfig, master: tc.master}).restConfig()
		if err != nil || config.Host != tc.want {
			t.Errorf("%+v gives %v, %v", tc, config, err)
		}
	}

	t.Setenv("KUBECONFIG", "")
	if _, err := new(options).restConfig(); err == nil || !strings.Contains(err.Error(), "give --kubeconfig") {
		t.Errorf("with nothing to go by, it returns %v", err)
	}
}

func TestKubeconfigDoesNotChooseTheLeasesNamespace(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	t.Setenv("KUBECONFIG", writeKubeconfig(t, "https://variable.invalid"))
	if namespace := podNamespace(); namespace != "" {
		t.Errorf("outside a pod, the pod's namespace is %q", namespace)
	}
}
