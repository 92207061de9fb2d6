# SPDX-License-Identifier: Apache-2.0
apiVersion: v2
name: gpumemfs
description: GPU memory as files, shared by the pods of each GPU node
version: 0.1.0
appVersion: 0.1.0
# For ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
