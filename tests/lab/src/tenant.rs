//! Private DNS, the usual cell: tenants that dial one frontend and share their resolvers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;

use crate::dns::Resolver;
use crate::objects::{self, Attachment, Endpoint, Object, Vpc};
use crate::{Lab, Node, Workload};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V6,
    V4,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V6, Self::V4];

    pub fn frontend(self) -> SocketAddr {
        match self {
            Self::V6 => (Ipv6Addr::new(0xfd53, 0, 0, 0, 0, 0, 0, 0x53), 53).into(),
            Self::V4 => (Ipv4Addr::new(198, 18, 0, 53), 53).into(),
        }
    }

    /// The address by which the resolvers know a tenant.
    pub fn service(self, tenant: u16) -> SocketAddr {
        match self {
            Self::V6 => (Ipv6Addr::new(0xfd70, 0x100, 0, 0, 0, 0, 0, tenant), 53).into(),
            Self::V4 => (Ipv4Addr::from(0x0a64_0000 | u32::from(tenant)), 53).into(),
        }
    }
}

/// A VPC with an endpoint and a policy for UDP, and then the same for TCP.
pub struct Tenant {
    pub vpc: Vpc,
    pub frontend: SocketAddr,
    pub service: SocketAddr,
    pub endpoints: [Endpoint; 2],
    pub policies: [Object; 2],
}

/// A running workload and its attachment.
pub struct Instance {
    pub attachment: Attachment,
    pub servers: Vec<Resolver>,
    pub workload: Workload,
}

impl Deref for Instance {
    type Target = Workload;

    fn deref(&self) -> &Workload {
        &self.workload
    }
}

impl Lab {
    /// Tenants are told apart by a number from 1 to 8.
    pub fn tenant(&self, name: &str, number: u16, family: Family) -> Tenant {
        self.tenant_with(name, number, family, |endpoint| endpoint)
    }

    pub fn tenant_with(
        &self,
        name: &str,
        number: u16,
        family: Family,
        adjust: impl Fn(Endpoint) -> Endpoint,
    ) -> Tenant {
        let vpc = self.api.apply(&objects::vpc(&format!("{name}/main"), &number.to_string()));
        let (frontend, service) = (family.frontend(), family.service(number));
        let endpoint = |protocol| objects::endpoint(&format!("{name}/dns-{protocol}"), service);
        let endpoints =
            [endpoint("udp"), endpoint("tcp").tcp()].map(|it| self.api.apply(&adjust(it)));
        let policies = endpoints.each_ref().map(|endpoint| {
            self.api.apply(&objects::policy(endpoint.name(), endpoint).frontend(&vpc, frontend))
        });
        Tenant { vpc, frontend, service, endpoints, policies }
    }

    /// Every consumer has the same addresses.
    pub fn consumer(&self, node: &Node, name: &str, tenant: &Tenant) -> Instance {
        let attachment = objects::attachment(name, &tenant.vpc, &node.name).consumer();
        self.publish(node, &tenant.vpc, &attachment, node.workload(&attachment), Vec::new())
    }

    /// A producer that answers each of these tenants in its own name.
    pub fn resolver(&self, node: &Node, name: &str, tenants: &[&Tenant]) -> Instance {
        let attachment = objects::attachment(name, &resolvers_vpc(), &node.name).resolver();
        let workload = node.workload(&attachment);
        let servers =
            tenants.iter().map(|it| Resolver::start(&workload, name, it.service)).collect();
        self.publish(node, &resolvers_vpc(), &attachment, workload, servers)
    }

    /// Gives the attachment a SID, and makes it ready.
    pub fn publish(
        &self,
        node: &Node,
        vpc: &Vpc,
        attachment: &Attachment,
        workload: Workload,
        servers: Vec<Resolver>,
    ) -> Instance {
        self.api.apply_all([
            objects::router(&node.name, node.id.into()),
            objects::vrf(vpc, &node.name),
        ]);
        Instance { attachment: self.api.apply(attachment), servers, workload }
    }
}

pub fn resolvers_vpc() -> Vpc {
    objects::vpc("dns/main", "9")
}
