# Rendered from deploy/chart and deploy/examples/values.yaml. Do not edit it here:
#   go test ./test/deploy -run TestManifests -update
apiVersion: v1
kind: Namespace
metadata:
  name: example-csi
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
# Source: csi-node-provisioner/templates/coordinator.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: example-coordinator
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: coordinator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: csi-node-provisioner
      app.kubernetes.io/instance: "example"
      app.kubernetes.io/component: coordinator
---
# Source: csi-node-provisioner/templates/coordinator-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: example-coordinator
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: coordinator
---
# Source: csi-node-provisioner/templates/drain.yaml
# It has no permissions, and its token is never mounted. It carries the pull secrets, and the blockers are deleted with it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: example-blocker
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: blocker
automountServiceAccountToken: false
---
# Source: csi-node-provisioner/templates/sidecar-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: example-sidecar
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: sidecar
---
# Source: csi-node-provisioner/templates/storageclasses.yaml
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
provisioner: "local.example.com"
allowVolumeExpansion: false
allowedTopologies:
- matchLabelExpressions:
  - key: ready.csi-node-provisioner.io/local.example.com
    values:
    - "true"
volumeBindingMode: WaitForFirstConsumer
---
# Source: csi-node-provisioner/templates/storageclasses.yaml
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local-fast
provisioner: "local.example.com"
allowVolumeExpansion: false
allowedTopologies:
- matchLabelExpressions:
  - key: class.csi-node-provisioner.io/local-fast
    values:
    - "true"
parameters:
  pool: fast
volumeBindingMode: WaitForFirstConsumer
---
# Source: csi-node-provisioner/templates/storageclasses.yaml
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  annotations:
    csi-node-provisioner.io/every-node: allowed
  name: local-immediate
provisioner: "local.example.com"
allowVolumeExpansion: false
allowedTopologies:
- matchLabelExpressions:
  - key: ready.csi-node-provisioner.io/local.example.com
    values:
    - "true"
volumeBindingMode: Immediate
---
# Source: csi-node-provisioner/templates/coordinator-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: example-coordinator
rules:
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [persistentvolumes, nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [example-evictions]
    verbs: [list, watch, patch]
  - {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, patch]}
---
# Source: csi-node-provisioner/templates/sidecar-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: example-sidecar
rules:
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list]}
---
# Source: csi-node-provisioner/templates/coordinator-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: example-coordinator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: example-coordinator}
subjects:
  - {kind: ServiceAccount, name: example-coordinator, namespace: "example-csi"}
---
# Source: csi-node-provisioner/templates/sidecar-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: example-sidecar
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: example-sidecar}
subjects:
  - {kind: ServiceAccount, name: example-sidecar, namespace: "example-csi"}
---
# Source: csi-node-provisioner/templates/coordinator-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: example-coordinator
  namespace: example-csi
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
---
# Source: csi-node-provisioner/templates/sidecar-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: example-sidecar
  namespace: example-csi
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
  # To find the DaemonSet, which owns the capacity objects.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
# Source: csi-node-provisioner/templates/coordinator-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: example-coordinator
  namespace: example-csi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: example-coordinator}
subjects:
  - {kind: ServiceAccount, name: example-coordinator, namespace: "example-csi"}
---
# Source: csi-node-provisioner/templates/sidecar-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: example-sidecar
  namespace: example-csi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: example-sidecar}
subjects:
  - {kind: ServiceAccount, name: example-sidecar, namespace: "example-csi"}
---
# Source: csi-node-provisioner/templates/drain.yaml
apiVersion: v1
kind: Service
metadata:
  name: example-evictions
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: evictions
spec:
  selector:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: coordinator
  ports: [{name: https, port: 443, targetPort: 9813}]
