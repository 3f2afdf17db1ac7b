# In the namespace "prod", nothing comes in unless another policy allows it.
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: closed
spec:
  endpointSelector:
    matchLabels:
      nomad:namespace: prod
  ingress:
    - {}
