{{- $names := list (printf "gresgate.%s.svc" .Release.Namespace) }}
{{- with .Values.webhook.url }}{{ $names = list (urlParse .).hostname }}{{ end }}
{{- $stored := dig "metadata" "annotations" "gresgate.io/installation" "" (lookup "v1" "ConfigMap" .Release.Namespace "gresgate") }}
{{- if and $stored (ne $stored .Values.installation) }}
{{- fail (printf "installation is %q and must stay so, or its jobs and pools would leak" $stored) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gresgate
  namespace: {{ .Release.Namespace }}
  annotations:
    gresgate.io/installation: {{ quote .Values.installation }}
    gresgate.io/slurm-secret: {{ quote .Values.slurmSecret }}
    gresgate.io/pools-secret: {{ quote .Values.poolsSecret }}
    {{- $matched := dict }}
    {{- range $namespace, $tenant := .Values.slurm.tenants }}
    {{- $_ := set $matched $namespace (dict "allPods" (include "gresgate.on" $tenant.allPods | eq "true") "users" (not (empty $tenant.users))) }}
    {{- end }}
    # What the webhooks' match conditions rest on. gresgate refuses an edit by hand that departs from it.
    gresgate.io/matched-tenants: {{ toJson $matched | quote }}
    # It outlives the release, so that a later one cannot take another name by mistake, and `gresgate uninstall` can
    # still clean up.
    helm.sh/resource-policy: keep
data:
  gresgate.yaml: |
    installation: {{ required "set installation to a name that no other gresgate on your Slurm has" .Values.installation | quote }}
    namespace: {{ .Release.Namespace | quote }}
    observeOnly: {{ include "gresgate.on" .Values.observeOnly | default "false" }}
    webhook:
      host: "::"
      secret: {{ .Values.webhook.secret | default "gresgate-tls" | quote }}
      {{- range $key, $seconds := .Values.webhook.rotation }}
      {{ $key }}: {{ toJson $seconds }}
      {{- end }}
      serverNames: {{ toJson $names }}
      replaceableSchedulers: {{ toJson .Values.webhook.replaceableSchedulers }}
    status:
      host: "::"
    mig: {{ toJson .Values.mig }}
    pools: {{ toJson .Values.pools }}
    {{- with .Values.wholeGpuNamespaces }}
    wholeGpuNamespaces: {{ toJson . }}
    {{- end }}
    {{- with .Values.prometheusUrl }}
    prometheusUrl: {{ toJson . }}
    {{- end }}
    {{- with .Values.workloadKinds }}
    workloadKinds: {{ toJson . }}
    {{- end }}
    {{- with .Values.slurm }}
    slurm: {{ toJson . }}
    {{- end }}
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    clientConnection:
      qps: {{ .Values.scheduler.qps }}
      burst: {{ mul 2 .Values.scheduler.qps }}
    leaderElection:
      leaderElect: true
      resourceNamespace: {{ .Release.Namespace | quote }}
      resourceName: gresgate-scheduler
    profiles:
      {{- /* No node lists what the agent hands out. Only the webhook can give a pod the second profile. */}}
      {{- range $scheduler, $alsoIgnored := dict "gresgate" list "gresgate-whole-gpus" (list "nvidia.com/gpu") }}
      - schedulerName: {{ $scheduler }}
        pluginConfig:
          - name: NodeResourcesFit
            args:
              ignoredResources:
                {{- range regexFindAll "[0-9]+g[a-z0-9.-]+" (toJson $.Values.mig.profiles) -1 }}
                - {{ printf "nvidia.com/mig-%s" . | quote }}
                {{- end }}
                {{- range $alsoIgnored }}
                - {{ quote . }}
                {{- end }}
      {{- end }}
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        bindVerb: bind
        preemptVerb: preempt
        nodeCacheCapable: true
        httpTimeout: 10s
        # An ignorable extender would let pods bind while it is down.
        ignorable: false
---
# `gresgate pause` and `gresgate uninstall` write to this.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gresgate-switches
  namespace: {{ .Release.Namespace }}
---
# gresgate keeps here why pods were ended, for `gresgate explain`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gresgate-history
  namespace: {{ .Release.Namespace }}
{{- if not .Values.webhook.secret }}
---
# gresgate fills this. It is made here, so that gresgate needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: gresgate-tls
  namespace: {{ .Release.Namespace }}
{{- end }}
