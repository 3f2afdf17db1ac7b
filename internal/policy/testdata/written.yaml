# Every kind of rule that is accepted, as someone might write it.
kind: CiliumClusterwideNetworkPolicy
apiVersion: cilium.io/v2
metadata:
  name: shop.db
  annotations: {example.com/owner: Zoë}
  labels: {tier: 1}
specs:
- endpointSelector: &db
    matchLabels:
      nomad:namespace: prod
      nomad:meta.version: 1.10
      nomad:meta.public: no
  description: |
    Two lines,
    and a "quote".
  ingress:
  - toPorts:
    - ports:
      - {port: 5432, protocol: tcp}
      - {port: '6000', endPort: "6010"}
    fromEndpoints:
    - *db
    - matchExpressions:
      - {key: "nomad:namespace", operator: In, values: [prod, 007]}
  - fromEntities: [host]
    icmps:
    - fields: [{type: 8}, {type: EchoRequest, family: IPv6}]
  ingressDeny:
  - fromCIDR: [192.0.2.1, "2001:db8::/32"]
- endpointSelector: *db
  enableDefaultDeny: {egress: false}
  log: {value: audit}
  egress:
  - {}
  egressDeny:
  - toCIDRSet:
    - cidr: 10.0.0.0/8
      except: [10.1.0.0/16]
