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
([object.?spec.?template, object.?spec.?jobTemplate.?spec.?template,
  object.?spec.?leaderWorkerTemplate.?leaderTemplate, object.?spec.?leaderWorkerTemplate.?workerTemplate]
  + object.?spec.?replicatedJobs.orValue([]).map(job, job.?template.?spec.?template)
  + object.?spec.?pytorchReplicaSpecs.orValue({}).map(role, object.spec.pytorchReplicaSpecs[role].?template)
  + object.?spec.?mpiReplicaSpecs.orValue({}).map(role, object.spec.mpiReplicaSpecs[role].?template)
).filter(template, template.?spec.?containers.hasValue()).map(template, template.value())
{{- end }}

{{/* Says whether a Ray workload, a TrainJob or a runtime bears a record where its controller would hand it on. */}}
{{- define "gresgate.people.bearsARecord" -}}
[object.?spec, object.?spec.?rayClusterSpec, object.?spec.?rayClusterConfig].exists(spec,
  ([spec.?headGroupSpec.?template, spec.?template, spec.?submitterPodTemplate]
    + spec.?workerGroupSpecs.orValue([]).map(group, group.?template)
    + spec.?runtimePatches.orValue([]).map(patch, patch.?trainingRuntimeSpec.?template)
  ).exists(template, 'gresgate.io/slurm-user' in template.?metadata.?annotations.orValue({})))
{{- end }}

{{/* Takes "labels" or "annotations", and says whether an update changes a Slurm setting among them. */}}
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
{{- $people := include "gresgate.people.namespaces" (dict "tenants" .Values.slurm.tenants "flag" "") }}
{{- $everyPod := include "gresgate.people.namespaces" (dict "tenants" .Values.slurm.tenants "flag" "allPods") }}
{{- include "gresgate.people.webhook" (dict "name" "workloads" "Values" .Values "Release" .Release) }}
  rules:
    # Every kind from which Kubernetes' own controllers make pods, whatever rbac.owners lists.
    - {apiGroups: [""], apiVersions: [v1], resources: [replicationcontrollers], operations: [CREATE, UPDATE]}
    - apiGroups: [apps]
      apiVersions: [v1]
      resources: [daemonsets, deployments, replicasets, statefulsets]
      operations: [CREATE, UPDATE]
    - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs, jobs], operations: [CREATE, UPDATE]}
    {{- range $group, $resources := omit (include "gresgate.owners" . | fromJson) "apps" "batch" "scheduling.k8s.io" "scheduling.x-k8s.io" }}
    {{- with $resources }}
    - {apiGroups: [{{ quote $group }}], apiVersions: ["*"], resources: {{ toJson . }}, operations: [CREATE, UPDATE], scope: Namespaced}
    {{- end }}
    {{- end }}
  # Any namespace may get users one day, so a record that is copied or forged there is removed too.
  namespaceSelector:
    matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}]
  matchConditions:
    - name: not-by-a-controller-of-kubernetes
      expression: >-
        request.userInfo.username != 'system:kube-controller-manager' && !request.userInfo.username.matches(
          '^system:serviceaccount:kube-system:(cronjob|daemon-set|deployment|job|replicaset|replication|statefulset)-controller$')
    - name: is-new-or-changes-its-pods
      expression: >-
        request.operation == 'CREATE' || object.?spec != oldObject.?spec
        || 'gresgate.io/slurm-user' in object.metadata.?annotations.orValue({})
        || {{ include "gresgate.people.settingsDiffer" "annotations" | indent 8 | trim }}
    - name: makes-pods-with-jobs-or-bears-a-record
      expression: >-
        request.namespace in {{ $everyPod }}
        || {{ include "gresgate.people.bearsARecord" . | indent 8 | trim }}
        || [{{ include "gresgate.people.templates" . | indent 8 | trim }}].exists(templates,
          templates.exists(template, 'gresgate.io/slurm-user' in template.?metadata.?annotations.orValue({}))
          || request.namespace in {{ $people }} && (!(request.resource.group in ['', 'apps', 'batch']) || templates.exists(template,
            template.?metadata.?labels.orValue({}).exists(key, key in ['slurm.gresgate.io/gang', 'scheduling.x-k8s.io/pod-group'])
            || ['resourceClaims', 'schedulingGroup', 'workloadRef'].exists(field, field in template.spec)
            || (template.spec.containers + template.spec.?initContainers.orValue([])).exists(c,
              [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked, asked.exists(name,
                name.matches('^(nvidia[.]com/(gpu$|mig-)|amd[.]com/gpu$|deviceclass[.]resource[.]kubernetes[.]io/)')))))))
{{- /* It is there with no tenant too, so that the first one needs no new webhook, and so no new CA bundle. */}}
{{ include "gresgate.people.webhook" (dict "name" "pod-edits" "Values" .Values "Release" .Release) }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers, pods/status], operations: [UPDATE]}
  namespaceSelector:
    # No namespace has the empty name, and the list may not be empty.
    matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ fromJsonArray $people | default (list "") | toJson }}}]
  matchConditions:
    - name: runs-as-a-person
      expression: >-
        {{ include "gresgate.schedules" "oldObject" }} && 'gresgate.io/slurm-user' in oldObject.metadata.?annotations.orValue({})
    - name: not-by-gresgate
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gresgate'
    - name: changes-containers-or-slurm-settings
      expression: >-
        request.?subResource.orValue('') != 'status' && ['containers', 'initContainers', 'ephemeralContainers'].exists(kind,
          object.spec[?kind] != oldObject.spec[?kind])
        || {{ include "gresgate.people.settingsDiffer" "annotations" | indent 8 | trim }}
        || {{ include "gresgate.people.settingsDiffer" "labels" | indent 8 | trim }}
{{- end }}
