package journal

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/encoding/protojson"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// The versions of the formats that are written. Lower ones differ only in what they cannot hold. See docs/journal.md.
const (
	recordVersion     = 2
	rememberedVersion = 1
)

var errNewer = errors.New("it was written by a newer release")

// A State says how far a volume has come.
type State string

const (
	// Creating means that the volume may exist, and that no PV for it does.
	Creating State = "creating"
	// Publishing means that the volume exists, and that its PV may, or did, or will.
	Publishing State = "publishing"
	// Discarding means that the volume is being deleted and must never get a PV.
	Discarding State = "discarding"
	// Copy means that the volume is this node's copy of an every-node volume.
	Copy State = "copy"
)

// A Record is a volume that this node answers for and that no PV of its own accounts for.
type Record struct {
	volume.Plan
	State State
	// Node is the node's name when the record was opened.
	Node   string
	Opened time.Time
	// VolumeID is empty until the driver has replied.
	VolumeID string
	// Source is what the volume is filled from, if anything.
	Source *model.Source
	// Earlier is a request for the same name that got no answer before the class was replaced.
	Earlier *csi.CreateVolumeRequest
	// Stale says that the record may have missed part of its volume's life, as it
	// was restored from a backup or a sidecar has run without it.
	Stale bool
}

// Name returns the name of the volume and its PV.
func (r Record) Name() string { return r.PV.Name }

func (r Record) lineage() string { return cmp.Or(r.PV.Annotations[names.StandsFor], r.Name()) }

// borrowsName reports whether the volume is a move's target, and is asked for by the name that the original has on its node.
func (r Record) borrowsName() bool { return r.Request.GetName() != r.Name() }

// Claim returns the claim that the volume is for.
func (r Record) Claim() *corev1.ObjectReference { return r.PV.Spec.ClaimRef }

// ClaimKey returns the claim's "namespace/name".
func (r Record) ClaimKey() string { return cache.Key(r.Claim().Namespace, r.Claim().Name) }

// Deletable reports whether the reclaim policy, as last seen, is Delete.
func (r Record) Deletable() bool {
	return r.PV.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

type envelope struct {
	Version  int             `json:"version"`
	Checksum string          `json:"crc32"`
	Record   json.RawMessage `json:"record"`
	// Born is the birth time of the file that this was written to.
	Born int64 `json:"born,omitempty"`
}

type recordV1 struct {
	State    State                    `json:"state"`
	Node     string                   `json:"node"`
	Opened   time.Time                `json:"opened"`
	VolumeID string                   `json:"volumeID,omitempty"`
	Source   *model.Source            `json:"source,omitempty"`
	Secret   *corev1.SecretReference  `json:"secretRef,omitempty"`
	Request  json.RawMessage          `json:"request"`
	PV       *corev1.PersistentVolume `json:"pv"`
	Earlier  json.RawMessage          `json:"earlierRequest,omitempty"`
	Stale    bool                     `json:"stale,omitempty"`
}

func encode(r Record, born int64) ([]byte, error) {
	if len(r.Request.GetSecrets()) > 0 {
		return nil, errors.New("refusing to store a request that holds secrets")
	}
	request, err := protojson.Marshal(r.Request)
	if err != nil {
		return nil, err
	}
	var earlier []byte
	if r.Earlier != nil {
		if earlier, err = protojson.Marshal(r.Earlier); err != nil {
			return nil, err
		}
	}
	stored := recordV1{
		State: r.State, Node: r.Node, Opened: r.Opened, VolumeID: r.VolumeID, Source: r.Source, Stale: r.Stale,
		Request: request, Earlier: earlier, Secret: r.Secret, PV: r.PV,
	}
	body, err := json.Marshal(stored)
	if err != nil {
		return nil, err
	}
	return seal(recordVersion, body, born), nil
}

// seal puts compact JSON in an envelope, with the format's version and a checksum. Marshalling one would scan the body twice more.
func seal(version int, body []byte, born int64) []byte {
	sealed := fmt.Appendf(nil, `{"version":%d,"crc32":"%08x","record":%s`, version, crc32.ChecksumIEEE(body), body)
	if born != 0 {
		sealed = fmt.Appendf(sealed, `,"born":%d`, born)
	}
	return append(sealed, '}')
}

func unseal(data []byte) (whole envelope, err error) {
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return whole, err
	}
	switch {
	case head.Version > recordVersion:
		return whole, fmt.Errorf("%w (format %d)", errNewer, head.Version)
	case head.Version < 1:
		return whole, errors.New("it has no format version")
	}
	if err := json.Unmarshal(data, &whole); err != nil {
		return whole, err
	}
	if sum := checksum(whole.Record); sum != whole.Checksum {
		return whole, fmt.Errorf("its checksum is %s, but should be %q", sum, whole.Checksum)
	}
	return whole, nil
}

func decode(data []byte) (r Record, born int64, err error) {
	whole, err := unseal(data)
	if err != nil {
		return Record{}, 0, err
	}
	r, err = decodeV1(whole.Record)
	return r, whole.Born, err
}

func decodeV1(body []byte) (Record, error) {
	var stored recordV1
	if err := json.Unmarshal(body, &stored); err != nil {
		return Record{}, err
	}
	r := Record{
		Plan:  volume.Plan{Request: &csi.CreateVolumeRequest{}, Secret: stored.Secret, PV: stored.PV},
		State: stored.State, Node: stored.Node, Opened: stored.Opened, VolumeID: stored.VolumeID, Source: stored.Source, Stale: stored.Stale,
	}
	if err := protojson.Unmarshal(stored.Request, r.Request); err != nil {
		return Record{}, fmt.Errorf("its request: %w", err)
	}
	if stored.Earlier != nil {
		r.Earlier = &csi.CreateVolumeRequest{}
		if err := protojson.Unmarshal(stored.Earlier, r.Earlier); err != nil {
			return Record{}, fmt.Errorf("its earlier request: %w", err)
		}
	}
	return r, r.validate()
}

func (r Record) validate() error {
	switch {
	case !slices.Contains([]State{Creating, Publishing, Discarding, Copy}, r.State):
		return fmt.Errorf("its state %q is unknown", r.State)
	case !r.hasWholePV():
		return errors.New("its PV is incomplete")
	case !r.namesAgree():
		return errors.New("its request and its PV differ in name")
	case len(r.Request.GetSecrets())+len(r.Earlier.GetSecrets()) > 0:
		return errors.New("its request holds secrets")
	case r.State == Publishing && (r.VolumeID == "" || r.VolumeID != r.PV.Spec.CSI.VolumeHandle):
		return errors.New("its PV does not point to its volume")
	}
	return nil
}

func (r Record) hasWholePV() bool {
	if r.PV == nil || r.PV.Spec.CSI == nil || r.Claim() == nil {
		return false
	}
	return len(r.PV.Spec.CSI.VolumeAttributes) > 0 && r.Claim().UID != ""
}

// namesAgree reports whether the record's requests are for its PV's name, or for the one that it borrows in a move.
func (r Record) namesAgree() bool {
	asked := r.Request.GetName()
	if r.Earlier != nil && r.Earlier.GetName() != asked {
		return false
	}
	return r.Name() != "" && (asked == r.Name() || asked == r.lineage())
}

// checksum ignores white space, so that a record may be indented for reading.
func checksum(body []byte) string {
	var compact bytes.Buffer
	_ = json.Compact(&compact, body) // A missing body sums as an empty one, and fails to decode.
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE(compact.Bytes()))
}
