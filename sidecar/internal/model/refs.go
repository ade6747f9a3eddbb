package model

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

func key(namespace, name string) string { return namespace + "/" + name }

// ClaimRef refers to a PersistentVolumeClaim.
func ClaimRef(namespace, name string, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name, UID: uid}
}

// VolumeRef refers to a PersistentVolume.
func VolumeRef(name string, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolume", Name: name, UID: uid}
}

// ClassRef refers to a StorageClass.
func ClassRef(name string, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass", Name: name, UID: uid}
}
