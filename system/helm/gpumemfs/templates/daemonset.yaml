# SPDX-License-Identifier: Apache-2.0
{{- $root := printf "%s/gpumem" .Values.hostPath }}
{{- $options := dict "takeover" "takeover" "socket" (printf "socket=%s/run/attach.socket" .Values.hostPath) }}
{{- range $name, $value := .Values.options }}
{{- if not (kindIs "bool" $value) }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- $_ := set $options $name (printf "%s=%s" $name (regexReplaceAll "[\\\\,\"]" $text "\\$0")) }}
{{- else if $value }}
{{- $_ := set $options $name $name }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpumemfs
      app.kubernetes.io/instance: {{ .Release.Name }}
  # The new pod takes the mount over from the old one, which is deleted once the new one is ready.
  updateStrategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: *labels
      {{- if .Values.metrics.enabled }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
      {{- end }}
    spec:
      {{- range list "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" }}
      {{- if get $.Values . }}
      {{ . }}: {{ get $.Values . | toJson }}
      {{- end }}
      {{- end }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.handoverSeconds 30 }}
      # The kernel names a caller only if the daemon's PID namespace contains it.
      hostPID: true
      containers:
        - name: daemon
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [python3, -c, {{ .Files.Get "files/hold.py" | quote }}]
          env:
            - { name: GPUMEM_ROOT, value: {{ $root }} }
            - { name: OPTIONS, value: {{ toJson $options | quote }} }
            - { name: RELEASE, value: {{ .Release.Namespace }}.{{ .Release.Name }} }
            - { name: HANDOVER_SECONDS, value: {{ int .Values.handoverSeconds | quote }} }
            - { name: NAMESPACES, value: {{ toJson .Values.namespaces | quote }} }
            - { name: MODELS, value: {{ toJson .Values.models | quote }} }
            - { name: PREPARE, value: {{ .Files.Get "files/prepare.py" | quote }} }
            # Every GPU, without taking any from the scheduler.
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility" }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            privileged: true # for /dev/fuse, and for Bidirectional
          resources: {{ toJson .Values.resources }}
          # No liveness probe: a slow answer must not cost every file.
          readinessProbe:
            exec: { command: [test, -e, /tmp/ready] }
            periodSeconds: 2
          volumeMounts:
            - { name: parent, mountPath: {{ .Values.hostPath }}, mountPropagation: Bidirectional }
            - { name: private, mountPath: /run/gpumemfs-private }
            # The names of the files there tell "gpumem who" which pod a container is in.
            - { name: containers, mountPath: /var/log/containers, readOnly: true }
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if .Values.metrics.enabled }}
        - name: metrics
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [python3, -c, {{ .Files.Get "files/metrics.py" | quote }}, {{ .Values.metrics.port | quote }}]
          env:
            - { name: GPUMEM_ROOT, value: {{ $root }} }
          ports:
            - { name: metrics, containerPort: {{ .Values.metrics.port }} }
          securityContext:
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: parent, mountPath: {{ .Values.hostPath }}, mountPropagation: HostToContainer }
        {{- end }}
      volumes:
        - name: parent
          hostPath: { path: {{ .Values.hostPath }}, type: DirectoryOrCreate }
        - name: private
          hostPath: { path: /run/gpumemfs-private, type: DirectoryOrCreate }
        - name: containers
          hostPath: { path: /var/log/containers, type: Directory }
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
