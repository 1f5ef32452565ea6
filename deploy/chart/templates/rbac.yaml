{{- $namespace := .Release.Namespace }}
{{- $provisions := or .Values.pools.gke .Values.pools.clusterApi }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gresgate
  namespace: {{ $namespace }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gresgate-agent
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gresgate
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/status, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch{{ if or .Values.slurm $provisions }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [gresgate.io], resources: [gpupools], verbs: [get, list, watch]}
  - {apiGroups: [gresgate.io], resources: [gpunodes, nodepoolclaims], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [gresgate.io], resources: [gpupools/status, nodepoolclaims/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, create]}
  {{- if .Values.slurm }}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaimtemplates], verbs: [get]}
  {{- end }}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [update]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gresgate]
    verbs: [list, watch, patch]
  {{- if or .Values.slurm $provisions }}
  {{- range $group, $resources := include "gresgate.owners" . | fromJson }}
  - {apiGroups: [{{ quote $group }}], resources: {{ toJson $resources }}, verbs: [get]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gresgate-agent
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [gresgate.io], resources: [gpunodes], verbs: [list, watch]}
  - {apiGroups: [gresgate.io], resources: [gpunodes/status], verbs: [patch]}
---
# Bind this to those who may read the debug routes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gresgate-debug
rules:
  - {nonResourceURLs: [/debug/*], verbs: [get]}
---
# Bind this to those who may see every GPU, in `gresgate status` and on the page. It shows them no name that is not theirs to see.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gresgate-viewer
rules:
  - {apiGroups: [gresgate.io], resources: [statusreviews], verbs: [create]}
  - {nonResourceURLs: [/debug/, /debug/view, /debug/usage], verbs: [get]}
---
{{- range list
  (list "gresgate" "gresgate" "gresgate")
  (list "gresgate-agent" "gresgate-agent" "gresgate-agent")
  (list "gresgate-scheduler" "system:kube-scheduler" "gresgate")
  (list "gresgate-volume-scheduler" "system:volume-scheduler" "gresgate")
}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ index . 0 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ $namespace }}, name: {{ index . 2 }}}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gresgate
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Values.webhook.secret | default "gresgate-tls" | quote }}], verbs: [list, watch{{ if not .Values.webhook.secret }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gresgate-switches], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gresgate-history], verbs: [get, patch]}
  {{- if .Values.slurm }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gresgate], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [gresgate-last-good], verbs: [list, watch, patch]}
  {{- end }}
  {{- with include "gresgate.tokenSecret" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [list, watch]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gresgate, gresgate-scheduler]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gresgate
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gresgate}
subjects:
  - {kind: ServiceAccount, namespace: {{ $namespace }}, name: gresgate}
{{- with .Values.pools.clusterApi }}
{{- if not .kubeconfig }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gresgate-machines
  namespace: {{ quote .namespace }}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [get, list, create, delete]}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], resourceNames: [{{ quote .cluster }}], verbs: [get]}
  - {apiGroups: [controlplane.cluster.x-k8s.io], resources: ["*"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gresgate-machines
  namespace: {{ quote .namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gresgate-machines}
subjects:
  - {kind: ServiceAccount, namespace: {{ $namespace }}, name: gresgate}
{{- end }}
{{- end }}
