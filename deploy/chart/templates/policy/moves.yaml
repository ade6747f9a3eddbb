{{- include "cnp.values" . -}}
{{/* The rights to create pods in a privileged namespace, and to create PVs, would each give the coordinator every node. */}}

{{- define "cnp.movers.variables" }}
- name: containers
  expression: object.spec.containers + object.spec.?initContainers.orValue([])
- name: move
  expression: object.metadata.?labels[?'status.csi-node-provisioner.io/moved-by'].orValue('')
{{- end }}

{{- define "cnp.movers.validations" }}
- message: the coordinator may create only mover pods
  expression: >-
    variables.move.startsWith('move-') && object.spec.?serviceAccountName.orValue('') == '{{ include "cnp.name" (list . "mover") }}' &&
    variables.containers.all(c, c.image == '{{ include "cnp.moverImage" . }}' && c.?command.orValue([]) == ['/mover'] && !has(c.lifecycle) &&
    !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe))
- message: a mover may mount only its own move's claims and key
  expression: >-
    object.spec.?volumes.orValue([]).all(v, v.?persistentVolumeClaim.claimName.orValue('').startsWith(variables.move + '-') ||
    (has(v.projected) && v.projected.sources.all(s, s.?secret.name.orValue('') == variables.move ||
    s.?configMap.name.orValue('') == variables.move + '-salt' || has(s.downwardAPI)))) &&
    variables.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, e.?valueFrom.fieldRef.hasValue()))
# A volume over /mover would replace the program.
- message: a mover may mount only at /data and /control
  expression: >-
    variables.containers.all(c, c.?volumeMounts.orValue([]).all(m, m.mountPath in ['/data', '/control']) &&
    c.?volumeDevices.orValue([]).all(d, d.devicePath == '/data') && c.?securityContext.readOnlyRootFilesystem.orValue(false) &&
    c.?terminationMessagePath.orValue('/dev/termination-log') == '/dev/termination-log')
- message: a mover may have no access to its node
  expression: >-
    !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
    !has(object.spec.resourceClaims) && !object.spec.?securityContext.sysctls.hasValue() &&
    variables.containers.all(c, !has(c.ports) && !c.?securityContext.privileged.orValue(false) &&
    c.?securityContext.capabilities.add.orValue([]).all(a, a in ['CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'MKNOD', 'SETFCAP', 'SYS_ADMIN']))
- message: a mover must keep the container runtime's confinement
  expression: >-
    object.spec.?securityContext.appArmorProfile.type.orValue('RuntimeDefault') == 'RuntimeDefault' &&
    object.metadata.?annotations.orValue({}).all(k, !k.startsWith('container.apparmor.security.beta.kubernetes.io/') ||
    object.metadata.annotations[k] == 'runtime/default') &&
    variables.containers.all(c, c.?securityContext.capabilities.drop.orValue([]) == ['ALL'] &&
    !c.?securityContext.allowPrivilegeEscalation.orValue(true) &&
    c.?securityContext.procMount.orValue('Default') == 'Default' &&
    c.?securityContext.seccompProfile.type.orValue('') == 'RuntimeDefault' &&
    c.?securityContext.appArmorProfile.type.orValue('RuntimeDefault') == 'RuntimeDefault')
{{- end }}

{{- define "cnp.mover-orders.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.annotations") }}
{{- end }}

{{- define "cnp.mover-orders.validations" }}
- message: the coordinator may change only the order of a mover
  expression: >-
    oldObject.metadata.?labels[?'status.csi-node-provisioner.io/moved-by'].hasValue() && object.spec == oldObject.spec &&
    variables.changedMetadata.all(k, k == 'annotations') && variables.changedAnnotations.all(k, k == 'status.csi-node-provisioner.io/order')
{{- end }}

{{- define "cnp.move-objects.variables" }}
{{- include "cnp.subject" . }}
{{- end }}

{{- define "cnp.move-objects.validations" }}
- message: the coordinator may write only the keys of moves, and their records
  expression: variables.subject.metadata.name.startsWith('move-') && dyn(variables.subject).?type.orValue('Opaque') == 'Opaque'
{{- end }}

{{- define "cnp.staging.variables" }}
- name: move
  expression: object.metadata.?labels[?'status.csi-node-provisioner.io/moved-by'].orValue('')
{{- end }}

{{- define "cnp.staging.validations" }}
- message: the coordinator may create only staging claims, for a new volume or for a move's source PV
  expression: >-
    variables.move.startsWith('move-') && object.metadata.name.startsWith(variables.move + '-') &&
    object.spec.?volumeName.orValue(object.metadata.name) == object.metadata.name &&
    !has(object.spec.selector) && !has(object.spec.dataSource) && !has(object.spec.dataSourceRef)
{{- end }}

{{- define "cnp.claim-status.variables" }}
{{- include "cnp.changed" (list "metadata" "status") }}
{{- include "cnp.ourClaim" . }}
{{- end }}

{{- define "cnp.claim-status.validations" }}
- message: the coordinator may change only the attributes class and the capacity in the status of its driver's claims
  expression: >-
    variables.ourDriver && size(variables.changedMetadata) == 0 &&
    variables.changedStatus.all(k, k in ['currentVolumeAttributesClassName', 'capacity'])
{{- end }}

{{- define "cnp.evictions.variables" }}
- name: manager
  expression: object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('')
{{- end }}

{{- define "cnp.evictions.validations" }}
- message: the coordinator must label its evictions
  expression: variables.manager == 'csi-node-provisioner'
- message: the coordinator may not shorten a pod's grace period
  expression: "!object.?deleteOptions.gracePeriodSeconds.hasValue()"
{{- end }}

{{/*
An Eviction shows nothing of its pod, so the namespace's pods are the parameters.
The API server goes through them all, and the label spares everyone else's evictions that cost.
*/}}
{{- define "cnp.evicted-pods.variables" }}
- name: controlled
  expression: params.metadata.?ownerReferences.orValue([]).exists(o, o.?controller.orValue(false))
- name: hasClaim
  expression: params.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
{{- end }}

{{- define "cnp.evicted-pods.validations" }}
- message: the coordinator may evict only pods that have a claim and a controller
  expression: params.metadata.name != request.name || (variables.controlled && variables.hasClaim)
{{- end }}

{{- if include "cnp.endsMoves" . }}
{{- $coordinator := dict "root" . "component" "coordinator" "group" "" }}
{{- $notIdle := ternary (print "!" (include "cnp.isIdle" .)) "" .Values.drain.enabled }}
{{- include "cnp.policy" (merge (dict "name" "movers" "resource" "pods" "operations" "CREATE" "condition" $notIdle) $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "mover-orders" "resource" "pods" "operations" "UPDATE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "move-objects" "resource" "secrets, configmaps" "operations" "CREATE, UPDATE, DELETE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "staging" "resource" "persistentvolumeclaims" "operations" "CREATE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "claim-status" "resource" "persistentvolumeclaims/status" "operations" "UPDATE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "evictions" "resource" "pods/eviction" "operations" "CREATE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "evicted-pods" "resource" "pods/eviction" "operations" "CREATE"
      "labels" (dict "app.kubernetes.io/managed-by" "csi-node-provisioner") "paramKind" "Pod" "paramRef" (dict "selector" dict)) $coordinator) }}
{{- end }}
