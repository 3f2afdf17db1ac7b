# The job "worker" may connect to "db" and to Connect proxies, and nowhere else.
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: worker
spec:
  endpointSelector:
    matchLabels:
      nomad:namespace: default
      nomad:job: worker
  egress:
    - toEndpoints:
        - matchLabels:
            nomad:namespace: default
            nomad:job: db
    # A Connect proxy listens on a node's address, at one of Nomad's dynamic
    # ports. This opens every other dynamic port that is mapped, too.
    - toEntities: [host, remote-node]
      toPorts:
        - ports:
            - port: "20000"
              endPort: 32000
              protocol: TCP
