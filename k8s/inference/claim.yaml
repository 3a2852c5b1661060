# Give your cluster's own Node labels here. See docs/gangs.md.
apiVersion: phalanx.dev/v1alpha1
kind: TopologyPolicy
metadata:
  name: one-rack
spec:
  levels: [example.com/block, example.com/rack]
  alignment: example.com/rack
---
apiVersion: phalanx.dev/v1alpha1
kind: GangClaim
metadata:
  name: serve
spec:
  leaderWorkerSet: serve
  policy: one-rack
