# See docs/how-to/deploy.md. Required: image.repository, secrets.name, and blobs.url or blobs.claim.

image:
  # Where you pushed the image of deploy/image/Dockerfile.
  repository: ""
  # By default the chart's appVersion. A digest wins over it.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# The chart makes no Secret, so none is in a release's values or history.
secrets:
  # A Secret in the release's namespace. Each entry below may name another.
  name: ""
  databaseUrl: {name: "", key: database-url}
  # 32 or more random characters.
  secretKey: {name: "", key: secret-key}
  # An admin key. Only the API gets it.
  apiKey: {name: "", key: api-key}

blobs:
  # s3://bucket/prefix. Give the AWS_* variables in envFrom, or a role in each serviceAccountAnnotations.
  url: ""
  # Or a PersistentVolumeClaim that all pods can write at once.
  claim: ""

# Anything of config/trialyard.toml that is no secret and has no value of its own here, such as retention_days: 90.
settings: {}

registry:
  # Where built images go, such as registry.example.com/trialyard/tasks. Without it, only prebuilt images run.
  repository: ""
  # A Secret of the type kubernetes.io/dockerconfigjson in the release's namespace, with which workers look up,
  # build on and push images.
  credentialsSecret: ""

# The Docker engine that builds tasks with a Dockerfile. It runs their code, so keep it off the cluster's nodes.
builder:
  # tcp://HOST:2376
  host: ""
  # A Secret with ca.crt, tls.crt and tls.key: the engine's authority, and a client's certificate.
  tlsSecret: ""
  # Allows an engine without TLS, on which all who reach it are root. Sandboxes may be among them.
  insecure: false

sandboxes:
  # By default RELEASE-sandboxes. Never the release's own namespace: a worker may exec into every pod of this one.
  namespace: ""
  # Makes it, with baseline pod security. Uninstalling then deletes it, and all that runs there.
  createNamespace: true
  # A ResourceQuota's limits, such as {pods: 200, requests.cpu: 100, requests.memory: 400Gi}.
  quota: {}
  # Names of Secrets in that namespace, with which nodes pull tasks' images.
  pullSecrets: []

api:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  service: {type: ClusterIP, port: 8321, annotations: {}}
  # Providers' keys and OTEL_* go here.
  env: []
  envFrom: []
  serviceAccountAnnotations: {}
  # Its budget for disruptions. With null there is none.
  maxUnavailable: 1

workers:
  replicas: 2
  # Trials at once, for each.
  slots: 32
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  env: []
  envFrom: []
  serviceAccountAnnotations: {}
  maxUnavailable: 1

migration:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # One of your own, if the database knows its clients by their account. The chart's do not exist yet when it first runs.
  serviceAccountName: ""
  backoffLimit: 3
  activeDeadlineSeconds: 1800

# For the API, workers and the migration alike, as in a pod's spec. The migration runs first, so what these name
# must exist before the release does.
env: []
envFrom: []
volumes: []
volumeMounts: []
# Containers that start first and run beside it, such as a database's proxy.
sidecars: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# Where the platform assigns ids, set each to null.
podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}

ingress:
  # With a host there is an Ingress, and public_url is set to match.
  host: ""
  className: ""
  tlsSecret: ""
  # Most controllers need some, to let large uploads and live logs through.
  annotations: {}

# Both need the Prometheus Operator.
monitoring:
  # With a Secret that holds a key of the scope `read`, there is a ServiceMonitor.
  keySecret: {name: "", key: api-key}
  # A PrometheusRule with files/alerts.yaml.
  alerts: false
  labels: {}
