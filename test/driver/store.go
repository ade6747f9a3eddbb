package driver

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// store applies the rules of names, sources and pools to what is on disk. Its
// errors carry the gRPC code that CSI prescribes.
type store struct {
	disk    disk
	config  Config
	profile profile

	mu sync.Mutex
	// pools holds each pool's size now, and sizes the most that it ever was.
	pools, sizes map[string]int64
	indexes      map[kind]*index
}

func openStore(config Config) (*store, error) {
	root, err := filepath.Abs(config.Dir)
	if err != nil {
		return nil, err
	}
	s := &store{
		disk:    disk{root: root, noSync: config.NoSync},
		config:  config,
		profile: config.profile(),
		pools:   map[string]int64{},
		sizes:   map[string]int64{},
		indexes: map[kind]*index{},
	}
	maps.Copy(s.pools, config.Pools)
	maps.Copy(s.sizes, config.Pools)
	return s, s.load()
}

func (s *store) load() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.disk.prepare(); err != nil {
		return fmt.Errorf("prepare %s: %w", s.disk.root, err)
	}
	for _, k := range []kind{volumes, snapshots} {
		stored, err := s.disk.read(k)
		if err != nil {
			return err
		}
		s.indexes[k] = newIndex(stored)
	}
	return nil
}

func (s *store) list(k kind) []Volume {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.indexes[k].byID), byName)
}

func (s *store) get(k kind, id string) (Volume, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.getLocked(k, id)
}

func (s *store) getLocked(k kind, id string) (Volume, error) {
	v, ok := s.indexes[k].byID[id]
	if !ok {
		return Volume{}, status.Errorf(codes.NotFound, "%s is not among this node's %s", id, k)
	}
	return v, nil
}

func (s *store) setPool(name string, bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pools[name], s.sizes[name] = bytes, max(s.sizes[name], bytes)
}

func (s *store) space(pool string) (free, size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.freeLocked(pool), s.sizes[pool]
}

func (s *store) freeLocked(pool string) int64 {
	if s.config.NoQuotas {
		return max(0, s.pools[pool]-s.heldLocked(pool))
	}
	if s.profile.thin {
		return s.pools[pool]
	}
	return max(0, s.pools[pool]-s.indexes[volumes].usedBytes[pool])
}

func (s *store) checkRoomLocked(pool string, bytes int64) error {
	if s.profile.thin || s.config.NoQuotas {
		bytes = min(bytes, 1<<20)
	}
	if free := s.freeLocked(pool); bytes > free {
		return status.Errorf(codes.ResourceExhausted, "pool %q has %d bytes free, and %d are needed", pool, free, bytes)
	}
	return nil
}

// createVolume makes a volume, or returns the one that has its name. The name
// comes first: a replay must succeed even if the pool has since filled up or
// the source has gone.
func (s *store) createVolume(want Volume) (Volume, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	want.Pool = cmp.Or(want.Pool, DefaultPool)
	if err := s.checkRoomLocked(want.Pool, want.Bytes); err != nil && s.profile.spaceBeforeName {
		return Volume{}, err
	}
	have, exists := s.indexes[volumes].named(want.Name)
	if !exists && s.config.IDsFromClaims {
		have, exists = s.indexes[volumes].byID[want.ID]
	}
	switch {
	case exists && have.Unfilled && want.hasSource():
		// It is filled anew, under the ID that it has.
		want.ID = have.ID
		if err := s.removeLocked(volumes, have.ID); err != nil {
			return Volume{}, err
		}
	case exists && (have.Unfilled || have.Name != want.Name):
		return have, nil
	case exists && want.hasSource() && s.config.RefuseRepeatedClones:
		return Volume{}, status.Errorf(codes.AlreadyExists, "%s exists", want.Name)
	case exists && have.hasSource() && s.config.RefuseRepeatedClones:
		return have, nil // Such a driver compares sources only if the request names one.
	case exists:
		return have, checkReplay(have, want)
	}

	source, err := s.sourceLocked(want)
	if err != nil {
		return Volume{}, err
	}
	if want.Bytes < source.Bytes {
		return Volume{}, status.Errorf(codes.OutOfRange, "the source needs %d bytes", source.Bytes)
	}
	if s.config.LeaveFailedClones && want.hasSource() && !s.copyFitsLocked(want, source) {
		return Volume{}, s.leaveUnfilledLocked(want)
	}
	if err := s.checkRoomLocked(want.Pool, want.Bytes); err != nil {
		return Volume{}, err
	}
	return s.addLocked(volumes, want, source.Path)
}

