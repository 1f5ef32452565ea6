{{/* Takes the CEL variable of a pod, and says whether that pod names one of our scheduler's profiles. */}}
{{- define "gresgate.schedules" -}}
{{ . }}.spec.?schedulerName.orValue('') in ['gresgate', 'gresgate-whole-gpus']
{{- end }}
