apiVersion: gresgate.io/v1alpha1
kind: GpuNode
metadata: {name: stored}
spec:
  pool: stored
  carve: true
  inSlurm: false
  leaving: true
  allocations:
    - gpu: GPU-5d1c0a52-8e0b-4a7e-b1f3-9c2d6e4f7a10
      profile: 3g.40gb
      start: 4
      size: 4
      pod: {namespace: research, name: train, uid: 0b5c1f0e-6c1d-4a52-9d0a-3f1e7a9c2b44}
      containers: [prepare, main]
      claim: gresgate-mig-7f3a9c1e5b2d4068a1c3
      attempt: 9c1e5b2d4068
  reservation:
    pod: {namespace: research, name: large, uid: 6e2f9b71-0d44-4c8b-a6f5-1b7c3d9e8a20}
    priority: 100
    gpus: [GPU-5d1c0a52-8e0b-4a7e-b1f3-9c2d6e4f7a10]
status:
  bootId: 2c9d7e14-5a3b-4f60-8e21-d4b6a0c8f395
  problem: NVIDIA's device plugin runs on this node
  surveyed: true
  models:
    - name: NVIDIA H100 80GB HBM3
      profiles:
        - {name: 3g.40gb, size: 4, starts: [0, 4], limit: 2}
        - {name: 1g.10gb.me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, media: 1}
  gpus:
    - {uuid: GPU-5d1c0a52-8e0b-4a7e-b1f3-9c2d6e4f7a10, index: 0, model: NVIDIA H100 80GB HBM3, state: Lost, problem: GPU is lost}
  slices:
    - gpu: GPU-5d1c0a52-8e0b-4a7e-b1f3-9c2d6e4f7a10
      profile: 3g.40gb
      start: 4
      size: 4
      podUid: 0b5c1f0e-6c1d-4a52-9d0a-3f1e7a9c2b44
      prepared: true
      problem: it is in use
  faults:
    - {podUid: 0b5c1f0e-6c1d-4a52-9d0a-3f1e7a9c2b44, message: its GPU is lost, fatal: true}
---
apiVersion: gresgate.io/v1alpha1
kind: GpuPool
metadata: {name: stored}
spec:
  mig: Dynamic
  nodeSelector:
    matchLabels: {team: research}
    matchExpressions: [{key: rack, operator: In, values: [a, b]}]
  provision:
    provider: GKE
    namespaces: [research]
    maxNodes: 8
    maxNodesPerNamespace: 4
    labels: {team: research}
    taints: [{key: team, effect: NoSchedule, value: research}]
    secureBoot: false
    paused: true
    machines:
      - type: a3-highgpu-8g
        accelerator: nvidia-h100-80gb
        gpus: 8
        spot: Allowed
        reservations: [shared/h100]
        zone: us-central1-a
        placementPolicy: close
        labels: {rack: a}
      - {accelerator: tpu-v6e-slice, topologies: [2x4]}
status:
  nodes: 1
  gpus: 8
  freeSlices: 15
  free: {3g.40gb: 15}
  problem: GpuPool older has node stored
  machines:
    a3-highgpu-8g/nvidia-h100-80gb:
      name: NVIDIA H100 80GB HBM3
      profiles: [{name: 3g.40gb, size: 4, starts: [0, 4], limit: 2}]
---
apiVersion: gresgate.io/v1alpha1
kind: NodePoolClaim
metadata: {name: gg-train-f6cc4e5f34f6}
spec:
  provider: GKE
  gpuPool: stored
  namespace: research
  owner: {apiVersion: batch/v1, kind: Job, name: train, uid: 8a41c6d2-73e9-4b05-9f18-e2c05d7b6a93, controller: true}
  shapes:
    - &shape
      devices: TPU
      machineType: ct6e-standard-4t
      accelerator: tpu-v6e-slice
      perNode: 4
      nodes: 2
      topology: 2x4
      multiHost: true
      spot: true
      reservation: shared/v6e
      zone: us-central1-a
      labels: {team: research}
      taints: [{key: team, effect: NoSchedule, value: research}]
      placementPolicy: close
      secureBoot: false
status:
  phase: Deleting
  since: 1798200000.5
  reason: PoolDrifted
  message: spot true -> false
  launched: *shape
  hash: 1-5b0b93d5532b67f04b94
  operation: operation-1798199000000-4f2a
  failures: 1
  replacing: true
  unneededSince: 1798199900.25
