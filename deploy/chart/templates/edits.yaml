{{- if .Values.slurm }}
# gresgate fills this with the last good configuration and token, for a replica that starts after a bad edit.
apiVersion: v1
kind: Secret
metadata:
  name: gresgate-last-good
  namespace: {{ .Release.Namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gresgate-admins-only
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [configmaps]
        resourceNames: [gresgate]
        operations: [CREATE, UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        resourceNames: [gresgate-last-good]
        operations: [CREATE, UPDATE]
  matchConditions:
    # The garbage collector may go on removing owners and finalizers.
    - name: changes-what-gresgate-reads
      expression: >-
        request.operation == 'CREATE'
        || object.?data != oldObject.?data
        || object.?immutable != oldObject.?immutable
        || object.metadata.?annotations != oldObject.metadata.?annotations
  validations:
    # Whoever may upgrade the chart has this right, and so has the service.
    - expression: >-
        authorizer.group('admissionregistration.k8s.io').resource('mutatingwebhookconfigurations').name('gresgate')
          .check('patch').allowed()
      reason: Forbidden
      message: only a cluster administrator may change gresgate's tenants and settings
{{- include "gresgate.binding" "gresgate-admins-only" }}
{{- end }}
