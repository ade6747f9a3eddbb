---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: volumemoves.csi-node-provisioner.io
spec:
  group: csi-node-provisioner.io
  names:
    kind: VolumeMove
    listKind: VolumeMoveList
    plural: volumemoves
    singular: volumemove
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.namespace
      name: Claim-Namespace
      type: string
    - jsonPath: .spec.claims[0]
      name: Claim
      type: string
    - jsonPath: .status.from
      name: From
      type: string
    - jsonPath: .status.to
      name: To
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.progress.summary
      name: Progress
      type: string
    - jsonPath: .status.expectedDowntime
      name: Expected
      priority: 1
      type: string
    - jsonPath: .status.downtime
      name: Downtime
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          A VolumeMove takes the volumes of some claims to another node, with their data.
          It belongs in the coordinator's namespace.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: A VolumeMoveSpec says what is to be moved.
            properties:
              cancel:
                description: Cancel undoes the move, unless it has been committed.
                type: boolean
              claims:
                description: Claims end on one node. The others that must share their
                  node go along.
                items:
                  maxLength: 512
                  type: string
                maxItems: 32
                minItems: 1
                type: array
                x-kubernetes-list-type: atomic
                x-kubernetes-validations:
                - message: only cancel can be changed
                  rule: self == oldSelf
              from:
                description: From, if set, is the node to leave. The move is done
                  if the claims have left it by the time of its turn.
                maxLength: 512
                type: string
                x-kubernetes-validations:
                - message: only cancel can be changed
                  rule: self == oldSelf
              namespace:
                description: Namespace is that of the claims.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: only cancel can be changed
                  rule: self == oldSelf
              reason:
                description: Reason says why. Moves for a Drain start before all others.
                maxLength: 256
                type: string
                x-kubernetes-validations:
                - message: only cancel can be changed
                  rule: self == oldSelf
              to:
                description: To is the node to move to. By default it is the suitable
                  node with the most free space.
                maxLength: 512
                type: string
                x-kubernetes-validations:
                - message: only cancel can be changed
                  rule: self == oldSelf
            required:
            - claims
            - namespace
            type: object
            x-kubernetes-validations:
            - message: only cancel can be changed
              rule: has(self.from) == has(oldSelf.from) && has(self.to) == has(oldSelf.to)
                && has(self.reason) == has(oldSelf.reason)
          status:
            description: A VolumeMoveStatus is all the state of a move.
            properties:
              actor:
                description: Actor is who must act for the move to go on.
                type: string
              advancedAt:
                description: AdvancedAt is when the move last made progress.
                format: date-time
                type: string
              completedAt:
                description: CompletedAt is when the move ended. It is deleted a day
                  later.
                format: date-time
                type: string
              conditions:
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              deadline:
                description: Deadline is when the move gives up waiting. One that
                  is under way has either a deadline or an actor.
                format: date-time
                type: string
              downtime:
                description: Downtime is the time from the eviction until the pods
                  were Ready on the new node.
                type: string
              driver:
                description: Driver is the CSI driver whose coordinator has taken
                  the move up.
                type: string
              evictedAt:
                description: EvictedAt is when the first pod was evicted.
                format: date-time
                type: string
              expectedDowntime:
                description: ExpectedDowntime is what the last pass should add to
                  a restart of the pods, once a live pass has measured that.
                type: string
              from:
                type: string
              lastPass:
                description: LastPass is how long the last pass took.
                type: string
              message:
                description: Message says what the move waits for, or why it ended
                  as it did.
                type: string
              needsNode:
                description: NeedsNode says that the move has not begun because no
                  node suits.
                type: boolean
              phase:
                description: A Phase says how far a move has come. Objects and annotations
                  hold it, so no value may change.
                type: string
              pod:
                description: Pod is set along with Actor, if deleting that pod would
                  let the move go on.
                type: string
              progress:
                description: Progress is that of the present pass.
                properties:
                  bytes:
                    format: int64
                    type: integer
                  bytesPerSecond:
                    format: int64
                    type: integer
                  summary:
                    type: string
                  totalBytes:
                    format: int64
                    type: integer
                  work:
                    description: Work changes for as long as the movers do anything,
                      even if no byte arrives.
                    format: int64
                    type: integer
                type: object
              setbacks:
                description: Setbacks are what the earlier tries ran into.
                items:
                  description: A Setback is a try that was undone, and made again.
                  properties:
                    dataBytes:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: DataBytes is what the claims' volumes were found
                        to hold, by claim.
                      type: object
                    message:
                      type: string
                    node:
                      type: string
                  required:
                  - message
                  - node
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              to:
                type: string
              try:
                description: Try is the coordinator's record of the present try.
                properties:
                  attempt:
                    description: Attempt numbers the pairs of movers, so that no mover
                      of an earlier one can pass for this one's.
                    type: integer
                  failures:
                    description: Failures counts the attempts that failed.
                    type: integer
                  fenced:
                    description: Fenced says that the claims' PVs may have been replaced.
                    type: boolean
                  inUse:
                    description: InUse says that a pod has been seen to have one of
                      the old volumes.
                    type: boolean
                  lastFailure:
                    description: LastFailure is why the latest of them did.
                    type: string
                  lastPassAt:
                    description: LastPassAt is when the last pass began.
                    format: date-time
                    type: string
                  name:
                    description: Name starts the names of all that the try creates,
                      and marks its PVs.
                    type: string
                  outcome:
                    description: Outcome is the phase that the try ends in. Queued
                      has it made again.
                    type: string
                  volumes:
                    items:
                      description: A Volume is one claim's part in a try.
                      properties:
                        block:
                          type: boolean
                        bytes:
                          description: Bytes is the size that the new volume is asked
                            for with.
                          format: int64
                          type: integer
                        claim:
                          description: ObjectReference contains enough information
                            to let you inspect or modify the referred object.
                          properties:
                            apiVersion:
                              description: API version of the referent.
                              type: string
                            fieldPath:
                              description: |-
                                If referring to a piece of an object instead of an entire object, this string
                                should contain a valid JSON/Go field access statement, such as desiredState.manifest.containers[2].
                                For example, if the object reference is to a container within a pod, this would take on a value like:
                                "spec.containers{name}" (where "name" refers to the name of the container that triggered
                                the event) or if no container name is specified "spec.containers[2]" (container with
                                index 2 in this pod). This syntax is chosen only to have some well-defined way of
                                referencing a part of an object.
                              type: string
                            kind:
                              description: |-
                                Kind of the referent.
                                More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
                              type: string
                            name:
                              description: |-
                                Name of the referent.
                                More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names
                              type: string
                            namespace:
                              description: |-
                                Namespace of the referent.
                                More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/namespaces/
                              type: string
                            resourceVersion:
                              description: |-
                                Specific resourceVersion to which this reference is made, if any.
                                More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#concurrency-control-and-consistency
                              type: string
                            uid:
                              description: |-
                                UID of the referent.
                                More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#uids
                              type: string
                          type: object
                          x-kubernetes-map-type: atomic
                        dataBytes:
                          description: DataBytes is what the volume was found to hold,
                            if that was more than Room.
                          format: int64
                          type: integer
                        from:
                          type: string
                        next:
                          description: Next is the claim's PV for the new volume,
                            from the commit on.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        onePass:
                          description: OnePass volumes are not copied while the workload
                            runs.
                          type: boolean
                        original:
                          description: Original is the claim's PV for the old volume.
                            A clone or restore that is moved before it binds has none.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        retain:
                          description: Retain is the policy of a claim that has no
                            PV yet.
                          type: boolean
                        room:
                          description: Room is the most data that the target has space
                            for, or zero if that is not known.
                          format: int64
                          type: integer
                        target:
                          description: Target names the new volume's own PV, once
                            that is bound.
                          type: string
                      required:
                      - claim
                      - from
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  why:
                    description: Why is the message that it ends with.
                    type: string
                required:
                - name
                - volumes
                type: object
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
