# GKE, and any cluster that limits the critical priority classes, admits them only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gresgate-critical-pods
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
