//! Has kube-runtime's `applier` run the reconciles and their retries.

use std::borrow::Cow;
use std::collections::HashMap;
use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::ClusterResourceScope;
use kube::runtime::controller::{Action, Config, applier};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use tracing::warn;

use super::Agent;
use crate::engine::{Failed, Subject};
use crate::model::clock::backoff;

/// Each turn wakes every other task, which costs more than most reconciles do.
const TURN: Duration = Duration::from_micros(500);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// Stands in for a subject in the applier's store. The applier drops a trigger for an object that its
/// store lacks, and a deleted policy must be reconciled too.
#[derive(Clone)]
struct Ticket {
    subject: Subject,
    metadata: ObjectMeta,
}

struct Context {
    agent: Agent,
    tickets: Mutex<Writer<Ticket>>,
    failures: Mutex<HashMap<Subject, u32>>,
    /// When the current turn began. The applier would run all that is due in one go; in turns, events
    /// get in between.
    turn: tokio::sync::Mutex<Instant>,
}

pub async fn run(agent: Agent) {
    let mut tickets = Writer::default();
    tickets.apply_watcher_event(&Event::InitDone);
    let store = tickets.as_reader();
    let (failures, turn) = (Mutex::default(), Instant::now().into());
    let context = Arc::new(Context { agent, tickets: Mutex::new(tickets), failures, turn });
    let triggers = stream::unfold(context.clone(), async |context| {
        let subject = context.agent.until(|state, _| state.controller.hand_out().ok_or(None)).await;
        let ticket = Ticket::new(subject);
        let trigger = ObjectRef::from_obj(&ticket);
        context.tickets.lock().apply_watcher_event(&Event::Apply(ticket));
        Some((Ok::<_, Infallible>(trigger), context))
    });
    let reconciler =
        |ticket: Arc<Ticket>, context: Arc<Context>| Box::pin(reconcile(ticket, context));
    applier(reconciler, retry, context, store, triggers, Config::default())
        .for_each(|_| ready(()))
        .await;
}

async fn reconcile(ticket: Arc<Ticket>, context: Arc<Context>) -> Result<Action, Failed> {
    let mut turn = context.turn.lock().await;
    if turn.elapsed() >= TURN {
        tokio::task::yield_now().await;
        *turn = Instant::now();
    }
    context.agent.update(|state, _| state.controller.reconcile(&ticket.subject))?;
    context.failures.lock().remove(&ticket.subject);
    context.tickets.lock().apply_watcher_event(&Event::Delete(Ticket::clone(&ticket)));
    Ok(Action::await_change())
}

fn retry(ticket: Arc<Ticket>, error: &Failed, context: Arc<Context>) -> Action {
    let mut failures = context.failures.lock();
    let failures = failures.entry(ticket.subject.clone()).or_default();
    *failures = failures.saturating_add(1);
    warn!(subject = %ticket.subject, %error, failures, "cannot install or withdraw a route; retrying");
    Action::requeue(backoff(*failures, FIRST_RETRY, LONGEST_RETRY))
}

impl Ticket {
    fn new(subject: Subject) -> Self {
        Self {
            metadata: ObjectMeta { name: Some(subject.to_string()), ..ObjectMeta::default() },
            subject,
        }
    }
}

impl Resource for Ticket {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Ticket".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "tickets".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
