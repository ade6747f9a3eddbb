# The main component keeps the state in /var/lib/csi-node-provisioner. This one is for the kustomizations that list it, and does nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: []
