{{- define "gresgate.confined" }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
{{- $secrets := dict }}
{{- with .Values.slurmSecret }}{{ $_ := set $secrets "slurm" . }}{{ end }}
{{- if .Values.slurm }}{{ $_ := set $secrets "last-good" "gresgate-last-good" }}{{ end }}
{{- with .Values.poolsSecret }}{{ $_ := set $secrets "pools" . }}{{ end }}
{{- /* The service follows edits of the tenants, so they must not roll its pods. */}}
{{- $readAtStart := merge (dict "slurm" (omit .Values.slurm "tenants")) (omit .Values "slurm") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gresgate
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: gresgate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gresgate}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") (dict "Values" $readAtStart "Release" .Release) | sha256sum }}
        {{- range $key, $value := .Values.podAnnotations }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
    spec:
      serviceAccountName: gresgate
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: gresgate}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gresgate
          image: {{ required "set image to the one that you built from the Dockerfile" .Values.image | quote }}
          command:
            - gresgate
            - serve
            - --config=/etc/gresgate/gresgate.yaml
            {{- if .Values.slurm }}
            - --config-map=gresgate
            - --last-good=/etc/gresgate-last-good/gresgate.yaml
            {{- end }}
            {{- with include "gresgate.tokenSecret" . }}
            - --slurm-secret={{ . }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: status, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          {{- include "gresgate.confined" . | indent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gresgate, readOnly: true}
            {{- range $part, $_ := $secrets }}
            - {name: {{ $part }}, mountPath: /etc/gresgate-{{ $part }}, readOnly: true}
            {{- end }}
        # In the same pod, because the extender's protocol has no authentication and must stay on loopback.
        - name: scheduler
          image: {{ required "set scheduler.image to the kube-scheduler of your cluster's version" .Values.scheduler.image | quote }}
          command: [kube-scheduler, --config=/etc/gresgate/scheduler.yaml, --secure-port=0]
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "gresgate.confined" . | indent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gresgate, readOnly: true}
      volumes:
        - name: config
          configMap: {name: gresgate}
        {{- range $part, $name := $secrets }}
        - name: {{ $part }}
          secret: {secretName: {{ quote $name }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: gresgate
  namespace: {{ .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: gresgate}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: status, port: 8080, targetPort: status}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gresgate
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gresgate}
