apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceroutepolicies.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: ServiceRoutePolicy
    plural: serviceroutepolicies
    shortNames:
    - svcroute
    singular: serviceroutepolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].reason
      name: Reason
      type: string
    - jsonPath: .spec.serviceRef.name
      name: Service
      type: string
    - jsonPath: .spec.frontend.address
      name: Frontend
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Gives the attachments that it selects a private route to a ServiceEndpoint.
        properties:
          spec:
            description: Which attachments may reach a ServiceEndpoint, and at what address.
            properties:
              attachmentSelector:
                description: Picks the consumers among ready VPCAttachments. {} matches every one.
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              authorization:
                description: How long access lasts.
                nullable: true
                properties:
                  persistent:
                    description: Access lasts for as long as the policy exists.
                    nullable: true
                    type: boolean
                  validUntil:
                    description: Access ends at this time, which may be at most two minutes ahead.
                    format: date-time
                    nullable: true
                    type: string
                type: object
                x-kubernetes-validations:
                - message: "set either persistent: true or validUntil"
                  rule: (has(self.persistent) && self.persistent) != has(self.validUntil)
              consumerVPCRef:
                description: Limits the consumers to one lifetime of one VPC in the policy's namespace.
                nullable: true
                properties:
                  name:
                    description: The VPC's name.
                    minLength: 1
                    type: string
                  uid:
                    description: The VPC's metadata.uid, so that a later VPC of the same name inherits nothing.
                    minLength: 1
                    type: string
                required:
                - name
                - uid
                type: object
              frontend:
                description: An address that consumers dial instead of the endpoint's.
                nullable: true
                properties:
                  address:
                    description: An IP address of the same family as the endpoint's.
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IP address, without a zone and not IPv4-mapped
                      rule: isIP(self)
                required:
                - address
                type: object
              protocolPorts:
                description: If set, every entry must equal the endpoint's protocol and port.
                items:
                  properties:
                    port:
                      description: The port.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    protocol:
                      description: The transport protocol.
                      enum:
                      - tcp
                      - udp
                      type: string
                  required:
                  - port
                  - protocol
                  type: object
                nullable: true
                type: array
                x-kubernetes-list-type: atomic
              region:
                description: If set here and on the endpoint, the two must be equal.
                nullable: true
                type: string
              serviceRef:
                description: The ServiceEndpoint to reach, in the policy's namespace.
                properties:
                  name:
                    description: The endpoint's name.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
            required:
            - attachmentSelector
            - serviceRef
            type: object
            x-kubernetes-validations:
            - message: frontend requires consumerVPCRef and authorization
              rule: "!has(self.frontend) || (has(self.consumerVPCRef) && has(self.authorization))"
          status:
            description: What the node agents make of the policy.
            nullable: true
            properties:
              conditions:
                description: Accepted says whether the policy has routes, and if not, why.
                items:
                  properties:
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The generation that was judged.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    reason:
                      description: The cause, as one CamelCase word.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect that this condition describes.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              nodes:
                description: >-
                  One acknowledgment from each node that holds a route of a policy with
                  consumerVPCRef.
                items:
                  properties:
                    inputDigest:
                      description: A hex SHA-256 of the node's routes for this policy.
                      type: string
                    nodeName:
                      description: The node that wrote this entry.
                      type: string
                    observedGeneration:
                      description: The generation that the node saw.
                      format: int64
                      type: integer
                    policyUID:
                      description: The metadata.uid of the policy that the node saw.
                      type: string
                    ready:
                      description: Whether all of those routes are in the node's kernel.
                      type: boolean
                    validUntil:
                      description: The entry means nothing after this time.
                      format: date-time
                      type: string
                  required:
                  - inputDigest
                  - nodeName
                  - observedGeneration
                  - policyUID
                  - ready
                  - validUntil
                  type: object
                nullable: true
                type: array
                x-kubernetes-list-map-keys:
                - nodeName
                x-kubernetes-list-type: map
              observedGeneration:
                description: The generation that the Accepted condition describes.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ServiceRoutePolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceendpoints.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: ServiceEndpoint
    plural: serviceendpoints
    shortNames:
    - svcendpoint
    singular: serviceendpoint
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.protocol
      name: Protocol
      type: string
    - jsonPath: .spec.port
      name: Port
      type: integer
    - jsonPath: .spec.deliveryMode
      name: Delivery
      type: string
    - jsonPath: .spec.distribution
      name: Distribution
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A shared service that ServiceRoutePolicies can name. It grants nothing by
          itself.
        properties:
          spec:
            description: What the service offers, and which attachments serve it.
            properties:
              address:
                description: The IP address that the producers accept and answer from.
                type: string
                x-kubernetes-validations:
                - message: must be an IP address, without a zone and not IPv4-mapped
                  rule: isIP(self)
              attachmentRef:
                description: Names the only producer.
                nullable: true
                properties:
                  name:
                    description: The attachment's name.
                    minLength: 1
                    type: string
                  namespace:
                    description: The attachment's namespace.
                    minLength: 1
                    type: string
                required:
                - name
                - namespace
                type: object
              attachmentSelector:
                description: Picks the producers among the ready VPCAttachments of every namespace.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              deliveryMode:
                description: >-
                  NodeLocal serves a consumer only from its own node. PreferNodeLocal falls back
                  to another.
                enum:
                - NodeLocal
                - PreferNodeLocal
                type: string
              distribution:
                description: >-
                  Single, the default, uses one producer. Spread uses all the healthy ones on the
                  node.
                enum:
                - Single
                - Spread
                - null
                nullable: true
                type: string
              healthCheck:
                description: How each node probes its producers of a Spread endpoint.
                nullable: true
                properties:
                  healthyThreshold:
                    default: 3
                    description: Consecutive successes that make a producer Healthy.
                    format: int32
                    maximum: 10.0
                    minimum: 1.0
                    type: integer
                  intervalSeconds:
                    default: 5
                    description: Seconds between probes.
                    format: int32
                    maximum: 300.0
                    minimum: 1.0
                    type: integer
                  port:
                    description: The TCP port to connect to. Defaults to the endpoint's; required for udp.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  timeoutSeconds:
                    default: 2
                    description: Seconds after which a probe has failed.
                    format: int32
                    maximum: 60.0
                    minimum: 1.0
                    type: integer
                  unhealthyThreshold:
                    default: 3
                    description: Consecutive failures that make a producer Unhealthy.
                    format: int32
                    maximum: 10.0
                    minimum: 1.0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: timeoutSeconds must be at most intervalSeconds
                  rule: self.timeoutSeconds <= self.intervalSeconds
              port:
                description: The port that the producers listen on.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              protocol:
                description: The transport protocol.
                enum:
                - tcp
                - udp
                type: string
              region:
                description: If set here and on a policy, the two must be equal.
                nullable: true
                type: string
              serviceClass:
                description: What sort of service this is, such as dns. Informational.
                minLength: 1
                type: string
            required:
            - address
            - deliveryMode
            - port
            - protocol
            - serviceClass
            type: object
            x-kubernetes-validations:
            - message: set exactly one of attachmentRef and attachmentSelector
              rule: has(self.attachmentRef) != has(self.attachmentSelector)
            - message: set healthCheck if and only if distribution is Spread
              rule: >-
                has(self.healthCheck) == (has(self.distribution) && self.distribution ==
                'Spread')
            - message: healthCheck.port is required for udp, since probes use TCP
              rule: "!has(self.healthCheck) || self.protocol != 'udp' || has(self.healthCheck.port)"
          status:
            description: Belongs to other controllers. The agent neither reads nor writes it.
            nullable: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: ServiceEndpoint
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceendpointproducerreports.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: ServiceEndpointProducerReport
    plural: serviceendpointproducerreports
    shortNames:
    - svcproducerreport
    singular: serviceendpointproducerreport
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.endpointName
      name: Endpoint
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One node's health decisions for one Spread endpoint. Written by the node's
          agent.
        properties:
          spec:
            description: The endpoint, the node, and the health of the endpoint's producers there.
            properties:
              endpointName:
                description: The ServiceEndpoint, in the report's namespace.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: is immutable
                  rule: self == oldSelf
              endpointUID:
                description: That endpoint's metadata.uid.
                type: string
                x-kubernetes-validations:
                - message: is immutable
                  rule: self == oldSelf
              node:
                description: The node that probed.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: is immutable
                  rule: self == oldSelf
              producers:
                description: The endpoint's producers on that node.
                items:
                  properties:
                    attachmentUID:
                      description: The attachment's metadata.uid.
                      type: string
                    lastTransitionTime:
                      description: When state last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      maxLength: 1024
                      nullable: true
                      type: string
                    name:
                      description: The attachment's name.
                      type: string
                    namespace:
                      description: The attachment's namespace.
                      type: string
                    node:
                      description: The attachment's node.
                      type: string
                    port:
                      description: The TCP port that was probed.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    reason:
                      description: Pending, ProbeSucceeded, ProbeFailed or ProbeUnavailable.
                      maxLength: 64
                      type: string
                    renewTime:
                      description: When the node last stood by this entry. It expires 60 seconds later.
                      format: date-time
                      nullable: true
                      type: string
                    state:
                      description: The node's decision.
                      enum:
                      - Healthy
                      - Unhealthy
                      - Unknown
                      type: string
                  required:
                  - attachmentUID
                  - lastTransitionTime
                  - name
                  - namespace
                  - node
                  - port
                  - reason
                  - state
                  type: object
                maxItems: 16
                nullable: true
                type: array
                x-kubernetes-list-map-keys:
                - namespace
                - name
                x-kubernetes-list-type: map
            required:
            - endpointName
            - endpointUID
            - node
            type: object
            x-kubernetes-validations:
            - message: every producer's node must equal spec.node
              rule: "!has(self.producers) || self.producers.all(p, p.node == self.node)"
        required:
        - spec
        title: ServiceEndpointProducerReport
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterserviceroutes.serviceroute.dev
spec:
  group: serviceroute.dev
  names:
    kind: ClusterServiceRoute
    plural: clusterserviceroutes
    shortNames:
    - csvcroute
    singular: clusterserviceroute
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.addresses
      name: Addresses
      type: string
    - jsonPath: .status.service
      name: Service
      type: string
    - jsonPath: .status.readyProducers
      name: Ready
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Gives the pods that it selects a private address for a Service. It bypasses
          NetworkPolicy.
        properties:
          spec:
            description: Who dials what, and where that leads.
            properties:
              addresses:
                description: "What they dial: addresses, or prefixes such as 0.0.0.0/0. A prefix applies only to confined pods."
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IP address, without a zone and not IPv4-mapped
                    rule: self.contains('/') || isIP(self)
                  - message: must not be loopback, multicast, broadcast, unspecified or IPv6 link-local
                    rule: "!isIP(self) || ip(self).isGlobalUnicast() || (ip(self).family() == 4 && ip(self).isLinkLocalUnicast())"
                  - message: >-
                      must be a prefix such as 10.0.0.0/8, with no bits set after its length and not
                      IPv4-mapped
                    rule: "!self.contains('/') || (isCIDR(self) && cidr(self).ip() == cidr(self).masked().ip())"
                  - message: is a single address, which is written without a length
                    rule: "!isCIDR(self) || cidr(self).prefixLength() < (self.contains(':') ? 128 : 32)"
                maxItems: 16
                minItems: 1
                type: array
              from:
                description: The pods that get the route.
                properties:
                  namespaceSelector:
                    description: Picks their namespaces, and is the trust boundary. {} matches every one.
                    properties:
                      matchExpressions:
                        description: Requirements that must all be met.
                        items:
                          properties:
                            key:
                              description: A label's key.
                              maxLength: 317
                              pattern: >-
                                ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]$
                              type: string
                            operator:
                              description: How the label relates to the values.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              type: string
                            values:
                              description: For In and NotIn.
                              items:
                                maxLength: 63
                                pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                                type: string
                              nullable: true
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-validations:
                          - message: In and NotIn need values, and Exists and DoesNotExist take none
                            rule: >-
                              (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                              0)
                        maxItems: 64
                        nullable: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                          type: string
                        description: Labels that must all be there.
                        nullable: true
                        type: object
                    type: object
                  podSelector:
                    description: Narrows them by labels, which the pods' owners write. All pods by default.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: Requirements that must all be met.
                        items:
                          properties:
                            key:
                              description: A label's key.
                              maxLength: 317
                              pattern: >-
                                ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]$
                              type: string
                            operator:
                              description: How the label relates to the values.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              type: string
                            values:
                              description: For In and NotIn.
                              items:
                                maxLength: 63
                                pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                                type: string
                              nullable: true
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-validations:
                          - message: In and NotIn need values, and Exists and DoesNotExist take none
                            rule: >-
                              (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                              0)
                        maxItems: 64
                        nullable: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                          type: string
                        description: Labels that must all be there.
                        nullable: true
                        type: object
                    type: object
                required:
                - namespaceSelector
                type: object
              limits:
                description: What each pod may do.
                nullable: true
                properties:
                  newFlowsPerSecond:
                    description: With a burst of as many. The excess is dropped, and open flows do not notice.
                    format: int32
                    maximum: 1000000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                type: object
              ports:
                description: The ports that they dial. Without this, every TCP and UDP port of the Service.
                items:
                  properties:
                    endPort:
                      description: Makes a range from port to this one, all of which leads to the one servicePort.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    port:
                      description: The port that pods dial.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    protocol:
                      default: TCP
                      description: TCP or UDP.
                      enum:
                      - TCP
                      - UDP
                      type: string
                    servicePort:
                      description: The name or number of the Service's port. By default the same as port.
                      maxLength: 63
                      maximum: 65535.0
                      minimum: 1.0
                      nullable: true
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      x-kubernetes-int-or-string: true
                  required:
                  - port
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .endPort
                    message: endPort must not be below port
                    rule: "!has(self.endPort) || self.endPort >= self.port"
                maxItems: 64
                minItems: 1
                nullable: true
                type: array
                x-kubernetes-list-map-keys:
                - protocol
                - port
                x-kubernetes-list-type: map
              priority:
                description: >-
                  Of the routes that match a packet by equally long prefixes, the highest wins. 0
                  by default.
                format: int32
                nullable: true
                type: integer
              to:
                description: Where their packets go.
                properties:
                  locality:
                    description: Which of them new flows go to. PreferSameNode by default.
                    enum:
                    - PreferSameNode
                    - SameNode
                    - Any
                    - null
                    nullable: true
                    type: string
                  proxyProtocol:
                    description: >-
                      Begins each TCP connection with a PROXY protocol v2 header that names the
                      caller and what it dialled. That port of the producers then takes no other connection.
                    nullable: true
                    type: boolean
                  service:
                    description: The Service whose pods are the producers. It may be headless.
                    properties:
                      name:
                        description: The Service's name.
                        maxLength: 63
                        minLength: 1
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                      namespace:
                        description: Its namespace.
                        maxLength: 63
                        minLength: 1
                        nullable: true
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                      sameNamespace:
                        description: Each pod reaches the Service of that name in its own namespace.
                        nullable: true
                        type: boolean
                    required:
                    - name
                    type: object
                    x-kubernetes-validations:
                    - message: "set either namespace or sameNamespace: true"
                      rule: has(self.__namespace__) != (has(self.sameNamespace) && self.sameNamespace)
                required:
                - service
                type: object
              validUntil:
                description: Access ends at this time, with or without the agent.
                format: date-time
                nullable: true
                type: string
            required:
            - addresses
            - from
            - to
            type: object
            x-kubernetes-validations:
            - fieldPath: .to.proxyProtocol
              message: to.proxyProtocol needs a TCP port among ports, since UDP gets no header
              rule: "!has(self.to.proxyProtocol) || !self.to.proxyProtocol || !has(self.ports) || self.ports.exists(port, port.protocol == 'TCP')"
          status:
            description: What the node agents make of the route.
            nullable: true
            properties:
              conditions:
                description: >-
                  Accepted says whether the route is valid, and whether its Service and ports
                  exist.
                items:
                  properties:
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The generation that was judged.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    reason:
                      description: The cause, as one CamelCase word.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect that this condition describes.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                description: The generation that the Accepted condition describes.
                format: int64
                nullable: true
                type: integer
              readyProducers:
                description: How many of its pods take new flows. Absent for sameNamespace.
                format: int64
                nullable: true
                type: integer
              service:
                description: The Service as NAMESPACE/NAME. The namespace is * for sameNamespace.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ClusterServiceRoute
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceroutenodes.serviceroute.dev
spec:
  group: serviceroute.dev
  names:
    kind: ServiceRouteNode
    plural: serviceroutenodes
    singular: serviceroutenode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.addresses
      name: Addresses
      type: string
    - jsonPath: .spec.keys[0].publicKey
      name: Key
      type: string
    - jsonPath: .spec.keys[0].port
      name: Port
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How the tunnel reaches the Node of the same name. That node's agent writes it.
        properties:
          spec:
            description: >-
              It changes only with the node's addresses, zone or keys, which a Node's status
              does not.
            properties:
              addresses:
                description: Its first InternalIP of each IP family.
                items:
                  maxLength: 45
                  type: string
                maxItems: 2
                type: array
              keys:
                default: []
                description: >-
                  Its WireGuard keys, the latest first. It has two during a rotation, and none if
                  it does not encrypt.
                items:
                  properties:
                    port:
                      description: The UDP port that it is used at.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    publicKey:
                      description: In Base64.
                      maxLength: 44
                      minLength: 44
                      type: string
                  required:
                  - port
                  - publicKey
                  type: object
                maxItems: 2
                type: array
              zone:
                description: Its topology.kubernetes.io/zone.
                maxLength: 63
                nullable: true
                type: string
            required:
            - addresses
            type: object
        required:
        - spec
        title: ServiceRouteNode
        type: object
    served: true
    storage: true
