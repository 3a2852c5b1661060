apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topologypolicies.phalanx.dev
spec:
  group: phalanx.dev
  scope: Cluster
  names: {kind: TopologyPolicy, plural: topologypolicies, singular: topologypolicy}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Levels, type: string, jsonPath: .spec.levels}
        - {name: Alignment, type: string, jsonPath: .spec.alignment}
        - {name: Spares, type: string, jsonPath: .spec.spares, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The cluster's tree, and how the gangs that name this policy are placed on it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [levels]
              x-kubernetes-validations:
                - {rule: "!has(self.alignment) || self.alignment in self.levels", message: alignment must be one of levels}
                - rule: "!has(self.spares) || self.spares.all(each, each.level in self.levels)"
                  message: the level of each of spares must be one of levels
              properties:
                levels:
                  description: Node labels, widest domain first. A Node that lacks one is not used.
                  type: array
                  minItems: 1
                  maxItems: 16
                  x-kubernetes-list-type: atomic
                  x-kubernetes-validations:
                    - {rule: "self.all(a, self.exists_one(b, a == b))", message: a level is given twice}
                    - {rule: "!('kubernetes.io/hostname' in self)", message: a node is not a level}
                  items:
                    type: string
                    maxLength: 317
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                alignment:
                  description: A level. A gang, its spares and its replacements stay within one domain of it.
                  type: string
                  maxLength: 317
                spares:
                  description: Free nodes that each domain of a level keeps from new gangs, for replacements.
                  type: array
                  maxItems: 16
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [level]
                  items:
                    type: object
                    required: [level, nodes]
                    properties:
                      level: {type: string, maxLength: 317}
                      nodes: {type: integer, minimum: 0, maximum: 4096}
