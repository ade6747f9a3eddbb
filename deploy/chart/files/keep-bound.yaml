# While a move or adopt makes a claim's PV again, Kubernetes would call the claim Lost for a moment.
# Operators take that for lost data, and rebuild it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: csi-node-provisioner-keep-bound
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [persistentvolumeclaims/status]}
  matchConditions:
    - name: replacing
      expression: oldObject.metadata.?annotations[?'status.csi-node-provisioner.io/replacing'].hasValue()
  validations:
    - message: the claim's PV is being made again, so it stays Bound
      expression: object.?status.phase.orValue('') != 'Lost' || oldObject.?status.phase.orValue('') == 'Lost'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: csi-node-provisioner-keep-bound
spec:
  policyName: csi-node-provisioner-keep-bound
  validationActions: [Deny]
