{{- define "gresgate.binding" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
---
{{- end }}
# The API server converts the whole pod again for each stage of a policy, so these end at their match conditions
# for every request that is plainly fine.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-managed-namespaces-only
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: gresgate.io/managed, operator: NotIn, values: ["true"]}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: names-our-scheduler
      expression: {{ include "gresgate.schedules" "object" }}
  validations:
    - expression: "false"
      message: the scheduler gresgate serves only namespaces with the label gresgate.io/managed=true
{{- include "gresgate.binding" "gresgate-managed-namespaces-only" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-admitted-pods-only
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {gresgate.io/managed: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: names-our-scheduler-and-skips-the-webhook
      expression: >-
        {{ include "gresgate.schedules" "object" }}
        && (request.namespace == {{ quote .Release.Namespace }}
          || 'kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))
  validations:
    - expression: "false"
      message: the scheduler gresgate serves neither mirror pods nor its own namespace
{{- include "gresgate.binding" "gresgate-admitted-pods-only" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-marks
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status, pods/resize], operations: [UPDATE]}
  matchConditions:
    - name: ours
      expression: {{ include "gresgate.schedules" "oldObject" }}
    - name: not-by-gresgate
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gresgate'
    - name: changes-what-is-guarded
      expression: >-
        request.?subResource.orValue('') == 'resize'
        || object.metadata.?labels != oldObject.metadata.?labels
        || object.metadata.?annotations != oldObject.metadata.?annotations
        || object.spec.?schedulingGates != oldObject.spec.?schedulingGates
  variables:
    # Cluster admins.
    - name: trusted
      expression: authorizer.group('gresgate.io').resource('gpunodes').check('patch').allowed()
    - name: metadata
      expression: >-
        [[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
         [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]]
  validations:
    - expression: >-
        variables.metadata.all(pair, pair.all(side, side.all(key,
          !key.startsWith('gresgate.io/') || pair[0][?key] == pair[1][?key])))
        || variables.trusted
      message: labels and annotations under gresgate.io/ are written by gresgate alone
    - expression: >-
        object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gresgate.io/admission')
        || !oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gresgate.io/admission')
        || variables.trusted
      message: the gate gresgate.io/admission is removed by gresgate alone
    - expression: >-
        request.?subResource.orValue('') != 'resize'
        || !('gresgate.io/needs-job' in oldObject.metadata.?annotations.orValue({}))
      message: a pod with a Slurm job cannot be resized, for its job cannot; create it again
{{- include "gresgate.binding" "gresgate-marks" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-own-node-only
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gresgate.io], apiVersions: ["*"], resources: [gpunodes/status], operations: [UPDATE]}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gresgate-agent'
  validations:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [request.name]
      message: an agent reports only on its own node
{{- include "gresgate.binding" "gresgate-own-node-only" }}
{{- if and .Values.slurm (not (include "gresgate.on" .Values.observeOnly)) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-keep-off-slurm
spec:
  matchConstraints:
    namespaceSelector: {{ include "gresgate.jobless.namespaces" . }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    {{- include "gresgate.jobless.conditions" . | nindent 4 }}
  variables:
    - name: terms
      expression: >-
        object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
  validations:
    # While a tenant is being added, a replica that does not know it yet would leave its pods without a job for good.
    - expression: >-
        !(request.namespace in {{ keys (.Values.slurm.tenants | default dict) | sortAlpha | toJson }})
        || namespaceObject.metadata.?labels[?'gresgate.io/managed'].orValue('') != 'true'
        || object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
        || !{{ include "gresgate.jobless.asks" "^(nvidia[.]com/(gpu$|mig-)|amd[.]com/gpu$)" | indent 8 | trim }}
      message: this namespace is a Slurm tenant, but gresgate has given the pod no job; try again in a few seconds
    - expression: >-
        size(variables.terms) > 0 && variables.terms.all(term,
          size(term.?matchExpressions.orValue([])) + size(term.?matchFields.orValue([])) == 0
          || term.?matchExpressions.orValue([]).exists(e, e.key == 'gresgate.io/slurm' && e.operator == 'DoesNotExist'))
      message: >-
        a GPU pod without a Slurm job must stay off Slurm's nodes, and gresgate is not there to see to it; try again
        later, or give the pod the required node affinity {key: gresgate.io/slurm, operator: DoesNotExist}
{{- include "gresgate.binding" "gresgate-keep-off-slurm" }}
{{- end }}
