{{/* The webhooks that record who made a workload, and keep people from changing what runs as another. */}}

{{/* Gives, in JSON, the tenants that have users. Takes the tenants and a flag that each must have too, or "". */}}
{{- define "gresgate.people.namespaces" -}}
{{- $namespaces := list }}
{{- range $namespace, $tenant := .tenants }}
{{- if and $tenant.users (or (not $.flag) (include "gresgate.on" (get $tenant $.flag))) }}
{{- $namespaces = append $namespaces $namespace }}
{{- end }}
{{- end }}
{{- toJson $namespaces }}
{{- end }}

{{/* Gives a CEL list of the object's pod templates, which is empty for a kind that is not known here. */}}
{{- define "gresgate.people.templates" -}}
([object.?spec.?template, object.?spec.?jobTemplate.?spec.?template, object.?data.?spec.?template,
  object.?spec.?leaderWorkerTemplate.?leaderTemplate, object.?spec.?leaderWorkerTemplate.?workerTemplate]
  + object.?spec.?replicatedJobs.orValue([]).map(job, job.?template.?spec.?template)
  + object.?spec.?pytorchReplicaSpecs.orValue({}).map(role, object.spec.pytorchReplicaSpecs[role].?template)
).filter(template, template.?spec.?containers.hasValue()).map(template, template.value())
{{- end }}

{{/* Takes the CEL of two maps, and says whether they differ in a setting of the Slurm job. */}}
{{- define "gresgate.people.settingsDiffer" -}}
[[object.metadata.?{{ . }}.orValue({}), oldObject.metadata.?{{ . }}.orValue({})]].exists(pair, pair.exists(side,
  side.exists(key, key.matches('^(slurm[.]gresgate[.]io|slurmjob[.]slinky[.]slurm[.]net)/') && pair[0][?key] != pair[1][?key])))
{{- end }}

{{- define "gresgate.people.webhook" -}}
- name: {{ .name }}.gresgate.io
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: {{ if include "gresgate.on" .Values.observeOnly }}Ignore{{ else }}Fail{{ end }}
  reinvocationPolicy: IfNeeded
  clientConfig:
    {{- with .Values.webhook.url }}
    url: {{ printf "%s/%s" . $.name | quote }}
    {{- else }}
    service: {namespace: {{ .Release.Namespace }}, name: gresgate, path: /mutate/{{ .name }}}
    {{- end }}
{{- end }}

{{- define "gresgate.people.webhooks" -}}
{{- end }}
