apiVersion: "cilium.io/v2"
kind: "CiliumClusterwideNetworkPolicy"
metadata:
  name: "shop.db"
  labels:
    "tier": "1"
  annotations:
    "example.com/owner": "Zoë"
specs:
  - description: "Two lines,\nand a \"quote\".\n"
    endpointSelector:
      matchLabels:
        "nomad:meta.public": "no"
        "nomad:meta.version": "1.10"
        "nomad:namespace": "prod"
    ingress:
      - fromEndpoints:
          - matchLabels:
              "nomad:meta.public": "no"
              "nomad:meta.version": "1.10"
              "nomad:namespace": "prod"
          - matchExpressions:
              - key: "nomad:namespace"
                operator: "In"
                values:
                  - "prod"
                  - "007"
        toPorts:
          - ports:
              - port: "5432"
                protocol: "TCP"
              - port: "6000"
                endPort: 6010
      - fromEntities:
          - "host"
        icmps:
          - fields:
              - type: 8
              - type: "EchoRequest"
                family: "IPv6"
    ingressDeny:
      - fromCIDR:
          - "192.0.2.1"
          - "2001:db8::/32"
  - endpointSelector:
      matchLabels:
        "nomad:meta.public": "no"
        "nomad:meta.version": "1.10"
        "nomad:namespace": "prod"
    enableDefaultDeny:
      egress: false
    egress:
      - {}
    egressDeny:
      - toCIDRSet:
          - cidr: "10.0.0.0/8"
            except:
              - "10.1.0.0/16"
    log:
      value: "audit"
