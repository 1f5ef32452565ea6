# As much of Cluster API's MachineDeployment and Cluster as gresgate relies on.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: machinedeployments.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: {kind: MachineDeployment, plural: machinedeployments}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [clusterName, selector, template]
              properties:
                clusterName: {type: string}
                replicas: {type: integer, maximum: 100}
                selector: {type: object, x-kubernetes-preserve-unknown-fields: true}
                template:
                  type: object
                  properties:
                    metadata: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    spec:
                      type: object
                      required: [clusterName, bootstrap, infrastructureRef]
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        clusterName: {type: string}
                        bootstrap:
                          type: object
                          properties:
                            configRef: &reference
                              type: object
                              required: [apiGroup, kind, name]
                              properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}}
                        infrastructureRef: *reference
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusters.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: {kind: Cluster, plural: clusters}
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
