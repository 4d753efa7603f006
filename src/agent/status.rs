//! Writes to the API server what the sources have to say, one request at a time.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::Client;
use tokio::time::sleep;
use tracing::warn;

use super::Agent;
use super::controller::{Controller, source_of};
use super::state::State;
use crate::k8s::status::{Moment, Need, Reviewer, StoredStatus, Subject, Topic, Write, condition};
use crate::sources::attachments::probes::Prober;
use crate::sources::attachments::status::{acknowledgment, report};

/// Keeps a node to 50 status writes a second, and to fewer when the API server is slow.
const WRITE_GAP: Duration = Duration::from_millis(20);

pub async fn keep_writing(agent: Agent, client: Client, ack_ttl: SignedDuration) {
    agent.started().await;
    loop {
        let (subject, write) = agent.until(|state, now| next_write(state, ack_ttl, now)).await;
        let result = write.send(&client).await;
        agent.update(|state, now| state.outbox.finish(subject, &write, &result, now));
        if let (Ok(_), Some(event)) = (result, write.follow_up)
            && let Err(failure) = event.send(&client).await
        {
            warn!(cause = ?failure.to_string(), "cannot post an Event");
        }
        sleep(WRITE_GAP).await;
    }
}

fn next_write(
    state: &mut State,
    ack_ttl: SignedDuration,
    now: Timestamp,
) -> Result<(Subject, Write), Option<Timestamp>> {
    let moment = Moment { node: &state.node, is_current: state.watches.are_current(), now };
    let reviews = Reviews { controller: &state.controller, prober: &state.prober, ack_ttl, moment };
    state.outbox.next(&reviews, now)
}

struct Reviews<'a> {
    controller: &'a Controller,
    prober: &'a Prober,
    ack_ttl: SignedDuration,
    moment: Moment<'a>,
}

impl Reviewer for Reviews<'_> {
    fn version(&self, (topic, key): &Subject) -> Option<&str> {
        let report = self.controller.sources.attachments.store().reports().get(key);
        report.filter(|_| *topic == Topic::Report).map(|report| &*report.resource_version)
    }

    fn review(&self, (topic, key): &Subject, stored: Option<&StoredStatus>) -> Need {
        let Self { controller, prober, ack_ttl, moment } = *self;
        let attachments = &controller.sources.attachments;
        match (*topic, stored) {
            (Topic::Report, _) => report::review(key, attachments.store(), prober, moment),
            (Topic::Condition(kind), Some(stored)) => {
                let source = controller.source(source_of(kind));
                let disputable_until = source.disputable_until(key, moment.now);
                condition::review(key, stored, source.judgement(key), disputable_until, moment)
            }
            (Topic::Acknowledgment, Some(stored)) => {
                acknowledgment::review(key, stored, ack_ttl, attachments, &controller.cx, moment)
            }
            (_, None) => Need::Nothing,
        }
    }
}
