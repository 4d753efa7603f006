//! Why one pod has, or lacks, each route.

use itertools::Itertools;
use jiff::Timestamp;

use super::{Writer, deciding};
use crate::model::{Key, Miss, Target};
use crate::sources::pods::store::{CONFINED, Pod, ServiceRoute, Store};

pub struct Trace<'a> {
    pub route: &'a ServiceRoute,
    /// `None` if the route does not select the pod.
    pub target: Option<Target>,
    pub service: Key,
    pub names_caller: bool,
    /// How many producers take its new flows, and how many of those are on its node.
    pub outcome: Result<(usize, usize), Miss>,
}

impl Store {
    /// By route.
    pub fn trace<'a>(&'a self, pod: &Pod, now: Timestamp) -> Vec<Trace<'a>> {
        let (mut writer, usual) = (Writer::new(self, now), self.usual_addresses());
        let claims =
            self.claims(&pod.as_consumer(&usual), now).into_iter().filter(|_| pod.exempt.is_none());
        let mut traces: Vec<_> = claims
            .map(|claim| Trace {
                route: claim.route,
                target: Some(claim.target),
                outcome: writer.judge(&claim, &pod.node).map_err(|(reason, why)| Miss {
                    check: reason.map_or("Outranked", Into::into),
                    why,
                }),
                names_caller: claim.names_caller(),
                service: claim.service,
            })
            .collect();
        let claiming: std::collections::HashSet<_> =
            traces.iter().map(|trace| &trace.route.key).collect();
        traces.extend(self.routes().filter(|route| !claiming.contains(&route.key)).map(|route| {
            Trace {
                route,
                target: None,
                names_caller: false,
                service: route.service_for(pod.key.namespace()),
                outcome: Err(self.why_unselected(route, pod)),
            }
        }));
        traces.sort_by_key(|trace| (&trace.route.key, trace.target));
        traces
    }

    /// The route that decides a packet to one address and port, and its target that does.
    pub fn decider(&self, pod: &Pod, dialled: &Target, now: Timestamp) -> Option<(&Key, Target)> {
        let usual = self.usual_addresses();
        let claims = self.claims(&pod.as_consumer(&usual), now);
        deciding(&claims, dialled)
            .filter(|_| pod.exempt.is_none())
            .map(|claim| (&claim.route.key, claim.target))
    }

    fn why_unselected(&self, route: &ServiceRoute, pod: &Pod) -> Miss {
        let name = pod.key.namespace();
        let (check, why) = match (&route.selectors, self.namespace(name), pod.exempt) {
            (_, _, Some(exempt)) => ("pod", exempt.to_string()),
            (Err(error), ..) => ("route", format!("a selector is invalid: {error}")),
            (_, None, _) => ("namespace", format!("Namespace {name} does not exist")),
            (Ok(selectors), Some(labels), _) => {
                match (
                    selectors.namespaces.objection(labels),
                    selectors.pods.objection(&pod.labels),
                ) {
                    (Some(why), _) => ("namespace label", why),
                    (_, Some(why)) => ("pod label", why),
                    _ if route
                        .targets()
                        .any(|target| !self.may_have(&pod.as_consumer(&[]), &target)) =>
                    {
                        (
                            "confinement",
                            format!(
                                "a prefix applies only to confined pods, and Namespace {name} lacks the label {CONFINED}=true"
                            ),
                        )
                    }
                    _ => {
                        let addresses = route.targets().join(", ");
                        ("family", format!("the pod has no address of the family of {addresses}"))
                    }
                }
            }
        };
        Miss { check, why }
    }
}
