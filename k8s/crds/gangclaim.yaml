apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gangclaims.phalanx.dev
spec:
  group: phalanx.dev
  scope: Namespaced
  names: {kind: GangClaim, plural: gangclaims, singular: gangclaim, shortNames: [gang, gangs]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Pods, type: string, jsonPath: .status.pods}
        - {name: Span, type: string, jsonPath: .status.span}
        - {name: Job, type: string, jsonPath: .status.job.phase}
        - {name: Epoch, type: integer, jsonPath: .status.job.epoch}
        - {name: Sealed, type: integer, jsonPath: .status.job.sealedStep}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Policy, type: string, jsonPath: .spec.policy, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Admitted")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: Asks for a node for each of nodes.max + spares pods, or of a group, all at once or not at all.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 63}  # pods name it in a label
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.nodes) != has(self.leaderWorkerSet)
                  message: give either nodes or leaderWorkerSet, whose pods tell each group's size
                - rule: "!has(self.leaderWorkerSet) || (self.spares == 0 && !has(self.jobId))"
                  message: a LeaderWorkerSet has no spare pods and no jobId; a TopologyPolicy's spares keep Nodes for it
              properties:
                leaderWorkerSet:
                  description: The name of a LeaderWorkerSet in this namespace, each of whose groups is a gang.
                  type: string
                  minLength: 1
                  maxLength: 63
                nodes:
                  description: As --nnodes. The templates are the sizes between at which tp and pp divide the ranks.
                  type: object
                  required: [min, max]
                  properties:
                    min: {type: integer, minimum: 1, maximum: 4096}
                    max: {type: integer, minimum: 1, maximum: 4096}
                  x-kubernetes-validations:
                    - {rule: self.min <= self.max, message: min must not be above max}
                spares:
                  description: Pods beyond nodes.max, which wait as hot spares.
                  type: integer
                  minimum: 0
                  maximum: 1024
                  default: 0
                workersPerNode: {description: As --nproc-per-node., type: integer, minimum: 1, maximum: 1024, default: 1}
                tp: {description: As --tp., type: integer, minimum: 1, maximum: 65536, default: 1}
                pp: {description: As --pp., type: integer, minimum: 1, maximum: 65536, default: 1}
                policy: {description: The name of a TopologyPolicy., type: string, minLength: 1, maxLength: 253}
                jobId:
                  description: The job's --rdzv-id, if that does not follow from its JobSet.
                  type: string
                  minLength: 1
                  maxLength: 253
                bindTimeoutSeconds:
                  description: For how long a pinned pod may be unschedulable before it is evicted.
                  type: integer
                  minimum: 1
                  maximum: 86400
                  default: 120
                createTimeoutSeconds:
                  description: For how long a bound pod may be in ContainerCreating, pulls included, before it is evicted.
                  type: integer
                  minimum: 1
                  maximum: 86400
                  default: 1800
            status:
              type: object
              properties:
                phase:
                  type: string
                  enum: [Invalid, Impossible, Gathering, Queued, Binding, Placed, Degraded, Ended]
                pods: {description: "Those that are bound, of those that are wanted.", type: string}
                span: {description: The narrowest domain that holds all of its nodes., type: string}
                job:
                  description: From the job's records in etcd.
                  type: object
                  properties:
                    id: {type: string}
                    phase: {type: string}
                    epoch: {type: integer}
                    sealedEpoch: {type: integer}
                    sealedStep: {type: integer}
                    launch: {type: string}
                    exitCode: {type: integer}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer}
