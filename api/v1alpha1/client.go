package v1alpha1

import (
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
)

// Where the API server has VolumeMoves.
var (
	Resource = schema.GroupVersionResource{Group: "csi-node-provisioner.io", Version: "v1alpha1", Resource: "volumemoves"}
	Kind     = Resource.GroupVersion().WithKind("VolumeMove")
)

// Moves is the API of the VolumeMoves in one namespace.
//
// +kubebuilder:object:generate=false
type Moves = *gentype.ClientWithList[*VolumeMove, *VolumeMoveList]

// A Client gives the Moves of a namespace.
//
// +kubebuilder:object:generate=false
type Client func(namespace string) Moves

// NewClient returns a client that sends its requests through via.
func NewClient(config *rest.Config, via *http.Client) (Client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(Resource.GroupVersion(), &VolumeMove{}, &VolumeMoveList{})
	metav1.AddToGroupVersion(scheme, Resource.GroupVersion())

	config = rest.CopyConfig(config)
	config.APIPath = "/apis"
	config.GroupVersion = new(Resource.GroupVersion())
	config.ContentType = runtime.ContentTypeJSON
	config.AcceptContentTypes = runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	api, err := rest.RESTClientForConfigAndClient(config, via)
	if err != nil {
		return nil, err
	}
	parameters := runtime.NewParameterCodec(scheme)
	return func(namespace string) Moves {
		return gentype.NewClientWithList(Resource.Resource, api, parameters, namespace,
			func() *VolumeMove { return &VolumeMove{} }, func() *VolumeMoveList { return &VolumeMoveList{} })
	}, nil
}
