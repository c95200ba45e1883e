# Holdover's own image, which docker/Dockerfile builds. It is required.
image: ""
# The secrets with which that image, and the sandboxes' images, are pulled.
pullSecrets: []

# More than one needs `catalog` and `store`.
replicas: 1

# Where sandboxes go, if not to the release's namespace. Holdover can run commands in every pod there.
sandboxNamespace: ""

# The secret that has the operator's token. It is required.
token:
  secret: ""
  key: token

# A secret that has a `postgres://` URL. Without one, the catalog is on the volume below.
catalog:
  secret: ""
  key: url

store:
  # As s3://BUCKET/PREFIX. Without it, snapshots are on the volume below.
  url: ""
  # A secret whose keys are AWS_ variables, unless the service account has a role.
  secret: ""

# The data directory, unless there is a `catalog`. It is kept when the release is uninstalled.
persistence:
  size: 50Gi
  storageClass: null
  existingClaim: ""

# `shutdown_timeout`. A replica's grace period is a little longer.
shutdownSeconds: 60

# Holdover's settings, as in config/default.toml.
config: ""

# More variables, as in a container's spec. Give secrets this way, such as HOLDOVER_TENANTS__ACME__TOKEN.
env: []

serviceAccount:
  annotations: {}

resources:
  requests:
    cpu: 100m
    memory: 256Mi
nodeSelector: {}
tolerations: []
affinity: {}
