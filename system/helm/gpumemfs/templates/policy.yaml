# SPDX-License-Identifier: Apache-2.0
# The mount tells pods apart only by their user and group IDs, which a pod could otherwise choose.
{{- if .Values.fixUserIds }}
{{- $ids := dict }}
{{- range .Values.namespaces }}
{{- if not .userId }}
{{- fail (printf "namespace %s: fixUserIds needs its userId" .name) }}
{{- end }}
{{- if has (int .userId) (values $ids) }}
{{- fail (printf "namespace %s: another namespace has its userId" .name) }}
{{- end }}
{{- $_ := set $ids .name (int .userId) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-user-ids
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
      - { apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers] }
  matchConditions:
    - name: has-a-claim-on-the-mount
      expression: >-
        object.spec.?volumes.orValue([]).exists(v, v.?persistentVolumeClaim.claimName.orValue("") == "gpumem")
  variables:
    - name: id
      expression: {{ printf "%s[?request.namespace].orValue(0)" (toJson $ids) | quote }}
    - name: pod
      expression: object.spec.securityContext
    - name: containers
      expression: >-
        object.spec.containers + object.spec.?initContainers.orValue([]) +
        object.spec.?ephemeralContainers.orValue([])
  validations:
    # A namespace that has left the list keeps its claim while any pod uses it.
    - expression: variables.id != 0
      message: this namespace is not among those of gpumemfs, so it cannot use a claim named gpumem
    # At a lower level a pod could change its ID after it has started.
    - expression: >-
        namespaceObject.metadata.?labels["pod-security.kubernetes.io/enforce"].orValue("") == "restricted"
      message: a namespace that uses gpumem needs the label pod-security.kubernetes.io/enforce=restricted
    - expression: >-
        variables.pod.?runAsUser.orValue(0) == variables.id &&
        variables.pod.?runAsGroup.orValue(0) == variables.id &&
        variables.pod.?fsGroup.orValue(variables.id) == variables.id &&
        variables.pod.?supplementalGroups.orValue([]).all(g, g == variables.id) &&
        variables.containers.all(c,
          c.?securityContext.runAsUser.orValue(variables.id) == variables.id &&
          c.?securityContext.runAsGroup.orValue(variables.id) == variables.id)
      messageExpression: >-
        "a pod that uses gpumem in this namespace needs runAsUser and runAsGroup " +
        string(variables.id) + ", and no other ID"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-user-ids
spec:
  policyName: {{ .Release.Name }}-user-ids
  validationActions: [Deny]
{{- end }}
