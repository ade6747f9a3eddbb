package eviction

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestBundleKeepsTheOtherReplicasAndStaysSmall(t *testing.T) {
	first := trusting([]byte("not PEM"), []byte{0})
	both := trusting(first, []byte{1})
	if !bytes.HasPrefix(both, first) || !bytes.Equal(trusting(both, []byte{0}), both) {
		t.Errorf("the bundle is %s", both)
	}
	for n := range byte(2 * maxTrusted) {
		both = trusting(both, []byte{n})
	}
	if count := bytes.Count(both, []byte("BEGIN")); count != maxTrusted || bytes.Contains(both, first) {
		t.Errorf("the bundle has %d certificates", count)
	}
}

func TestProcessWithoutCachesLetsEvictionsPass(t *testing.T) {
	for body, want := range map[string]string{`{"request": {"uid": "u"}}`: `"uid":"u","allowed":true`, `{}`: "want an AdmissionReview", "": "want an AdmissionReview"} {
		reply := httptest.NewRecorder()
		Handler(func() *Judge { return nil }).ServeHTTP(reply, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)))
		if !strings.Contains(reply.Body.String(), want) {
			t.Errorf("%q is answered with %s", body, reply.Body)
		}
	}
}