---
# Source: csi-node-provisioner/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: example-sidecar
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: sidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: csi-node-provisioner
      app.kubernetes.io/instance: "example"
      app.kubernetes.io/component: sidecar
  updateStrategy:
    type: RollingUpdate
    # No surge: a second sidecar on a node waits for the first one's lock, and never gets ready.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: csi-node-provisioner
        app.kubernetes.io/instance: "example"
        app.kubernetes.io/component: sidecar
    spec:
      serviceAccountName: example-sidecar
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      - key: not-ready.csi-node-provisioner.io/local.example.com
        operator: Exists
      - key: startup-taint.cluster-autoscaler.kubernetes.io/local.example.com
        operator: Exists
      containers:
        - name: csi-node-provisioner
          args:
            - --csi-address=/csi/csi.sock
            - --state-dir=/state
            - --coordinator=false
            - --strict-topology
            - --http-endpoint=:9810
            - --enable-capacity
            - --capacity-ownerref-level=1
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts:
            - {name: socket-dir, mountPath: /csi}
            - {name: csi-node-provisioner-state, mountPath: /state}
          image: "csi-node-provisioner:v0.1.0"
          imagePullPolicy: IfNotPresent
          ports:
            - {name: provisioner, containerPort: 9810}
          livenessProbe:
            httpGet: {path: /healthz, port: provisioner}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: provisioner}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsUser: 0
            seccompProfile:
              type: RuntimeDefault
        - args:
          - --endpoint=unix:///csi/csi.sock
          - --node-id=$(NODE_NAME)
          env:
          - name: NODE_NAME
            valueFrom:
              fieldRef:
                fieldPath: spec.nodeName
          image: example-csi-driver:v1
          livenessProbe:
            failureThreshold: 5
            httpGet:
              path: /healthz
              port: 9808
            timeoutSeconds: 5
          name: driver
          securityContext:
            privileged: true
          volumeMounts:
          - mountPath: /csi
            name: socket-dir
          - mountPath: /var/lib/kubelet/pods
            mountPropagation: Bidirectional
            name: pods
          - mountPath: /data
            name: data
        - args:
          - --csi-address=/csi/csi.sock
          - --kubelet-registration-path=/var/lib/kubelet/plugins/local.example.com/csi.sock
          - --http-endpoint=:9809
          env:
          - name: NODE_NAME
            valueFrom:
              fieldRef:
                fieldPath: spec.nodeName
          image: csi-node-driver-registrar:v2.15.0
          livenessProbe:
            failureThreshold: 5
            httpGet:
              path: /healthz
              port: 9809
            timeoutSeconds: 5
          name: registrar
          volumeMounts:
          - mountPath: /csi
            name: socket-dir
          - mountPath: /registration
            name: registration
        - args:
          - --csi-address=/csi/csi.sock
          - --http-endpoint=:9808
          env:
          - name: NODE_NAME
            valueFrom:
              fieldRef:
                fieldPath: spec.nodeName
          image: livenessprobe:v2.19.0
          name: liveness-probe
          volumeMounts:
          - mountPath: /csi
            name: socket-dir
      volumes:
        - name: socket-dir
          hostPath:
            path: "/var/lib/kubelet/plugins/local.example.com"
            type: DirectoryOrCreate
        # Outside kubelet's directory, which a reset of the node empties.
        - name: csi-node-provisioner-state
          hostPath:
            path: "/var/lib/csi-node-provisioner"
            type: DirectoryOrCreate
        - hostPath:
            path: /var/lib/kubelet/pods
            type: Directory
          name: pods
        - hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: Directory
          name: registration
        - hostPath:
            path: /var/lib/example-csi
            type: DirectoryOrCreate
          name: data
---
# Source: csi-node-provisioner/templates/coordinator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: example-coordinator
  namespace: "example-csi"
  labels:
    app.kubernetes.io/name: csi-node-provisioner
    app.kubernetes.io/instance: "example"
    app.kubernetes.io/component: coordinator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: csi-node-provisioner
      app.kubernetes.io/instance: "example"
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: csi-node-provisioner
        app.kubernetes.io/instance: "example"
        app.kubernetes.io/component: coordinator
    spec:
      serviceAccountName: example-coordinator
      priorityClassName: system-cluster-critical
      tolerations:
      - effect: NoExecute
        key: node.kubernetes.io/not-ready
        operator: Exists
        tolerationSeconds: 5
      - effect: NoExecute
        key: node.kubernetes.io/unreachable
        operator: Exists
        tolerationSeconds: 5
      - key: not-ready.csi-node-provisioner.io/local.example.com
        operator: Exists
      - key: startup-taint.cluster-autoscaler.kubernetes.io/local.example.com
        operator: Exists
      # Each revision is spread by itself, or an upgrade could leave both new replicas on one node.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: csi-node-provisioner
              app.kubernetes.io/instance: "example"
              app.kubernetes.io/component: coordinator
      containers:
        - name: coordinator
          args:
            - coordinator
            - --driver=local.example.com
            - --http-endpoint=:9811
            - --blocker-image=csi-node-provisioner:v0.1.0
            - --blocker-service-account=example-blocker
            - "--blocker-pod={\"annotations\":{},\"labels\":{},\"priorityClassName\":\"system-node-critical\",\"resources\":{\"requests\":{\"cpu\":\"1m\",\"memory\":\"16Mi\"}}}"
            - --webhook-configuration=example-evictions
            - --webhook-address=:9813
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          image: "csi-node-provisioner:v0.1.0"
          imagePullPolicy: IfNotPresent
          ports:
            - {name: provisioner, containerPort: 9811}
          livenessProbe:
            httpGet: {path: /healthz, port: provisioner}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: provisioner}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile:
              type: RuntimeDefault
