// Package v1alpha1 has the VolumeMove, and a client for it. The CRD in deploy/crds is generated from these types.
//
// +groupName=csi-node-provisioner.io
// +kubebuilder:object:generate=true
package v1alpha1
