{{- if .Values.agent.enabled }}
{{- $registry := printf "%s/plugins_registry" .Values.agent.kubeletDir }}
{{- /* Slurm's Epilog on the host waits for the fence files in /run/gresgate, so that must be the host's own folder. */}}
{{- $writable := list $registry "/run/cdi" "/run/gresgate" }}
{{- $folders := concat $writable (list "/etc/cdi" (dir .Values.agent.containerdConfig) (printf "%s/pod-resources" .Values.agent.kubeletDir)) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gresgate-agent
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gresgate-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gresgate-agent}
      annotations: {{ toJson .Values.agent.podAnnotations }}
    spec:
      serviceAccountName: gresgate-agent
      priorityClassName: system-node-critical
      hostPID: true  # to see a device plugin on the node, and what holds a GPU open
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: agent
          image: {{ quote .Values.image }}
          command:
            - gresgate
            - agent
            - {{ printf "--kubelet-dir=%s" .Values.agent.kubeletDir | quote }}
            - {{ printf "--containerd-config=%s" .Values.agent.containerdConfig | quote }}
            - --metrics-host=$(POD_IP)
            - --metrics-port=8080
          ports:
            - {name: status, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 5
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          securityContext: {privileged: true, runAsUser: 0}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            {{- range $i, $folder := $folders }}
            - {name: host-{{ $i }}, mountPath: {{ quote $folder }}, readOnly: {{ not (has $folder $writable) }}}
            {{- end }}
      volumes:
        {{- range $i, $folder := $folders }}
        - name: host-{{ $i }}
          hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
