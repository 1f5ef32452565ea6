{{- /* Takes the chart's context and a path below /mutate, and gives a webhook's clientConfig. */}}
{{- define "gresgate.route" -}}
{{- $chart := first . }}
{{- if $chart.Values.webhook.url -}}
{url: {{ print $chart.Values.webhook.url (last .) | quote }}}
{{- else -}}
{service: {namespace: {{ $chart.Release.Namespace }}, name: gresgate, path: /mutate{{ last . }}}}
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gresgate
webhooks:
  - name: pods.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # It can fail closed, because the conditions below send it only pods that concern it.
    failurePolicy: {{ if include "gresgate.on" .Values.observeOnly }}Ignore{{ else }}Fail{{ end }}
    reinvocationPolicy: IfNeeded
    clientConfig: {{ include "gresgate.route" (list . "") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchLabels: {gresgate.io/managed: "true"}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}
    {{- $tenants := list }}
    {{- $everyPod := list }}
    {{- range $namespace, $tenant := .Values.slurm.tenants }}
    {{- $tenants = append $tenants $namespace }}
    {{- if include "gresgate.on" $tenant.allPods }}{{ $everyPod = append $everyPod $namespace }}{{ end }}
    {{- end }}
    {{- $everyGpuPod := concat $tenants (include "gresgate.namespaces" .Values.wholeGpuNamespaces | fromJsonArray) | default list }}
    {{- $membership := list "slurm.gresgate.io/gang" "scheduling.x-k8s.io/pod-group" "leaderworkerset.sigs.k8s.io/group-key"
      "batch.kubernetes.io/job-completion-index" "training.kubeflow.org/replica-index" "training.kubeflow.org/job-role" "ray.io/group" }}
    {{- range .Values.workloadKinds }}{{ with .label }}{{ $membership = append $membership . }}{{ end }}{{ end }}
    {{- $joinsAGang := "(has(object.spec.schedulingGroup) || has(object.spec.workloadRef))" }}
    matchConditions:
      - name: not-a-mirror-pod
        expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
      - name: needs-gresgate-or-bears-its-marks
        expression: >-
          request.namespace in {{ toJson $everyPod }}
          || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
            [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked, asked.exists(name,
              name.startsWith('nvidia.com/mig-') || name == 'google.com/tpu'
              || (name in ['nvidia.com/gpu', 'amd.com/gpu'] && (request.namespace in {{ toJson $everyGpuPod }}
                || {{ $joinsAGang }}
                {{- if or .Values.pools.gke .Values.pools.clusterApi }}
                || 'cloud.google.com/gke-accelerator' in object.spec.?nodeSelector.orValue({})
                {{- end }}
                || object.metadata.?labels.orValue({}).exists(key, key in {{ toJson $membership }}))))))
          || (request.namespace in {{ toJson $tenants }} && ({{ $joinsAGang }}
            || {{ include "gresgate.jobless.claims" . | indent 12 | trim }}
            || object.metadata.?labels.orValue({}).exists(key,
              key in ['slurm.gresgate.io/gang', 'scheduling.x-k8s.io/pod-group'])))
          || object.metadata.?annotations[?'leaderworkerset.sigs.k8s.io/exclusive-topology'].orValue('') in [
            'cloud.google.com/gke-nodepool', 'node.cluster.x-k8s.io/gresgate-pool']
          || {{ include "gresgate.schedules" "object" }}
          || object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gresgate.io/admission')
          || object.spec.?resourceClaims.orValue([]).exists(claim,
            claim.?resourceClaimName.orValue('').startsWith('gresgate-mig-'))
  # `gresgate status` asks here, and finds the answer in the refusal.
  - name: status-reviews.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig: {{ include "gresgate.route" (list . "/status-reviews") }}
    rules:
      - {apiGroups: [gresgate.io], apiVersions: ["*"], resources: [statusreviews], operations: [CREATE]}
  # Only admission is told who ends a pod. This notes it for `gresgate explain`, and never stands in the way.
  - name: pod-endings.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 1
    clientConfig: {{ include "gresgate.route" (list . "/pod-endings") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
    namespaceSelector:
      matchLabels: {gresgate.io/managed: "true"}
    matchConditions:
      - name: ends-a-running-pod-of-ours
        expression: >-
          request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gresgate'
          && (request.operation == 'CREATE' || ({{ include "gresgate.schedules" "oldObject" }}
            && has(oldObject.spec.nodeName) && !has(oldObject.metadata.deletionTimestamp)
            && !(oldObject.status.?phase.orValue('') in ['Succeeded', 'Failed'])))
  # Kueue copies a pod's claim into its Workload, and would then never admit it.
  - name: kueue-workloads.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ if include "gresgate.on" .Values.observeOnly }}Ignore{{ else }}Fail{{ end }}
    clientConfig: {{ include "gresgate.route" (list . "/kueue-workloads") }}
    rules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], resources: [workloads], operations: [CREATE, UPDATE]}
    matchConditions:
      # Kueue allows no change once it has reserved quota.
      - name: waits-with-our-claim
        expression: >-
          !object.?status.?admission.hasValue() && object.spec.?podSets.orValue([]).exists(podSet,
            podSet.?template.?spec.?resourceClaims.orValue([]).exists(claim, claim.name == 'gresgate-mig'))
  {{- if and .Values.slurm (not (include "gresgate.on" .Values.observeOnly)) }}
  # This is called only for a pod that the replica above left without its job, and refuses it.
  - name: unknown-tenant.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig: {{ include "gresgate.route" (list . "/unknown-tenant") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchLabels: {gresgate.io/managed: "true"}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}
    matchConditions:
      - name: lacks-its-job
        expression: >-
          request.namespace in {{ toJson $tenants }}
          && !object.metadata.?annotations.orValue({}).exists(key,
            key in ['gresgate.io/needs-job', 'kubernetes.io/config.mirror'])
          && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
          && (request.namespace in {{ toJson $everyPod }}
            || {{ include "gresgate.jobless.asks" "^(nvidia[.]com/(gpu$|mig-)|amd[.]com/gpu$)" | indent 12 | trim }}
            || object.metadata.?labels.orValue({}).exists(key,
              key in ['slurm.gresgate.io/gang', 'scheduling.x-k8s.io/pod-group']))
  {{- end }}
  {{- if .Values.slurm }}
  - name: keep-off-slurm.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # The policy of the same name refuses what this has not seen, and says why.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    clientConfig: {{ include "gresgate.route" (list . "/keep-off-slurm") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector: {{ include "gresgate.jobless.namespaces" . }}
    matchConditions:
      {{- include "gresgate.jobless.conditions" . | nindent 6 }}
  - name: claims-off-slurm.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # No policy can see what a claim asks for, so this one fails closed.
    failurePolicy: {{ if include "gresgate.on" .Values.observeOnly }}Ignore{{ else }}Fail{{ end }}
    reinvocationPolicy: IfNeeded
    clientConfig: {{ include "gresgate.route" (list . "/keep-off-slurm") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector: {{ include "gresgate.jobless.namespaces" . }}
    matchConditions:
      - name: asks-another-dra-driver
        expression: >-
          {{- include "gresgate.jobless.claims" . | nindent 10 }}
      {{- include "gresgate.jobless.hasNoJob" . | nindent 6 }}
  - name: claim-reservations.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # It is a second check, and is asked about every node's GPUs. So an outage of gresgate must not stop it.
    failurePolicy: Ignore
    clientConfig: {{ include "gresgate.route" (list . "/claim-reservations") }}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
    namespaceSelector: {{ include "gresgate.jobless.namespaces" . }}
    matchConditions:
      - name: reserves-gpus
        expression: >-
          object.?status.?allocation.?devices.?results.orValue([]).exists(result, result.driver in ['gpu.nvidia.com', 'gpu.amd.com'])
          && object.status.?reservedFor != oldObject.?status.?reservedFor
  - name: job-settings.gresgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # It fails closed, so that no edit is taken and then ignored. It is sent no other update.
    failurePolicy: {{ if include "gresgate.on" .Values.observeOnly }}Ignore{{ else }}Fail{{ end }}
    clientConfig: {{ include "gresgate.route" (list . "/job-settings") }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    objectSelector:
      matchExpressions: [{key: gresgate.io/slurm-job, operator: Exists}]
    matchConditions:
      - name: edits-a-setting
        expression: >-
          [[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
           [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]].exists(pair,
            pair.exists(side, side.exists(key,
              (key.startsWith('slurm.gresgate.io/') || key.startsWith('slurmjob.slinky.slurm.net/'))
              && pair[0][?key] != pair[1][?key])))
  {{- include "gresgate.people.webhooks" . | nindent 2 }}
  {{- end }}
