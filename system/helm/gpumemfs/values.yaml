# SPDX-License-Identifier: Apache-2.0

# Built from system/Containerfile, and put in a registry of yours.
image: gpumemfs:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Mount options, as in gpumemfs(8). One that takes no value is given as true, and false leaves one out.
options:
  driver: cuda
  size: 50%
  swap: 16G

# On each node, the mount is gpumem/ in this folder and the socket is in run/.
hostPath: /mnt/gpu

# How long a deleted pod waits for another to take its files over, before it unmounts.
handoverSeconds: 120

# Each namespace listed gets the volume claim "gpumem". It has to exist already.
#   - name: team-a
#     userId: 2001   # its pods' user and group ID
#     folder: true   # make devN/team-a, which only that user can open
namespaces: []

# Refuse a pod with a claim named "gpumem" unless it runs as its namespace's userId.
fixUserIds: true

# Loaded on every node before its pod is ready, and shared with all users.
#   - source: hf:openai-community/gpt2   # or a path in one of the volumes below
#     name: dev0/models/gpt2             # where it goes in the mount
#     pin: true                          # false unpins it
models: []

# More for the daemon's container: the models' storage, HF_TOKEN and so on.
volumes: []
volumeMounts: []
env: []

metrics:
  enabled: true
  port: 9477

# Staging is host memory: ask for swap=, and room for the daemon. During an upgrade a node needs
# room for two such requests.
resources:
  requests: { cpu: 500m, memory: 18Gi }

# As NVIDIA's GPU Operator sets a cluster up.
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
priorityClassName: system-node-critical