func checkReplay(have, want Volume) error {
	if have.Bytes < want.Bytes || have.Pool != want.Pool || have.Block != want.Block ||
		have.SourceVolume != want.SourceVolume || have.SourceSnapshot != want.SourceSnapshot {
		return status.Errorf(codes.AlreadyExists, "%s exists with other properties", want.Name)
	}
	return nil
}

func (s *store) sourceLocked(v Volume) (Volume, error) {
	switch {
	case v.SourceVolume != "":
		return s.getLocked(volumes, v.SourceVolume)
	case v.SourceSnapshot != "":
		return s.getLocked(snapshots, v.SourceSnapshot)
	default:
		return Volume{}, nil
	}
}

func (s *store) createSnapshot(name, volumeID string) (Snapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if have, ok := s.indexes[snapshots].named(name); ok {
		if have.SourceVolume != volumeID {
			return Snapshot{}, status.Errorf(codes.AlreadyExists, "%s is a snapshot of another volume", name)
		}
		return have, nil
	}
	source, err := s.getLocked(volumes, volumeID)
	if err != nil {
		return Snapshot{}, err
	}
	snapshot := Snapshot{Name: name, Bytes: source.Bytes, Pool: source.Pool, Block: source.Block, SourceVolume: volumeID}
	return s.addLocked(snapshots, snapshot, source.Path)
}

func (s *store) addLocked(k kind, v Volume, sourcePath string) (Volume, error) {
	v.ID = cmp.Or(v.ID, s.newID(k, v.Name))
	v.Created = time.Now().UTC()
	stored, err := s.disk.create(k, v, sourcePath)
	if err != nil {
		return Volume{}, status.Errorf(codes.Internal, "store %s: %v", v.Name, err)
	}
	s.indexes[k].put(stored)
	return stored, nil
}

func (s *store) newID(k kind, name string) string {
	if !s.config.StableIDs {
		name = rand.Text()
	}
	sum := sha256.Sum256([]byte(name))
	if k == snapshots {
		return fmt.Sprintf("snap-%x", sum[:8])
	}
	return fmt.Sprintf("vol-%x%s", sum[:8], s.idSuffix())
}

// idSuffix lets a driver whose volumes have no affinity tell its own from other nodes'.
func (s *store) idSuffix() string {
	if !s.profile.noAffinity {
		return ""
	}
	sum := sha256.Sum256([]byte(s.config.NodeID))
	return fmt.Sprintf("-%x", sum[:4])
}

// update stores a volume as change leaves it. Growth needs room in its pool.
func (s *store) update(id string, change func(*Volume)) (Volume, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, err := s.getLocked(volumes, id)
	if err != nil {
		return Volume{}, err
	}
	v := old
	change(&v)
	if err := s.checkRoomLocked(v.Pool, v.Bytes-old.Bytes); err != nil {
		return Volume{}, err
	}
	if err := s.disk.update(v); err != nil {
		return Volume{}, status.Errorf(codes.Internal, "update %s: %v", id, err)
	}
	s.indexes[volumes].put(v)
	return v, nil
}

// remove succeeds for an ID that is already gone.
func (s *store) remove(k kind, id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.removeLocked(k, id)
}

func (s *store) removeLocked(k kind, id string) error {
	if _, ok := s.indexes[k].byID[id]; !ok {
		return nil
	}
	if err := s.disk.remove(k, id); err != nil {
		return status.Errorf(codes.Internal, "remove %s: %v", id, err)
	}
	s.indexes[k].drop(id)
	return nil
}

// index keeps the cost of a call independent of the number of volumes.
type index struct {
	byID      map[string]Volume
	idByName  map[string]string
	usedBytes map[string]int64 // By pool.
}

func newIndex(stored []Volume) *index {
	x := &index{byID: map[string]Volume{}, idByName: map[string]string{}, usedBytes: map[string]int64{}}
	for _, v := range stored {
		x.put(v)
	}
	return x
}

func (x *index) named(name string) (Volume, bool) {
	v, ok := x.byID[x.idByName[name]]
	return v, ok
}

func (x *index) put(v Volume) {
	x.drop(v.ID)
	x.byID[v.ID] = v
	x.idByName[v.Name] = v.ID
	x.usedBytes[v.Pool] += v.Bytes
}

func (x *index) drop(id string) {
	if v, ok := x.byID[id]; ok {
		delete(x.byID, id)
		delete(x.idByName, v.Name)
		x.usedBytes[v.Pool] -= v.Bytes
	}
}
