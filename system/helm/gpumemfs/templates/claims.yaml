# SPDX-License-Identifier: Apache-2.0
# Pod Security refuses a pod's own hostPath volume, but allows a claim on one that an admin has made.
{{- $seen := dict }}
{{- range .Values.namespaces }}
{{- if hasKey $seen .name }}
{{- fail (printf "namespace %s: it is listed twice" .name) }}
{{- end }}
{{- $_ := set $seen .name true }}
{{- if and .folder (not .userId) }}
{{- fail (printf "namespace %s: a folder needs a userId to own it" .name) }}
{{- end }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
spec:
  accessModes: [ReadWriteMany]
  # Kubernetes requires a figure, and enforces none. The mount's options set the limits.
  capacity: { storage: 1Gi }
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain
  claimRef: { namespace: {{ quote .name }}, name: gpumem }
  hostPath: { path: {{ $.Values.hostPath }}, type: Directory }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpumem
  namespace: {{ quote .name }}
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 1Gi } }
  storageClassName: ""
  volumeName: {{ $.Release.Name }}-{{ .name }}
{{- end }}
