# What the driver pod needs: the right to start executors, and a volume for output and checkpoints.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sparknorm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sparknorm
rules:
  - apiGroups: [""]
    resources: [pods, services, configmaps, persistentvolumeclaims]
    verbs: [create, get, list, watch, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sparknorm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sparknorm
subjects:
  - kind: ServiceAccount
    name: sparknorm
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sparknorm-output
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
