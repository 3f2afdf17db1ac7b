# Only the job "web", and jobs whose meta says team = "data", may reach "db".
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: db
spec:
  endpointSelector:
    matchLabels:
      nomad:namespace: default
      nomad:job: db
  ingress:
    - fromEndpoints:
        - matchLabels:
            nomad:namespace: default
            nomad:job: web
        # Any job can claim any meta: the namespace says whose claim counts.
        - matchLabels:
            nomad:namespace: default
            nomad:meta.team: data
      toPorts:
        - ports:
            - port: "5432"
              protocol: TCP