---
# Source: csi-node-provisioner/templates/drain.yaml
# The coordinators fill in the CA bundle.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: example-evictions
webhooks:
  - name: evictions.csi-node-provisioner.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: example-evictions, namespace: "example-csi"}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    # The blockers hold a drain without it.
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: NoneOnDryRun
---
# Source: csi-node-provisioner/templates/csidriver.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: "local.example.com"
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: true
  volumeLifecycleModes:
  - Persistent
---
# Source: csi-node-provisioner/templates/flowschema.yaml
# Under overload, the Leases share the priority of kubelets' heartbeats. They would otherwise queue with all workloads.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: example-leases
spec:
  priorityLevelConfiguration: {name: node-high}
  matchingPrecedence: 450
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: example-sidecar, namespace: "example-csi"}}
        - {kind: ServiceAccount, serviceAccount: {name: example-coordinator, namespace: "example-csi"}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], namespaces: ["example-csi"]}
---
# Source: csi-node-provisioner/templates/policy/capacity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-capacity
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["storage.k8s.io"], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [csistoragecapacities]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "example-csi"}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    # The managed-by label. From 43 characters its prefix is cut short, and from 53 the name is hashed.
    - name: manager
      expression: >-
        size(variables.node) >= 53 ? '^external-provisioner-[0-9a-f]{8}$' :
        (size(variables.node) <= 42 ? '^external-provisioner-' : '^' + 'external-provisioner'.substring(0, 53 - size(variables.node)) + '-[0-9a-f]{8}-') +
        variables.node.replace('.', '[.]') + '$'
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    # Objects inherited from external-provisioner have no publisher.
    - message: a sidecar may write only its own node's capacity
      expression: >-
        [object, oldObject].all(o, o == null || (
        o.metadata.?labels[?'csi.storage.k8s.io/drivername'].orValue('') == 'local.example.com' &&
        o.metadata.?labels[?'csi.storage.k8s.io/managed-by'].orValue('').matches(variables.manager) &&
        o.metadata.?annotations[?'csi-node-provisioner.io/publisher'].orValue(variables.node) == variables.node))
    - message: a sidecar must name itself as the publisher
      expression: object == null || object.metadata.?annotations[?'csi-node-provisioner.io/publisher'].hasValue()
