//! The lookup server's routes.

use std::net::IpAddr;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query as Parameters, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};

use super::{Answer, Lookups, Query};
use crate::model::Key;
use crate::server::probes;

const MAX_BATCH_KEYS: usize = 10_000;

type Refusal = (StatusCode, String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tenant {
    vpc: Option<String>,
}

/// A `null` counts as absent, since that is how Go writes an empty list.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Batch {
    ips: Option<Vec<IpAddr>>,
    pods: Option<Vec<Key>>,
    wait: Option<bool>,
}

#[derive(Serialize)]
struct Answers {
    ips: Vec<Answer>,
    pods: Vec<Answer>,
}

pub fn router(lookups: Lookups) -> Router {
    let (for_metrics, for_readiness) = (lookups.clone(), lookups.clone());
    Router::new()
        .route("/v1/ip/{address}", get(by_address))
        .route("/v1/pod/{namespace}/{name}", get(by_name))
        // The listener limits every body.
        .route("/v1/resolve", post(resolve).layer(DefaultBodyLimit::disable()))
        .with_state(lookups)
        .merge(probes(move || for_metrics.metrics(), move || for_readiness.readiness()))
}

fn bad_request(cause: impl std::fmt::Display) -> Refusal {
    (StatusCode::BAD_REQUEST, format!("{cause}\n"))
}

async fn by_address(
    State(lookups): State<Lookups>,
    Path(address): Path<String>,
    Parameters(tenant): Parameters<Tenant>,
) -> Result<Json<Answer>, Refusal> {
    let malformed = |_| {
        bad_request(format!("{address:?}: expected an IP address, such as 10.0.0.1 or fd00::1"))
    };
    let address = address.parse().map_err(malformed)?;
    let query = match tenant.vpc {
        Some(vpc) => Query::TenantAddress(vpc_identity(&vpc).map_err(bad_request)?, address),
        None => Query::Address(address),
    };
    Ok(Json(lookups.get(&query)))
}

pub fn vpc_identity(text: &str) -> Result<String, &'static str> {
    let is_valid =
        (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_valid.then(|| text.into()).ok_or("expected a VPC's status.vpc, in letters and digits")
}

async fn by_name(
    State(lookups): State<Lookups>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<Answer>, Refusal> {
    let key = format!("{namespace}/{name}").parse().map_err(bad_request)?;
    Ok(Json(lookups.get(&Query::Pod(key))))
}

async fn resolve(State(lookups): State<Lookups>, body: Bytes) -> Result<Json<Answers>, Refusal> {
    let batch: Batch = crate::api::parse(&String::from_utf8_lossy(&body)).map_err(bad_request)?;
    let (ips, pods) = (batch.ips.unwrap_or_default(), batch.pods.unwrap_or_default());
    let (ip_count, size) = (ips.len(), ips.len() + pods.len());
    if size > MAX_BATCH_KEYS {
        let cause = format!("a batch may hold {MAX_BATCH_KEYS} keys, and this has {size}\n");
        return Err((StatusCode::PAYLOAD_TOO_LARGE, cause));
    }
    let queries: Vec<_> =
        ips.into_iter().map(Query::Address).chain(pods.into_iter().map(Query::Pod)).collect();
    let mut answers = match batch.wait {
        Some(true) => lookups.resolve(&queries).await,
        _ => queries.iter().map(|query| lookups.get(query)).collect(),
    };
    Ok(Json(Answers { pods: answers.split_off(ip_count), ips: answers }))
}
