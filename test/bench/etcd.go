package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// etcdBatch is etcd's limit on the operations of one transaction.
const etcdBatch = 128

// An etcd stores core objects as the API server would. A bound volume takes
// four requests through the API server, and a sliver of one here.
type etcd struct {
	url     string
	encoder runtime.Encoder
}

// An entry is an object and its key under the API server's prefix.
type entry struct {
	key    string
	object runtime.Object
}

func newEtcd(p *cluster.Process) (etcd, error) {
	url, err := flagOf(p, "advertise-client-urls")
	encoder := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), corev1.SchemeGroupVersion)
	return etcd{url: url, encoder: encoder}, err
}

// put writes up to etcdBatch entries in one transaction, through etcd's JSON gateway.
func (e etcd) put(ctx context.Context, entries []entry) error {
	var puts []any
	for _, entry := range entries {
		value, err := runtime.Encode(e.encoder, entry.object)
		if err != nil {
			return err
		}
		puts = append(puts, map[string]any{"request_put": map[string][]byte{"key": []byte("/registry/" + entry.key), "value": value}})
	}
	body, err := json.Marshal(map[string]any{"success": puts})
	if err != nil {
		return err
	}
	return e.post(ctx, "/v3/kv/txn", body)
}

func (e etcd) post(ctx context.Context, path string, body []byte) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, e.url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd answered %s: %s", response.Status, answer)
	}
	return err
}
