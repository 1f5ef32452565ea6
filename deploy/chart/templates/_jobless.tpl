{{/* What the webhook and the policy that keep GPU pods without a job off Slurm's nodes have in common. */}}

{{- define "gresgate.jobless.namespaces" -}}
{{- $exempt := hasKey .Values.slurm "exemptNamespaces" | ternary .Values.slurm.exemptNamespaces "kube-system" }}
{{- $exempt = include "gresgate.namespaces" $exempt | fromJsonArray }}
{{- if $exempt -}}
{matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $exempt }}}]}
{{- else -}}
{}
{{- end }}
{{- end }}

{{/* Takes a regular expression for the resource names. A device's request must equal its limit. */}}
{{- define "gresgate.jobless.asks" -}}
(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
  c.?resources.?limits.orValue({}).exists(name,
    name.matches('{{ . }}') && string(c.resources.limits[name]) != '0'))
{{- end }}

{{- define "gresgate.jobless.conditions" -}}
- name: asks-for-a-gpu
  expression: >-
    {{- include "gresgate.jobless.asks" "^(nvidia[.]com/(gpu$|gpu[.]shared$|mig-)|amd[.]com/gpu$)" | nindent 4 }}
{{ include "gresgate.jobless.hasNoJob" . }}
{{- end }}

{{- define "gresgate.jobless.hasNoJob" -}}
# Only the webhook can give a pod our scheduler, which by itself keeps the agent's devices off Slurm's nodes.
- name: has-no-job
  expression: >-
    !({{ include "gresgate.schedules" "object" }})
    || !('gresgate.io/needs-job' in object.metadata.?annotations.orValue({})
      || object.spec.?resourceClaims.orValue([]).exists(claim, claim.name == 'gresgate-mig'))
- name: not-a-mirror-pod
  expression: >-
    !('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({})
      && 'system:nodes' in request.userInfo.?groups.orValue([]))
{{- end }}

{{/* Says whether the pod asks another DRA driver for devices. Only the webhook can find out which. */}}
{{- define "gresgate.jobless.claims" -}}
(object.spec.?resourceClaims.orValue([]).exists(claim, claim.name != 'gresgate-mig')
  || {{ include "gresgate.jobless.asks" "^deviceclass[.]resource[.]kubernetes[.]io/" | indent 2 | trim }})
{{- end }}
