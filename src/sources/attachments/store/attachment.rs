//! A VPCAttachment, and the proof that one is ready.

use std::net::IpAddr;
use std::ops::Deref;

use ipnet::IpNet;

use crate::api::{AttachmentSpec, AttachmentStatus, Metadata, Object};
use crate::k8s::selector::Labels;
use crate::model::{Key, Name, WorkloadId};

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub key: Key,
    pub uid: Name,
    pub labels: Labels,
    /// The VPC that `spec.vpc.name` names.
    pub vpc: Key,
    /// `status.vpc`.
    pub vpc_identity: Name,
    pub node: Name,
    pub interface: Name,
    /// `spec.interface.addresses`, then `status.podSubnet`.
    pub addresses: Box<[IpAddr]>,
    pub not_ready: Option<NotReady>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum NotReady {
    #[error("it is being deleted")]
    Deleting,
    #[error("status.observedGeneration is {observed} but its generation is {generation}")]
    Stale { observed: i64, generation: i64 },
    #[error("status.{0} is empty")]
    Missing(&'static str),
    #[error("its {0} condition is not True")]
    Condition(&'static str),
}

/// An attachment that may consume and produce.
#[derive(Clone, Copy, Debug)]
pub struct Ready<'a>(&'a Attachment);

impl<'a> Ready<'a> {
    pub fn get(self) -> &'a Attachment {
        self.0
    }
}

impl Deref for Ready<'_> {
    type Target = Attachment;

    fn deref(&self) -> &Attachment {
        self.0
    }
}

impl Attachment {
    pub fn trim(
        key: &Key,
        object: Object<AttachmentSpec, AttachmentStatus>,
    ) -> Result<Self, String> {
        let Object { metadata, spec, status } = object;
        let status = status.unwrap_or_default();
        let not_ready = check_readiness(&metadata, &status).err();
        let assigned =
            spec.interface.and_then(|interface| interface.addresses).into_iter().flatten();
        let assigned = assigned.map(|cidr| address_of("spec.interface.addresses", &cidr));
        let allocated = status.pod_subnet.filter(|cidr| !cidr.is_empty());
        let allocated = allocated.map(|cidr| address_of("status.podSubnet", &cidr));
        Ok(Self {
            key: key.clone(),
            uid: metadata.uid_or(key),
            labels: metadata.labels.into(),
            vpc: key.sibling(&spec.vpc.name),
            vpc_identity: status.vpc.unwrap_or_default().into(),
            node: status.node.unwrap_or_default().into(),
            interface: status.host_interface.unwrap_or_default().into(),
            addresses: assigned.chain(allocated).collect::<Result<_, _>>()?,
            not_ready,
        })
    }

    pub fn ready(&self) -> Option<Ready<'_>> {
        self.not_ready.is_none().then_some(Ready(self))
    }

    pub fn id(&self) -> WorkloadId {
        WorkloadId::of(self.key.namespace(), &self.uid)
    }

    /// Whether a service's address is also its own, as it must be if it has no other of that family.
    pub fn owns(&self, service: IpAddr) -> bool {
        self.address_like(service).is_none() || self.addresses.contains(&service)
    }

    /// Its first address of the same family as `other`.
    pub fn address_like(&self, other: IpAddr) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| address.is_ipv4() == other.is_ipv4())
    }
}

fn address_of(field: &str, cidr: &str) -> Result<IpAddr, String> {
    let network: IpNet =
        cidr.parse().map_err(|_| format!("{field}: {cidr:?} is not a CIDR such as fd00::2/64"))?;
    Ok(network.addr().to_canonical())
}

fn check_readiness(metadata: &Metadata, status: &AttachmentStatus) -> Result<(), NotReady> {
    if metadata.is_deleting() {
        return Err(NotReady::Deleting);
    }
    let (observed, generation) =
        (status.observed_generation.unwrap_or_default(), metadata.generation);
    if observed != generation {
        return Err(NotReady::Stale { observed, generation });
    }
    for (field, value) in [
        ("node", &status.node),
        ("vpc", &status.vpc),
        ("vpcAttachment", &status.vpc_attachment),
        ("hostInterface", &status.host_interface),
    ] {
        if value.as_deref().is_none_or(str::is_empty) {
            return Err(NotReady::Missing(field));
        }
    }
    for wanted in ["Ready", "Programmed"] {
        let mut conditions = status.conditions.iter().flatten();
        let condition = conditions.find(|condition| condition.type_.as_deref() == Some(wanted));
        if condition.and_then(|condition| condition.status.as_deref()) != Some("True") {
            return Err(NotReady::Condition(wanted));
        }
    }
    Ok(())
}
