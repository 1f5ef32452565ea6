apiVersion: v1
kind: Pod
metadata:
  name: train
  namespace: research
  uid: 0b5c1f0e-6c1d-4a52-9d0a-3f1e7a9c2b44
  labels:
    gresgate.io/slurm-job: "4711"
    gresgate.io/brake: held
    gresgate.io/node-pool: gg-train-f6cc4e5f34f6
  annotations:
    gresgate.io/needs-job: "true"
    gresgate.io/needs-pool: "true"
    gresgate.io/slurm-node: gpu-7
    gresgate.io/slurm-ticket: '{"owner":"0b5c1f0e-6c1d-4a52-9d0a-3f1e7a9c2b44","user":"k8s-research","gang":"label/train","seat":1,"seats":2,"shape":{"cpus":4,"mebibytes":8192,"gres":[["gpu","h100",8]],"isolation":"User"},"v":1}'
    gresgate.io/slurm-run: '{"job":4711,"restarts":1,"node":"gpu07","v":1}'
    gresgate.io/slurm-setback: '{"count":2,"at":1798199000.5,"avoid":["gpu03"],"v":1}'
spec:
  schedulerName: gresgate
  schedulingGates: [{name: gresgate.io/admission}]
  resourceClaims: [{name: gresgate-mig, resourceClaimName: gresgate-mig-7f3a9c1e5b2d4068a1c3}]
  containers: [{name: main, image: trainer}]
status:
  conditions: [{type: gresgate.io/Admitted, status: "False", reason: SlurmPending, message: Job 4711 waits}]
