apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vpcs.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: VPC
    plural: vpcs
    singular: vpc
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.vpc
      name: Identity
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An isolated tenant network.
        properties:
          spec:
            description: The network that the tenant asked for.
            properties:
              networks:
                description: The VPC's address ranges, as CIDRs.
                items:
                  type: string
                nullable: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the platform allocated.
            nullable: true
            properties:
              vpc:
                description: The VPC's identity, in base 62.
                nullable: true
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required: []
        title: VpcResource
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vpcattachments.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: VPCAttachment
    plural: vpcattachments
    singular: vpcattachment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.vpc.name
      name: VPC
      type: string
    - jsonPath: .status.node
      name: Node
      type: string
    - jsonPath: .status.hostInterface
      name: Interface
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One workload's interface in a VPC.
        properties:
          spec:
            description: The VPC to join and the interface to join it with.
            properties:
              interface:
                description: The interface inside the workload.
                nullable: true
                properties:
                  addresses:
                    description: Its addresses, as CIDRs.
                    items:
                      type: string
                    nullable: true
                    type: array
                  name:
                    description: The interface's name.
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              vpc:
                description: The VPC, in the attachment's namespace.
                properties:
                  name:
                    description: The object's name.
                    type: string
                required:
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - vpc
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Where the CNI put the attachment.
            nullable: true
            properties:
              conditions:
                description: Ready and Programmed must both be True for the attachment to get routes.
                items:
                  properties:
                    status:
                      description: True, False or Unknown.
                      nullable: true
                      type: string
                    type:
                      description: The aspect that this condition describes.
                      nullable: true
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              hostInterface:
                description: The host side of the workload's veth or tap.
                nullable: true
                type: string
              node:
                description: The node that runs the workload.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              podName:
                description: The pod that uses the attachment.
                nullable: true
                type: string
              podSubnet:
                description: The workload's allocated address, as a CIDR.
                nullable: true
                type: string
              vpc:
                description: The VPC's identity.
                nullable: true
                type: string
              vpcAttachment:
                description: The attachment's identity within the VPC.
                nullable: true
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: AttachmentResource
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgprouters.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: BGPRouter
    plural: bgprouters
    singular: bgprouter
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One node's router on the fabric.
        properties:
          spec:
            description: The router's node and its part of the SRv6 address space.
            properties:
              nodeID:
                description: The node's number within the locator, from 1 to 57343.
                format: int64
                nullable: true
                type: integer
              routerClassName:
                description: Only routers without a class give SIDs.
                nullable: true
                type: string
              srv6Locator:
                description: The IPv6 /48 that the node's SIDs start with.
                nullable: true
                type: string
              targetRef:
                description: The node.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Belongs to the platform.
            nullable: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required: []
        title: RouterResource
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgpvrfinstances.galactic.datumapis.com
spec:
  group: galactic.datumapis.com
  names:
    kind: BGPVRFInstance
    plural: bgpvrfinstances
    singular: bgpvrfinstance
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One VPC's VRF on one node, named after the VPC's identity in hex and the node.
        properties:
          spec:
            description: The VRF's router and number.
            properties:
              routerRef:
                description: The BGPRouter, in the same namespace.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              vrfID:
                description: The VRF's number on that router, from 1 to 4095.
                format: int64
                nullable: true
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Belongs to the platform.
            nullable: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required: []
        title: VrfResource
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
