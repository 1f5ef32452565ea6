{{/* Reads values that the schema has let through in more than one spelling, as the service does. */}}

{{/* Gives "true" for a flag that is on, and otherwise nothing. */}}
{{- define "gresgate.on" -}}
{{- if regexMatch "^(?i:true|yes|on|1|t|y)$" (toString .) }}true{{ end }}
{{- end }}

{{/* Gives a list of namespaces in JSON. */}}
{{- define "gresgate.namespaces" -}}
{{- regexFindAll "[a-z0-9-]+" (toJson (. | default list)) -1 | default list | toJson }}
{{- end }}

{{/* Gives the seconds of a time limit, or 0 if there is none. */}}
{{- define "gresgate.seconds" -}}
{{- $text := toString . | lower | trim }}
{{- $units := list 60 1 }}
{{- if regexMatch "[a-z]" $text }}
  {{- $units = list }}
  {{- range regexFindAll "[0-9] *[dhms]" $text -1 }}
    {{- $units = append $units (get (dict "d" 86400 "h" 3600 "m" 60 "s" 1) (trunc -1 .)) }}
  {{- end }}
{{- else if contains "-" $text }}
  {{- $units = list 86400 3600 60 1 }}
{{- else if regexMatch ":.*:" $text }}
  {{- $units = list 3600 60 1 }}
{{- end }}
{{- $seconds := 0 }}
{{- range $position, $number := regexFindAll "[0-9]+" $text -1 }}
  {{- $seconds = add $seconds (mul (atoi $number) (index $units $position)) }}
{{- end }}
{{- $seconds }}
{{- end }}

{{/* Gives the name of the Secret that slurm.tokenFile or slurm.keyFile is mounted from, if it is. */}}
{{- define "gresgate.tokenSecret" -}}
{{- $file := or .Values.slurm.keyFile .Values.slurm.tokenFile "" | toString }}
{{- if eq (dir $file) "/etc/gresgate-slurm" }}{{ .Values.slurmSecret }}{{ end }}
{{- end }}

{{/* Gives, in JSON, the resources of each API group that own pods: rbac.owners and workloadKinds together.
The kinds that are named here are no default of rbac.owners, which `helm upgrade --reuse-values` would drop. */}}
{{- define "gresgate.owners" -}}
{{- $owners := deepCopy ((.Values.rbac).owners | default dict) }}
{{- $builtIn := list "mpijobs.kubeflow.org" "rayclusters.ray.io" "rayjobs.ray.io" "rayservices.ray.io"
  "podgroups.scheduling.k8s.io" "workloads.scheduling.k8s.io" "trainingruntimes.trainer.kubeflow.org" "trainjobs.trainer.kubeflow.org" }}
{{- range $name := concat $builtIn (keys (.Values.workloadKinds | default dict) | sortAlpha) }}
{{- $parts := splitn "." 2 $name }}
{{- if and (has $name $builtIn) (hasKey $owners $parts._1) (empty (get $owners $parts._1)) }}{{ continue }}{{ end }}
{{- $_ := set $owners $parts._1 (append (get $owners $parts._1 | default list) $parts._0 | uniq) }}
{{- end }}
{{- toJson $owners }}
{{- end }}
