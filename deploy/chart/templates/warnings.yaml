# Warns of what gresgate would drop without a word, where its webhook is not called. Nothing is refused.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-unmanaged-slices
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: gresgate.io/managed, operator: DoesNotExist}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: asks-for-a-slice
      expression: object.spec.containers.exists(c, c.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/mig-')))
  validations:
    - expression: "false"
      message: >-
        gresgate carves no slice in this namespace; did you mean to label it gresgate.io/managed=true? If a device plugin
        serves it, the label gresgate.io/managed=false ends this warning
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-misplaced-settings
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchLabels: {gresgate.io/managed: "true"}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs, jobs], operations: [CREATE]}
  validations:
    # A Job that has no labels gets those of its template.
    - expression: >-
        object.metadata.?labels.orValue({}).all(key, !key.startsWith('slurm.gresgate.io/')
          || key in object.spec.?template.?metadata.?labels.orValue({}))
      message: gresgate ignores a Slurm setting among a workload's labels; did you mean to make it an annotation?
    - expression: >-
        [object.metadata.?annotations.orValue({}), object.spec.?template.?metadata.?annotations.orValue({})].all(keys,
          keys.all(key, key.startsWith('slurm.gresgate.io/')
            || !key.matches('(?i)gresgate[^/]*/(timelimit|partition|account|qos|reservation|constraints|exclusive|gres|gang)$')))
      message: gresgate ignores a Slurm setting under another prefix; did you mean slurm.gresgate.io/?
{{- range list "gresgate-unmanaged-slices" "gresgate-misplaced-settings" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Warn]
{{- end }}
