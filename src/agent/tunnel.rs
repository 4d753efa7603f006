//! The tunnel's tasks: following the cluster's secret, and checking the peers.

use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::{info, warn};

use super::state::Gate;
use super::{Agent, Settings};
use crate::api::parse;
use crate::dataplane::kernel::tunnel::{Keys, Peers};
use crate::k8s::watch::{Change, Collection, Event, Failure, State, watch};

const SECRET: &str = "serviceroute-tunnel";
const SHORTEST_KEY: usize = 16;

#[derive(Clone)]
struct Key {
    current: Vec<u8>,
    previous: Option<Vec<u8>>,
}

impl Key {
    fn decode(json: &str) -> Result<Self, String> {
        let mut data = parse::<Secret>(json)?.data.unwrap_or_default();
        let mut take =
            |name| data.remove(name).map(|bytes| bytes.0).filter(|key| key.len() >= SHORTEST_KEY);
        let current =
            take("key").ok_or(format!("data.key: needs at least {SHORTEST_KEY} bytes"))?;
        Ok(Self { current, previous: take("previous") })
    }
}

/// Keeps the kernel's keys equal to the Secret's, and creates that whenever it is missing.
pub fn follow_secret(
    agent: Agent,
    client: Client,
    settings: &Settings,
    mut keys: Keys,
) -> impl Future<Output = ()> + use<> {
    let secrets = Api::<Secret>::namespaced(client.clone(), &settings.namespace);
    let collection =
        Collection::new(ApiResource::erase::<Secret>(&())).in_namespace(&settings.namespace);
    let collection = collection.with_fields(format!("metadata.name={SECRET}"));
    let events = watch(client, collection, settings.watch_timeout, |_, json| Key::decode(json));
    agent.update(|state, _| state.gates.extend((!keys.is_set()).then_some(Gate::Secret)));
    async move {
        let (mut events, mut latest, mut last_cause) = (pin!(events), None, None);
        let mut stored = State::Deleted;
        while let Some(event) = events.next().await {
            let change = match event {
                Event::Listed(mut changes) => Ok(changes.pop()),
                Event::Changed(change) => Ok(Some(change)),
                Event::Contact => Ok(None),
                Event::Failed(failure) => Err(anyhow::Error::from(failure)),
            };
            let result = match change
                .map(|change| change.map(|Change { object, .. }| stored = object))
            {
                Err(error) => Err(error),
                Ok(_) => match &stored {
                    State::Present(key) => {
                        latest = Some(key.current.clone());
                        keys.set(&key.current, key.previous.as_deref()).map_err(Into::into)
                    }
                    State::Deleted => create(&secrets, latest.clone()).await,
                    State::Undecodable => Err(anyhow::anyhow!("its key is missing or too short")),
                },
            };
            let cause = result.err().map(|error| format!("{error:#}"));
            if let Some(cause) = cause.as_ref().filter(|_| cause != last_cause) {
                warn!(secret = SECRET, ?cause, "cannot follow the tunnel's secret; retrying");
            }
            last_cause = cause;
            agent.update(|state, _| {
                let has_key = Some(keys.is_set());
                state.lease_is_stale |= std::mem::replace(&mut state.has_key, has_key) != has_key;
                // Routes within the node work without it.
                if keys.is_set() || last_cause.is_some() {
                    state.gates.remove(&Gate::Secret);
                }
            });
        }
    }
}

/// Another agent may have been quicker. Either way, the watch brings the Secret.
async fn create(secrets: &Api<Secret>, previous: Option<Vec<u8>>) -> anyhow::Result<()> {
    let mut key = vec![0; 32];
    getrandom::fill(&mut key).map_err(|error| anyhow::anyhow!("cannot draw a key: {error}"))?;
    let data = [("key", key)].into_iter().chain(previous.map(|key| ("previous", key)));
    let secret = Secret {
        metadata: ObjectMeta { name: Some(SECRET.into()), ..ObjectMeta::default() },
        data: Some(data.map(|(name, bytes)| (name.into(), ByteString(bytes))).collect()),
        ..Secret::default()
    };
    let created =
        timeout(Duration::from_secs(10), secrets.create(&PostParams::default(), &secret)).await?;
    match created.map_err(Failure::from) {
        Ok(_) => info!(secret = SECRET, "created the tunnel's secret"),
        Err(Failure::Refused { code: 409, .. }) => {}
        Err(failure) => return Err(failure).context("cannot create it"),
    }
    Ok(())
}

pub async fn check_peers(agent: Agent, mut checks: Peers) {
    agent.started().await;
    let mut ticks = interval(Peers::INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        checks.check(&agent.read(|state| state.controller.peers()));
        agent.update(|state, _| {
            state.controller.set_silent(checks.silent.clone());
            state.judged_peers.clone_from(&checks.judged);
        });
    }
}
