//! What the rest of a cell does meanwhile, at a steady rate.

use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use lab::objects::{self, Object};
use lab::{Api, Background};
use serde_json::json;

use crate::cell::{self, Shape};

/// Makes `write` happen so many times a second, or as often as it can, until the result is dropped.
pub fn steadily(rate: f64, mut write: impl FnMut(usize) + Send + 'static) -> Background {
    Background::spawn(move |is_running| {
        let mut due = Instant::now();
        for count in (0..).take_while(|_| is_running()) {
            write(count);
            due += Duration::from_secs_f64(1.0 / rate);
            sleep(due.saturating_duration_since(Instant::now()));
        }
    })
}

/// Each of the four kinds of churn is a quarter of the cell's.
fn quarter(shape: Shape) -> f64 {
    shape.churn as f64 / 4.0
}

/// A consumer is created, becomes ready and is deleted, on any node.
pub fn comings_and_goings(api: &Api, shape: Shape) -> Background {
    let (api, mut current) = (api.clone(), Object(json!(null)));
    steadily(quarter(shape), move |count| match count % 3 {
        0 => {
            let (tenant, node) =
                (fastrand::usize(..shape.tenants()), fastrand::usize(..shape.nodes));
            current = cell::consumer(
                &format!("c{}", fastrand::u32(..)),
                &cell::vpc(tenant),
                &cell::node(node),
            );
            api.apply(&current.clone().without("/status"));
        }
        1 => api.set_status(&current),
        _ => api.delete(&current),
    })
}

pub fn status_touches(api: &Api, shape: Shape) -> Background {
    let (api, consumers): (_, Vec<_>) = (api.clone(), shape.consumers().step_by(20).collect());
    steadily(quarter(shape), move |_| {
        let consumer = consumers[fastrand::usize(..consumers.len())].clone();
        api.set_status(
            &consumer
                .set("/status/conditions/0/message", format!("checked at {}", Timestamp::now())),
        );
    })
}

pub fn acknowledgments(api: &Api, shape: Shape, policies: &[Object]) -> Background {
    let (api, policies) = (api.clone(), policies.to_vec());
    steadily(quarter(shape), move |_| {
        let policy = &policies[fastrand::usize(..policies.len())];
        let end = &cell::acknowledgment(policy, "")["validUntil"];
        let patch = json!([{"op": "replace", "path": "/status/nodes/0/validUntil", "value": end}]);
        api.request(
            "PATCH",
            &(policy.path() + "/status"),
            Some(("application/json-patch+json", &patch)),
        )
        .unwrap();
    })
}

pub fn renewals(api: &Api, shape: Shape, reports: &[Object]) -> Background {
    let (api, reports) = (api.clone(), reports.to_vec());
    steadily(quarter(shape), move |count| {
        api.apply(
            &reports[count % reports.len()]
                .clone()
                .set("/spec/producers/0/renewTime", Timestamp::now()),
        );
    })
}

/// Five new policies a second, each with a tenant's consumers, and each deleted again.
pub fn new_policies(api: &Api) -> Background {
    let api = api.clone();
    let uid = api.get(&cell::vpc(6))["metadata"]["uid"].take();
    let vpc = cell::vpc(6).set("/metadata/uid", uid);
    steadily(5.0, move |count| {
        let policy = objects::policy(&format!("new-{count}"), &cell::endpoints(6)[0]);
        api.delete(&api.apply(&policy.pinned(&vpc)));
    })
}

/// Four changes of readiness a second.
pub fn flapping(api: &Api, producer: &Object) -> Background {
    let (api, versions) = (api.clone(), [producer.clone(), producer.clone().not_ready()]);
    steadily(4.0, move |count| api.set_status(&versions[count % 2]))
}
