# The rules of db.yaml in netreap's names, for "cilium": {"labels": "netreap"}.
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: netreap
spec:
  endpointSelector:
    matchLabels:
      netreap:nomad.namespace: default
      netreap:nomad.job_id: db
  ingress:
    - fromEndpoints:
        - matchLabels:
            netreap:nomad.namespace: default
            netreap:nomad.job_id: web
        - matchLabels:
            netreap:nomad.namespace: default
            nomad:team: data
      toPorts:
        - ports:
            - port: "5432"
              protocol: TCP
