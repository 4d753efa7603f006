//! The agent's HTTP routes.

use std::fmt::Display;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State as Shared};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures::stream;
use serde::Deserialize;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;

use super::Agent;
use super::controller::Controller;
use super::state::State;
use crate::model::Key;
use crate::model::event::Filter;
use crate::offline::Plan;
use crate::server::probes;

const DEFAULT_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(600);

type Refusal = (StatusCode, String);

pub fn public(agent: Agent) -> Router {
    let other = agent.clone();
    probes(move || agent.update(|state, _| state.metrics()), move || other.read(State::readiness))
}

/// These show tenants' data, and so have a listener of their own.
pub fn admin(agent: Agent) -> Router {
    Router::new()
        .route("/routes", get(routes))
        .route("/events", get(events))
        .route("/wait/{namespace}/{name}", get(wait))
        .route("/wait/pod/{namespace}/{name}", get(wait_for_pod))
        .with_state(agent)
}

async fn routes(Shared(agent): Shared<Agent>) -> Result<Response, Refusal> {
    let begun = agent.read(|state| {
        let Controller { sources, cx } = &state.controller;
        state.readiness().map(|()| {
            (
                sources.pods.write_document(cx).finish(),
                sources.pods.confined_pods(cx),
                sources.attachments.begin_document(),
            )
        })
    });
    let (cluster_service_routes, confined_pods, mut draft) =
        begun.map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"))?;
    let mut write = |Controller { sources, cx }: &Controller| {
        sources.attachments.write_document(&mut draft, cx)
    };
    while !agent.read(|state| write(&state.controller)) {
        yield_now().await;
    }
    let plan = Plan { policies: draft.policies, cluster_service_routes, confined_pods };
    Ok(spawn_blocking(|| Json(plan).into_response()).await.expect("a plan is plain data"))
}

/// The response begins once the kernel reports, so a client misses nothing that it does after that.
async fn events(
    Shared(agent): Shared<Agent>,
    Query(filter): Query<Filter>,
) -> Result<impl IntoResponse, Refusal> {
    let lines = agent.update(|state, _| match state.is_dry_run {
        true => Err("the agent runs with --dry-run, and sees no packets".into()),
        false => state.observers.listen(filter, Default::default()),
    });
    let mut lines = lines.map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"))?;
    agent.until(|state, _| state.observers.is_live.then_some(()).ok_or(None)).await;
    let lines = stream::poll_fn(move |context| {
        lines
            .poll_recv(context)
            .map(|line| Some(serde_json::to_string(&line?).map(|json| json + "\n")))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}

#[derive(Deserialize)]
struct WaitQuery {
    timeout: Option<String>,
    /// For a pod, the stamp of what it should have.
    stamp: Option<u64>,
}

fn bad_request(cause: impl Display) -> Refusal {
    (StatusCode::BAD_REQUEST, format!("{cause}\n"))
}

impl WaitQuery {
    fn patience(&self) -> Result<Duration, Refusal> {
        let patience = self.timeout.as_deref().map_or(Ok(DEFAULT_WAIT), humantime::parse_duration);
        let patience = patience.ok().filter(|patience| *patience <= LONGEST_WAIT);
        patience
            .ok_or_else(|| bad_request("timeout: expected a duration of at most 10m, such as 5s"))
    }
}

fn key_of(Path((namespace, name)): Path<(String, String)>) -> Result<Key, Refusal> {
    format!("{namespace}/{name}").parse().map_err(bad_request)
}

async fn wait(
    Shared(agent): Shared<Agent>,
    path: Path<(String, String)>,
    Query(query): Query<WaitQuery>,
) -> Result<String, Refusal> {
    let key = key_of(path)?;
    let check =
        |Controller { sources, cx }: &Controller| sources.attachments.check_routes(&key, cx);
    wait_for_routes(&agent, &key, query.patience()?, check).await
}

async fn wait_for_pod(
    Shared(agent): Shared<Agent>,
    path: Path<(String, String)>,
    Query(query): Query<WaitQuery>,
) -> Result<String, Refusal> {
    let (key, stamp) =
        (key_of(path)?, query.stamp.ok_or_else(|| bad_request("stamp: is required"))?);
    let check = |Controller { sources, cx }: &Controller| sources.pods.check_pod(&key, stamp, cx);
    wait_for_routes(&agent, &key, query.patience()?, check).await
}

async fn wait_for_routes(
    agent: &Agent,
    consumer: &Key,
    patience: Duration,
    check: impl Fn(&Controller) -> Result<usize, String>,
) -> Result<String, Refusal> {
    let check = |state: &State| state.readiness().and_then(|()| check(&state.controller));
    let installed = timeout(patience, async {
        loop {
            match agent.read(check) {
                Ok(count) => return count,
                Err(_) => {
                    drop(agent.update(|state, _| state.follow_consumer(consumer)).changed().await)
                }
            }
        }
    });
    match installed.await.or_else(|_| agent.read(check)) {
        Ok(count) => Ok(format!("routes installed: {count}\n")),
        Err(cause) => Err((StatusCode::GATEWAY_TIMEOUT, cause + "\n")),
    }
}
