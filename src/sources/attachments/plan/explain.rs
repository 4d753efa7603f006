//! Why one attachment has, or lacks, a route from one policy.

use super::{Choice, Planner, Reason, Route, Service, UnservedReason, sid};
use crate::model::{Key, Miss};
use crate::sources::attachments::store::{Attachment, Policy, Ready, Selection};

fn miss<T>(check: &'static str, why: String) -> Result<T, Miss> {
    Err(Miss { check, why })
}

impl<'a> Planner<'a> {
    /// The route on the attachment's own node.
    pub fn trace(&self, policy: &'a Policy, attachment: &Attachment) -> Result<Route, Miss> {
        check_spec(policy, attachment)?;
        let Some(consumer) = attachment.ready() else {
            return miss(
                "readiness",
                attachment.not_ready.map(|cause| cause.to_string()).unwrap_or_default(),
            );
        };
        let service = match self.decide(policy) {
            (_, Some(service)) => service,
            (verdict, None) => {
                let check = match verdict.reason {
                    Reason::ConflictingPolicies => "conflict",
                    Reason::InvalidAuthorization => "deadline",
                    Reason::InvalidConsumerVpc => "VPC identity",
                    _ => "policy",
                };
                return miss(check, format!("{}: {}", verdict.reason, verdict.message));
            }
        };
        if let Some((pin, vpc)) =
            policy.vpc.as_ref().and_then(|pin| Some((pin, self.store.vpc(&pin.key)?)))
            && vpc.identity != consumer.vpc_identity
        {
            return miss(
                "VPC identity",
                format!(
                    "its status.vpc is {:?}, but VPC {} has {:?}",
                    consumer.vpc_identity, pin.key, vpc.identity
                ),
            );
        }
        let route = match service.routes(consumer).map(|mut routes| routes.swap_remove(0)) {
            Ok(route) => route,
            Err(UnservedReason::NoProducer) => {
                return miss("producer", no_producer(&service, consumer));
            }
            Err(UnservedReason::SidUnavailable) => return miss("SID", no_sid(&service, consumer)),
        };
        self.check_interface(&consumer.key)?;
        let usable =
            route.path.producers.iter().map(|producer| self.check_interface(&producer.peer.key));
        usable.reduce(Result::or).unwrap_or(Ok(())).map(|()| route)
    }

    fn check_interface(&self, key: &Key) -> Result<(), Miss> {
        let attachments = self.store.attachments();
        let Some(own) = attachments.ready(key) else { return Ok(()) };
        let mut neighbours = attachments.on(&own.node).filter_map(Attachment::ready);
        match neighbours.find(|other| other.interface == own.interface && other.key != own.key) {
            Some(other) => miss(
                "interface",
                format!(
                    "{key} and {} both name interface {:?}, so neither gets routes",
                    other.key, own.interface
                ),
            ),
            None => Ok(()),
        }
    }
}

fn check_spec(policy: &Policy, attachment: &Attachment) -> Result<(), Miss> {
    if let Some(why) =
        policy.selector.as_ref().ok().and_then(|selector| selector.objection(&attachment.labels))
    {
        return miss("label", why);
    }
    match &policy.vpc {
        Some(pin) if pin.key != attachment.vpc => miss(
            "VPC name",
            format!("the policy is for VPC {}, but it is in {}", pin.key, attachment.vpc),
        ),
        _ => Ok(()),
    }
}

fn no_producer(service: &Service<'_>, consumer: Ready<'_>) -> String {
    let endpoint = &service.endpoint.key;
    if service.pool.first().is_some() {
        return format!(
            "ServiceEndpoint {endpoint} is NodeLocal, and has no ready producer on node {:?}",
            consumer.node
        );
    }
    let matches = |attachment: &&Attachment| match &service.endpoint.selection {
        Ok(Selection::Named(key)) => *key == attachment.key,
        Ok(Selection::Selected(selector)) => selector.matches(&attachment.labels),
        Err(_) => false,
    };
    let candidate =
        service.store.attachments().iter().filter(matches).min_by_key(|attachment| &attachment.key);
    match candidate.and_then(|attachment| Some((&attachment.key, attachment.not_ready?))) {
        Some((key, cause)) => {
            format!("ServiceEndpoint {endpoint} has no ready producer; {key} is not ready: {cause}")
        }
        None => format!("ServiceEndpoint {endpoint} selects or names no attachment that exists"),
    }
}

fn no_sid(service: &Service<'_>, consumer: Ready<'_>) -> String {
    let Some(Choice::Remote(producer)) = service.choose(consumer) else { return String::new() };
    let lacking = [consumer, producer]
        .into_iter()
        .find_map(|end| Some((end.key.clone(), sid(service.store, &end).err()?)));
    let cause =
        lacking.map(|(key, cause)| format!("{key} has no SID: {cause}")).unwrap_or_default();
    format!("producer {} is on node {:?}, and {cause}", producer.key, producer.node)
}
