{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- /* OpenShift's default constraint allows neither the service's fixed user nor the agent's privileges. */}}
{{- $constraints := dict "gresgate" "nonroot-v2" }}
{{- if not .Values.webhook.url }}{{ $_ := set $constraints "gresgate-uninstall" "nonroot-v2" }}{{ end }}
{{- if .Values.agent.enabled }}{{ $_ := set $constraints "gresgate-agent" "privileged" }}{{ end }}
{{- range $account, $constraint := $constraints }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $account }}-scc
  namespace: {{ $.Release.Namespace }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ $constraint }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}-scc
  namespace: {{ $.Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $account }}-scc}
subjects:
  - {kind: ServiceAccount, namespace: {{ $.Release.Namespace }}, name: {{ $account }}}
{{- end }}
{{- end }}
