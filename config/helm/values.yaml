# The chart that `make release` pushes names its image. In any other, name yours here,
# whole or as {registry, repository, tag, digest}.
image: registry.example.com/kmod-operator:0.3.0
# The registry to pull every image from.
mirror: ''
# Made and labelled by the chart, when the release itself is in the default namespace.
namespace: kmod-operator
replicas: 2
imagePullSecrets: []
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    cpu: '1'
    memory: 384Mi
# Beside those for the operator's own taints.
tolerations: []
nodeSelector:
  kubernetes.io/os: linux
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: kmod-operator
        topologyKey: kubernetes.io/hostname
# With one, the scheduler may end other pods to make room for the operator.
priorityClassName: ''
podLabels: {}
podAnnotations: {}
# As in a container. An entry replaces the chart's own of that name.
env: []
# For build Jobs.
proxy:
  http: ''
  https: ''
  noProxy: ''
# By default, info.
logLevel: ''
# The chart's, with the labels that your Prometheus selects. Otherwise the operator makes its own.
serviceMonitor:
  enabled: false
  labels: {}
# Likewise.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: '1'