---
# Source: csi-node-provisioner/templates/policy/claims.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [persistentvolumeclaims]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: changedLabels
      expression: >-
        [dyn(oldObject).?metadata.labels.orValue({})].map(was, [dyn(object).?metadata.labels.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: changedAnnotations
      expression: >-
        [dyn(oldObject).?metadata.annotations.orValue({})].map(was, [dyn(object).?metadata.annotations.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: annotations
      expression: oldObject.metadata.?annotations.orValue({})
    # A claim has no provisioner just after it is created, or if it was bound by hand.
    - name: ourDriver
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
        .all(k, !(k in variables.annotations) || variables.annotations[k] == 'local.example.com')
    - name: selected
      expression: >-
        variables.annotations[?'volume.kubernetes.io/selected-node'].orValue('') == variables.node
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may change only a claim's labels, annotations and finalizers
      expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers'])
    - message: a sidecar may release only its driver's claims that select its node
      expression: size(variables.changedLabels + variables.changedAnnotations) == 0 || (variables.selected && variables.ourDriver)
    - message: a sidecar may only remove a claim's selected node, gang and route, and note that it failed
      expression: >-
        variables.changedLabels.all(k, k == 'csi-node-provisioner.io/node' && !object.metadata.?labels[?k].hasValue()) &&
        variables.changedAnnotations.all(k, k == 'status.csi-node-provisioner.io/failed-on' || !object.metadata.?annotations[?k].hasValue() &&
        k in ['volume.kubernetes.io/selected-node', 'csi-node-provisioner.io/gang'])
    # A clone's source may be on any node.
    - message: a sidecar may only add the cloning finalizer, to a bound claim of its driver
      expression: >-
        !('finalizers' in variables.changedMetadata) || (variables.ourDriver && has(oldObject.spec.volumeName) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) + ['provisioner.storage.kubernetes.io/cloning-protection'])
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-driver-volumes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [persistentvolumes]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: subject
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - message: the coordinator may write only CSI PVs of its driver
      expression: variables.subject.spec.?csi.driver.orValue('') == 'local.example.com'
    - message: a PV may name only Secrets that the chart values secrets.enabled and secrets.namespaces allow
      expression: >-
        request.operation != 'CREATE' || dyn(object).spec.?csi.orValue({}).all(k, !k.endsWith('SecretRef'))
    - message: a PV may name no other driver as its provisioner
      expression: >-
        request.operation == 'DELETE' || ['pv.kubernetes.io/provisioned-by', 'pv.kubernetes.io/migrated-to'].all(k,
        object.metadata.?annotations[?k].orValue('') in ['', 'local.example.com'] ||
        (request.operation == 'UPDATE' && object.metadata.annotations[k] == oldObject.metadata.?annotations[?k].orValue('')))
    # Kubernetes lets an update add the Secret for expansion.
    - message: the coordinator may not change a PV's source
      expression: request.operation != 'UPDATE' || object.spec.?csi == oldObject.spec.?csi
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-driver-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE, DELETE], resources: [persistentvolumeclaims]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: changedSpec
      expression: >-
        [dyn(oldObject).?spec.orValue({})].map(was, [dyn(object).?spec.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: annotations
      expression: oldObject.metadata.?annotations.orValue({})
    # A claim has no provisioner just after it is created, or if it was bound by hand.
    - name: ourDriver
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
        .all(k, !(k in variables.annotations) || variables.annotations[k] == 'local.example.com')
    - name: staging
      expression: >-
        request.namespace == 'example-csi' && oldObject.metadata.?labels[?'status.csi-node-provisioner.io/moved-by'].hasValue()
  validations:
    - message: the coordinator may change only a claim's labels, annotations and finalizers, and bind a claim of its driver
      expression: >-
        request.operation != 'UPDATE' || (variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers']) &&
        variables.changedSpec.all(k, k == 'volumeName' && variables.ourDriver && !variables.staging))
    - message: the coordinator may delete only staging claims
      expression: request.operation != 'DELETE' || variables.staging
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-node-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: changedLabels
      expression: >-
        [dyn(oldObject).?metadata.labels.orValue({})].map(was, [dyn(object).?metadata.labels.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: changedAnnotations
      expression: >-
        [dyn(oldObject).?metadata.annotations.orValue({})].map(was, [dyn(object).?metadata.annotations.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
  validations:
    - message: the coordinator may change only a Node's labels and annotations
      expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['labels', 'annotations'])
    - message: the coordinator may change only its ready label and class labels
      expression: >-
        variables.changedLabels.all(k,
        k == 'ready.csi-node-provisioner.io/local.example.com' || k.startsWith('class.csi-node-provisioner.io/'))
    - message: the coordinator may change only our annotations, and those that keep autoscalers from a node
      expression: variables.changedAnnotations.all(k, k.matches('^([^/]+[.])?csi-node-provisioner[.]io/') || k in ['karpenter.sh/do-not-disrupt', 'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'retain.csi-node-provisioner.io/local.example.com'])
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-snapshot-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["snapshot.storage.k8s.io"], apiVersions: ["*"], operations: [UPDATE], resources: [volumesnapshots, volumesnapshotcontents]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
  validations:
    - message: the coordinator may change only a snapshot's finalizers, and the labels and annotations of its driver's contents
      expression: >-
        object.spec == oldObject.spec && (request.resource.resource == 'volumesnapshots' ?
        variables.changedMetadata.all(k, k == 'finalizers') :
        object.spec.driver == 'local.example.com' && variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers']))
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-pod-deletions
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: own
      expression: >-
        request.namespace == 'example-csi' &&
        ['status.csi-node-provisioner.io/moved-by', 'status.csi-node-provisioner.io/idle'].exists(k, oldObject.metadata.?labels[?k].hasValue())
    - name: waiting
      expression: >-
        !has(oldObject.spec.nodeName) && oldObject.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
  validations:
    - message: the coordinator may delete only movers, idle pods, and pods that have a claim and no node
      expression: variables.own || variables.waiting
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-idle-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: container
      expression: dyn(object.spec.containers[0])
  validations:
    - message: the coordinator may create only idle pods
      expression: >-
        size(object.spec.containers) == 1 && !has(object.spec.initContainers) &&
        object.spec.?serviceAccountName.orValue('') == 'example-blocker' &&
        variables.container.image == 'csi-node-provisioner:v0.1.0' && variables.container.?command.orValue([]) == ['/mover', 'idle'] &&
        variables.container.all(k, k in ['name', 'image', 'command', 'resources', 'securityContext', 'imagePullPolicy',
        'terminationMessagePath', 'terminationMessagePolicy'])
    - message: an idle pod may have no volume, and no access to its node
      expression: >-
        !has(object.spec.volumes) && !has(object.spec.resourceClaims) && !object.spec.?securityContext.sysctls.hasValue() &&
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
        !variables.container.?securityContext.privileged.orValue(false) && !variables.container.?securityContext.capabilities.add.hasValue() &&
        variables.container.?securityContext.runAsNonRoot.orValue(false)
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-budgets
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["policy"], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [poddisruptionbudgets]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: subject
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - message: the coordinator may write only the budgets of blockers
      expression: >-
        variables.subject.metadata.name.startsWith('blocker-') &&
        variables.subject.spec.?selector.matchLabels[?'status.csi-node-provisioner.io/idle-name'].orValue('') == variables.subject.metadata.name
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-coordinator-webhook
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["admissionregistration.k8s.io"], apiVersions: ["*"], operations: [UPDATE], resources: [validatingwebhookconfigurations]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-coordinator'
  variables:
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: was
      expression: dyn(oldObject.webhooks[0])
    - name: now
      expression: dyn(object.webhooks[0])
  validations:
    - message: the coordinator may change only its webhook's CA bundle
      expression: >-
        size(variables.changedMetadata) == 0 && size(object.webhooks) == 1 && size(variables.now) == size(variables.was) &&
        variables.now.all(k, k == 'clientConfig' || (k in variables.was && variables.now[k] == variables.was[k])) &&
        variables.now.clientConfig.?service == variables.was.clientConfig.?service && variables.now.clientConfig.?url == variables.was.clientConfig.?url
---
# Source: csi-node-provisioner/templates/policy/keep-bound.yaml
# While a move or adopt makes a claim's PV again, Kubernetes would call the claim Lost for a moment.
# Operators take that for lost data, and rebuild it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-keep-bound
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
# Source: csi-node-provisioner/templates/policy/leases.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-leases
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["coordination.k8s.io"], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "example-csi"}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: heartbeat
      expression: "'local.example.com-node-' + variables.node"
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may write only its own heartbeat
      expression: >-
        (size(variables.heartbeat) <= 253 ? object.metadata.name == variables.heartbeat :
        object.metadata.name.startsWith(variables.heartbeat.substring(0, 236).find('^.*[^.-]') + '-')) &&
        [object, oldObject].all(o, o == null || (o.spec.?holderIdentity.orValue('') == variables.node &&
        o.metadata.?labels[?'csi-node-provisioner.io/driver'].orValue('') == 'local.example.com'))
---
# Source: csi-node-provisioner/templates/policy/nodes.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: changedLabels
      expression: >-
        [dyn(oldObject).?metadata.labels.orValue({})].map(was, [dyn(object).?metadata.labels.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: changedAnnotations
      expression: >-
        [dyn(oldObject).?metadata.annotations.orValue({})].map(was, [dyn(object).?metadata.annotations.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    - name: changedSpec
      expression: >-
        [dyn(oldObject).?spec.orValue({})].map(was, [dyn(object).?spec.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may change only its own Node
      expression: request.name == variables.node
    - message: a sidecar may change only a Node's labels, annotations and taints
      expression: variables.changedMetadata.all(k, k in ['labels', 'annotations']) && variables.changedSpec.all(k, k == 'taints')
    - message: a sidecar may change only the annotations that keep autoscalers from its node
      expression: variables.changedAnnotations.all(k, k in ['karpenter.sh/do-not-disrupt', 'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'retain.csi-node-provisioner.io/local.example.com'])
    - message: a sidecar may change only its ready label and class labels
      expression: >-
        variables.changedLabels.all(k,
        k == 'ready.csi-node-provisioner.io/local.example.com' || k.startsWith('class.csi-node-provisioner.io/'))
    - message: a sidecar may only remove its startup taints
      expression: >-
        size(variables.changedSpec) == 0 ||
        object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(t, !(t.key in [
        'not-ready.csi-node-provisioner.io/local.example.com', 'startup-taint.cluster-autoscaler.kubernetes.io/local.example.com']))
---
# Source: csi-node-provisioner/templates/policy/replacements.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-replacements
  annotations: {helm.sh/resource-policy: keep}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [persistentvolumes]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    # A move lists the names in a ConfigMap. adopt keeps the whole PV in one, as JSON, which CEL cannot parse.
    - name: mention
      expression: >-
        '"metadata":{"name":"' + object.metadata.name + '"'
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may not create a PV that a move or adopt is making again
      expression: >-
        !(object.metadata.name in params.?data.reserved.orValue('').split(' ')) &&
        params.?data.orValue({}).all(k, !params.data[k].contains(variables.mention))
---
# Source: csi-node-provisioner/templates/policy/snapshots.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-snapshots
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["snapshot.storage.k8s.io"], apiVersions: ["*"], operations: [UPDATE], resources: [volumesnapshots]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may only add the restore finalizer to a snapshot
      expression: >-
        object.spec == oldObject.spec && variables.changedMetadata.all(k, k == 'finalizers' &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) + ['provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection'])
---
# Source: csi-node-provisioner/templates/policy/volumes.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: example-sidecar-volumes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [persistentvolumes]}
  matchConditions:
    - name: sidecar
      expression: request.userInfo.username == 'system:serviceaccount:example-csi:example-sidecar'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: subject
      expression: "request.operation == 'CREATE' ? object : oldObject"
    - name: created
      expression: >-
        [variables.subject.spec.?csi.volumeAttributes[?'storage.kubernetes.io/csiProvisionerIdentity'].orValue('')].all(id,
        id == id.find('^[0-9]+-[0-9]+-') + 'local.example.com-' + variables.node)
    - name: everyNode
      expression: >-
        variables.subject.metadata.?labels[?'csi-node-provisioner.io/node'].orValue('') == 'EveryNode' &&
        variables.subject.metadata.?annotations[?'csi-node-provisioner.io/every-node'].orValue('') == 'true'
    # CEL cannot hash, so of a shortened name only the readable part is checked.
    - name: routed
      expression: >-
        [variables.subject.metadata.?labels[?'csi-node-provisioner.io/node'].orValue('')].all(route,
        size(variables.node) <= 63 ? route == variables.node :
        route.startsWith(variables.node.substring(0, 46).find('^.*[^.-]') + '_'))
    - name: changedMetadata
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].map(was, [dyn(object).?metadata.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
        .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    - name: changedSpec
      expression: >-
        [dyn(oldObject).?spec.orValue({})].map(was, [dyn(object).?spec.orValue({})].map(now,
        was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
  validations:
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    - message: a sidecar may write only CSI PVs of its driver
      expression: variables.subject.spec.?csi.driver.orValue('') == 'local.example.com'
    - message: a sidecar may create a PV only in its own node's name, and for a claim
      expression: >-
        request.operation != 'CREATE' ||
        (variables.created && (variables.routed || variables.everyNode) && object.spec.?claimRef.uid.hasValue())
    - message: a PV may name only Secrets that the chart values secrets.enabled and secrets.namespaces allow
      expression: >-
        request.operation != 'CREATE' || dyn(object).spec.?csi.orValue({}).all(k, !k.endsWith('SecretRef'))
    - message: a PV may name no other driver as its provisioner
      expression: >-
        request.operation == 'DELETE' || ['pv.kubernetes.io/provisioned-by', 'pv.kubernetes.io/migrated-to'].all(k,
        object.metadata.?annotations[?k].orValue('') in ['', 'local.example.com'] ||
        (request.operation == 'UPDATE' && object.metadata.annotations[k] == oldObject.metadata.?annotations[?k].orValue('')))
    - message: a sidecar may not set the marks of the coordinator or of an admin
      expression: >-
        request.operation != 'CREATE' ||
        (object.metadata.?labels.orValue({}).all(k, !k.matches('^([^/]+[.])?csi-node-provisioner[.]io/') || k == 'csi-node-provisioner.io/node') &&
        object.metadata.?annotations.orValue({}).all(k, !k.matches('^([^/]+[.])?csi-node-provisioner[.]io/') ||
        k in ['csi-node-provisioner.io/every-node', 'status.csi-node-provisioner.io/stands-for']))
    - message: a sidecar's PV may stand for another only on its own node, and for a move's staging claim
      expression: >-
        request.operation != 'CREATE' || !object.metadata.?annotations[?'status.csi-node-provisioner.io/stands-for'].hasValue() ||
        (variables.routed && !object.metadata.?annotations[?'csi-node-provisioner.io/every-node'].hasValue() &&
        dyn(object).spec.?claimRef[?'namespace'].orValue('') == 'example-csi' &&
        object.spec.?claimRef.?name.orValue('').matches('^move-[a-z0-9]+-[0-9]+-(source|target)$'))
    # A move would copy that PV's volume in place of the claim's.
    - message: a sidecar may not take the name of a move's source PV
      expression: request.operation != 'CREATE' || !object.metadata.name.matches('^move-[a-z0-9]+-[0-9]+-source$')
    # Such an affinity would make the other node the volume's owner.
    - message: a sidecar's PV may name no other node in its affinity
      expression: >-
        request.operation != 'CREATE' || object.spec.?nodeAffinity.required.nodeSelectorTerms.orValue([]).all(term,
        term.?matchFields.orValue([]).all(field, field.operator == 'In' && field.?values.orValue([]) == [variables.node]))
    - message: a sidecar may change or delete only its own node's PVs
      expression: variables.created || variables.routed || variables.everyNode
    - message: a sidecar may change only a PV's provisioner finalizer
      expression: >-
        request.operation != 'UPDATE' || (variables.changedMetadata.all(k, k == 'finalizers') &&
        variables.changedSpec.all(k, k == 'capacity' && false || k == 'volumeAttributesClassName' && false) &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'external-provisioner.volume.kubernetes.io/finalizer') ==
        oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'external-provisioner.volume.kubernetes.io/finalizer'))
    - message: a sidecar may not delete a bound PV
      expression: request.operation != 'DELETE' || oldObject.?status.phase.orValue('') != 'Bound'
---
# Source: csi-node-provisioner/templates/policy/capacity.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-capacity
spec:
  policyName: example-sidecar-capacity
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/claims.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-claims
spec:
  policyName: example-sidecar-claims
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-driver-volumes
spec:
  policyName: example-coordinator-driver-volumes
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-driver-claims
spec:
  policyName: example-coordinator-driver-claims
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-node-marks
spec:
  policyName: example-coordinator-node-marks
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-snapshot-marks
spec:
  policyName: example-coordinator-snapshot-marks
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/coordinator.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-pod-deletions
spec:
  policyName: example-coordinator-pod-deletions
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-idle-pods
spec:
  policyName: example-coordinator-idle-pods
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-budgets
spec:
  policyName: example-coordinator-budgets
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/drain.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-coordinator-webhook
spec:
  policyName: example-coordinator-webhook
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/keep-bound.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-keep-bound
spec:
  policyName: example-keep-bound
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/leases.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-leases
spec:
  policyName: example-sidecar-leases
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/nodes.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-nodes
spec:
  policyName: example-sidecar-nodes
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/replacements.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-replacements
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: example-sidecar-replacements
  validationActions: [Deny]
  paramRef:
    namespace: example-csi
    parameterNotFoundAction: Allow
    selector:
      matchLabels:
        csi-node-provisioner.io/driver: local.example.com
---
# Source: csi-node-provisioner/templates/policy/snapshots.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-snapshots
spec:
  policyName: example-sidecar-snapshots
  validationActions: [Deny]
---
# Source: csi-node-provisioner/templates/policy/volumes.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: example-sidecar-volumes
spec:
  policyName: example-sidecar-volumes
  validationActions: [Deny]
