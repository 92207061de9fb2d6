# SPDX-License-Identifier: Apache-2.0
# UNTRIED: this has been checked against Kubernetes' schema, and never run on a cluster.
# docs/containers.md explains it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemfs
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpumemfs
  # The new pod takes the mount over, so the old one must run until the new one is ready.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpumemfs
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      priorityClassName: system-node-critical
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      # The kernel names a caller only if the daemon's PID namespace contains it.
      hostPID: true
      containers:
        - name: gpumemfs
          image: gpumemfs:0.1.0 # yours, with the gpumemfs package installed
          command:
            - sh
            - -c
            # mkdir fails on the mount of a daemon that has died, which the next one removes.
            # Kubernetes turns $$$$ into $$.
            - mkdir -p /mnt/gpu/gpumem; echo supervisor $$$$ >/run/ready; exec gpumemfs -f /mnt/gpu/gpumem -o "takeover,$OPTIONS"
          env:
            - name: OPTIONS
              value: driver=cuda,size=50%,swap=16G
            # Every GPU, without taking any from the scheduler.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,utility
          securityContext:
            privileged: true # for /dev/fuse, and for Bidirectional
          resources:
            requests:
              cpu: 500m
              memory: 18Gi # swap=, and room for the daemon
          # No liveness probe: a slow answer must not cost every file.
          # The pod is ready once the mount's supervisor is its own.
          readinessProbe:
            exec:
              command: [grep, -qxf, /run/ready, /mnt/gpu/gpumem/sys/daemon]
            timeoutSeconds: 5
          volumeMounts:
            - name: parent
              mountPath: /mnt/gpu
              mountPropagation: Bidirectional
            - name: sockets
              mountPath: /run/gpumemfs
            - name: private # give it to no other pod
              mountPath: /run/gpumemfs-private
      volumes:
        - name: parent
          hostPath:
            path: /mnt/gpu
            type: DirectoryOrCreate
        - name: sockets
          hostPath:
            path: /run/gpumemfs
            type: DirectoryOrCreate
        - name: private
          hostPath:
            path: /run/gpumemfs-private
            type: DirectoryOrCreate
