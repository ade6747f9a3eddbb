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
    variables.containers.all(c, c.image == '{{ include "cnp.moverImage" . }}' && !has(c.command) && !has(c.lifecycle) &&
    !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe))
- message: a mover may mount only its own move's claims and key
  expression: >-
    object.spec.?volumes.orValue([]).all(v, v.?secret.secretName.orValue('') == variables.move ||
    v.?persistentVolumeClaim.claimName.orValue('').startsWith(variables.move + '-')) &&
    variables.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, e.?valueFrom.fieldRef.hasValue()))
- message: a mover may have no access to its node
  expression: >-
    !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
    variables.containers.all(c, !c.?securityContext.privileged.orValue(false) &&
    c.?securityContext.capabilities.add.orValue([]).all(a, a in ['CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'MKNOD', 'SETFCAP']))
{{- end }}

{{- define "cnp.moved-volumes.variables" }}
- name: pv
  expression: "request.operation == 'CREATE' ? object : oldObject"
{{- end }}

{{- define "cnp.moved-volumes.validations" }}
- message: the coordinator may write only CSI PVs of its driver
  expression: variables.pv.spec.?csi.driver.orValue('') == '{{ .Values.driver.name }}'
{{- end }}

{{- define "cnp.move-keys.variables" }}
- name: secret
  expression: "request.operation == 'CREATE' ? object : oldObject"
{{- end }}

{{- define "cnp.move-keys.validations" }}
- message: the coordinator may write only the keys of moves
  expression: variables.secret.metadata.name.startsWith('move-') && variables.secret.?type.orValue('Opaque') == 'Opaque'
{{- end }}

{{- if .Values.move.enabled }}
{{- $coordinator := dict "root" . "component" "coordinator" "group" "" }}
{{- include "cnp.policy" (merge (dict "name" "movers" "resource" "pods" "operations" "CREATE") $coordinator) }}
---
{{ include "cnp.policy" (merge (dict "name" "move-keys" "resource" "secrets" "operations" "CREATE, DELETE") $coordinator) }}
---
{{ include "cnp.policy" (merge (dict "name" "moved-volumes" "resource" "persistentvolumes" "operations" "CREATE, UPDATE, DELETE") $coordinator) }}
{{- end }}
