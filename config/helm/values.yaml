# No image is published. Build one with `make image-push`, and name it here.
image: registry.example.com/kmod-operator:0.1.0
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
