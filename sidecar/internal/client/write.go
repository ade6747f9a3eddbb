// Package client has the live reads of claims and PVs, and the writes to them.
//
// A write carries the version that it was decided on, and reports whether it landed.
// Losing to another writer is no error, as the watch will bring whatever changed.
package client

import (
	"context"
	"encoding/json"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Fields is part of a patch. A nil value removes its key.
type Fields = map[string]any

// Patch encodes a patch of plain values, which keeps users' text from being read as syntax.
func Patch(fields any) []byte {
	patch, _ := json.Marshal(fields) // Plain values always encode.
	return patch
}

// A Patcher patches one resource, as every typed client does.
type Patcher[T any] interface {
	Patch(context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string) (T, error)
}

// Merge applies a merge patch to an object.
func Merge[T any](ctx context.Context, api Patcher[T], name string, fields Fields) error {
	_, err := api.Patch(ctx, name, types.MergePatchType, Patch(fields), metav1.PatchOptions{})
	return err
}

// Unchanged makes a deletion depend on the object being the one that was seen.
func Unchanged(uid types.UID, version string) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid, ResourceVersion: &version}}
}

// Failure returns err with its action, or nil if the write landed or was overtaken.
func Failure(err error, action string) error {
	if err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return fmt.Errorf("%s: %w", action, err)
}

// Rejected reports whether err proves that a write did not land and never will.
func Rejected(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsUnauthorized(err)
}
