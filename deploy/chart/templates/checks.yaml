{{- /* The rules of the service's configuration that compare values, which values.schema.json cannot do. */}}

{{- $unlimited := 4294967295 }}
{{- range $namespace, $tenant := .Values.slurm.tenants }}
  {{- if has $namespace (include "gresgate.namespaces" $.Values.wholeGpuNamespaces | fromJsonArray) }}
    {{- fail (printf "wholeGpuNamespaces names a Slurm tenant, %s; remove it there, and give the tenant wholeGpus: Agent" $namespace) }}
  {{- end }}
  {{- $minutes := dict }}
  {{- range $key := list "timeLimit" "maxTimeLimit" }}
    {{- $seconds := include "gresgate.seconds" (get $tenant $key) | int64 }}
    {{- if ge $seconds (mul (sub $unlimited 1) 60) }}
      {{- fail (printf "slurm.tenants.%s.%s is more than Slurm can count; write UNLIMITED" $namespace $key) }}
    {{- end }}
    {{- $_ := set $minutes $key (div (add $seconds 59) 60 | default $unlimited) }}
  {{- end }}
  {{- if and (not (kindIs "invalid" $tenant.timeLimit)) (gt $minutes.timeLimit $minutes.maxTimeLimit) }}
    {{- fail (printf "slurm.tenants.%s: timeLimit is longer than maxTimeLimit; shorten the one or lengthen the other" $namespace) }}
  {{- end }}
  {{- range $class, $mapping := $tenant.priorityClasses }}
    {{- range $key, $list := dict "partition" "partitions" "qos" "qos" }}
      {{- $name := index $mapping $key }}
      {{- if and (hasKey $tenant $list) (not (kindIs "invalid" $name)) }}
        {{- if not (has (toString $name) (regexSplit " *, *" (trim (join "," (get $tenant $list))) -1)) }}
          {{- fail (printf "slurm.tenants.%s: priorityClasses names a partition or a QOS that the tenant may not use; add %v to %s" $namespace $name $list) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if ge (include "gresgate.seconds" (.Values.slurm.loans).timeLimit | int64) (mul (sub $unlimited 1) 60) }}
  {{- fail "slurm.loans.timeLimit is more than Slurm can count; write UNLIMITED" }}
{{- end }}

{{- $lives := dict "overlapSeconds" 600.0 "certificateSeconds" 7776000.0 "authoritySeconds" 315360000.0 }}
{{- range $key, $seconds := .Values.webhook.rotation }}
  {{- $_ := set $lives $key (toString $seconds | trim | replace "_" "" | float64) }}
{{- end }}
{{- if or (gt (mulf 4 $lives.overlapSeconds) $lives.certificateSeconds) (gt $lives.certificateSeconds $lives.authoritySeconds) (gt $lives.authoritySeconds 3153600000.0) }}
  {{- fail "webhook.rotation: certificateSeconds must lie between four overlaps and authoritySeconds, at most a century" }}
{{- end }}
