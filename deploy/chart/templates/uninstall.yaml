{{- define "gresgate.beforeDelete" -}}
name: gresgate-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- /* With webhook.url the service runs outside the cluster, where `gresgate uninstall` is run by hand. */}}
{{- if not .Values.webhook.url }}
{{- /* `helm upgrade --reuse-values` may bring values that are older than this key. */}}
{{- $endPods := dig "endPods" true (.Values.uninstall | default dict) }}
# Before helm removes the service, this has it give back all that it holds. If that fails, helm removes nothing.
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "gresgate.beforeDelete" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: gresgate-uninstall
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: uninstall
          image: {{ quote .Values.image }}
          command: [gresgate, uninstall, --namespace={{ .Release.Namespace }}{{ if $endPods }}, --end-pods{{ end }}]
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "gresgate.beforeDelete" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gresgate.beforeDelete" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list{{ if $endPods }}, delete{{ end }}]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gresgate-switches], verbs: [get, patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingadmissionpolicybindings]
    resourceNames: [gresgate, gresgate-keep-off-slurm]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gresgate.beforeDelete" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gresgate-uninstall}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: gresgate-uninstall}
{{- end }}
