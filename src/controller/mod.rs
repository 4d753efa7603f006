//! One node's routes, kept equal to its part of the plan. Synchronous: the agent feeds it events and
//! runs its reconciles, and tests do the same without a server or a kernel.
//!
//! `policies` and `pods` each turn one source's events into work for the `queue`, and its plan into
//! routes for the `ledger`, which alone writes them to the kernel.

mod audit;
mod document;
mod findings;
mod inputs;
mod ledger;
mod metrics;
mod nodes;
mod pods;
mod policies;
mod queue;
mod view;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tracing::debug;

pub use findings::{Findings, Judgement};
pub use inputs::Probed;
pub use pods::Sandbox;
pub use queue::{Lane, Subject};
pub use view::Trouble;

use crate::Key;
use crate::cell::Cell;
use crate::dataplane::{Dataplane, LinkEvent, NotInstalled, Via};
use crate::requeue::{Cause, Mode};
use crate::source::Update;
use crate::step::{Pace, Step};
use inputs::Inputs;
use ledger::Ledger;
use metrics::Metrics;
use pods::Pods;
use policies::Policies;
use queue::{Item, Queue, Scope};

/// How many reconciles one event may have run at once, and how many consumers each may cover.
const HURRIED: usize = 16;

pub struct Controller {
    inputs: Inputs,
    queue: Queue,
    /// The urgent work of the last event, each with the consumer that made it so.
    urgent: Vec<(Subject, Option<Key>)>,
    policies: Policies,
    pods: Pods,
    ledger: Ledger,
    /// The policies and routes that were deleted last, latest first.
    revoked: VecDeque<Key>,
    news: News,
    has_started: bool,
    pace: Pace,
    metrics: Metrics,
}

/// What changed that the rest of the agent waits for.
#[derive(Default)]
pub struct News {
    /// Policies and routes whose status may need writing, and how soon.
    pub statuses: BTreeMap<Key, Lane>,
    /// Attachments whose routes may have changed.
    pub consumers: Vec<Key>,
    pub every_consumer: bool,
    /// What the agent reports of itself.
    pub report: bool,
}

impl News {
    fn note_status(&mut self, key: &Key, lane: Lane) {
        let noted = self.statuses.entry(key.clone()).or_insert(lane);
        *noted = lane.min(*noted);
    }
}

/// A reconcile that should be tried again.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failed(NotInstalled);

impl Controller {
    pub fn new(
        node: &str,
        cell: Cell,
        mode: Mode,
        dataplane: Box<dyn Dataplane>,
        registry: &mut Registry,
    ) -> Self {
        Self {
            inputs: Inputs::new(node, cell, mode),
            queue: Queue::default(),
            urgent: Vec::new(),
            policies: Policies::default(),
            pods: Pods::default(),
            ledger: Ledger::new(dataplane),
            revoked: VecDeque::new(),
            news: News::default(),
            has_started: false,
            pace: Pace::AGENT,
            metrics: Metrics::new(registry),
        }
    }

    /// The first pass, once every store has synced: all claims, then all routes, then the sweep.
    pub fn start(&mut self, now: Timestamp) {
        self.inputs.tracker.begin(now);
        self.write_nodes();
        self.bind_attachments();
        self.index_pods();
        for subject in self.subjects() {
            let started = Instant::now();
            // No consumer was planned before this pass, so none needs planning twice in it.
            self.update(&subject, Item::new(Scope::Everything, Lane::Bulk, 0));
            let succeeded = self.retry(&subject).is_ok();
            self.metrics.reconciled(&subject, None, started, false, succeeded);
            if !succeeded {
                self.queue.push_retry(&subject);
            }
        }
        self.queue_failed_sets();
        (self.has_started, self.news.report) = (true, true);
        let unhooked = self.ledger.dataplane.take_over();
        self.requeue_routes_through(&unhooked, Instant::now());
    }

    /// Applies one event, or all of a list's at once so that no half-applied state is acted on.
    pub fn apply(&mut self, updates: impl IntoIterator<Item = Update>, now: Timestamp) {
        if !self.has_started {
            return updates.into_iter().for_each(|update| self.inputs.load(update));
        }
        let received = Instant::now();
        self.advance(now);
        for update in updates {
            match update {
                Update::Platform(update) => self.apply_to_policies(update, received),
                Update::Pods(update) => self.apply_to_pods(update, received),
            }
        }
        self.settle_policies();
    }

    /// Moves the clock, and requeues what the deadlines on the way concern.
    pub fn advance(&mut self, now: Timestamp) {
        let before = self.inputs.tracker.now();
        let requeues = self.inputs.tracker.advance(now);
        self.cross_policy_deadlines(requeues);
        self.cross_route_deadlines(before.min(now), before.max(now));
    }

    pub fn apply_link_event(&mut self, event: LinkEvent) {
        let received = Instant::now();
        let changed = self.ledger.dataplane.apply_link_event(event);
        self.requeue_routes_through(&changed, received);
    }

    /// Takes note of the interfaces that were being hooked.
    pub fn follow_hooks(&mut self) {
        let [hooked, failed] = self.ledger.dataplane.take_hooked();
        hooked.iter().for_each(|via| self.review_routes_through(via));
        self.requeue_routes_through(&failed, Instant::now());
    }

    /// Does a bounded amount of the urgent work at once, which the reconciler's timer would delay.
    pub fn hurry(&mut self) {
        let mut step = self.step();
        for (subject, consumer) in
            std::mem::take(&mut self.urgent).into_iter().take_while(|_| step.take())
        {
            let is_small = self.queue.scope(&subject).map(|scope| scope.is_within(HURRIED));
            match (is_small, &subject, consumer) {
                (None, ..) => {}
                (Some(false), Subject::Policy(_), Some(consumer)) => {
                    self.sync_consumer(&consumer, Lane::Urgent);
                }
                _ if self.reconcile(&subject).is_err() => self.queue.push_retry(&subject),
                _ => {}
            }
        }
    }

    /// The next subject to give to the reconciler, if its window has room.
    pub fn hand_out(&mut self) -> Option<Subject> {
        self.queue.hand_out()
    }

    /// Reconciles a subject that was handed out, or retries one that failed.
    pub fn reconcile(&mut self, subject: &Subject) -> Result<(), Failed> {
        let started = Instant::now();
        let item = self.queue.take(subject);
        let has_failed_before = self.has_failed(subject);
        let queued = item.as_ref().map(|item| item.since);
        let went_in = item.is_some_and(|item| self.update(subject, item));
        let result = self.retry(subject);
        self.settle_policies();
        self.queue_failed_sets();
        // Otherwise it was hurried after it had been handed out.
        if queued.is_some() || has_failed_before {
            self.metrics.reconciled(subject, queued, started, went_in, result.is_ok());
        }
        result.map_err(Failed)
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    /// Returns whether there is more to tidy.
    pub fn tidy(&mut self) -> bool {
        self.ledger.dataplane.tidy()
    }

    /// The first pass has the thread to itself.
    fn step(&self) -> Step {
        if self.has_started { self.pace } else { Pace::UNBOUNDED }.step()
    }

    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    fn update(&mut self, subject: &Subject, item: Item) -> bool {
        let step = &mut self.step();
        match subject {
            Subject::Policy(policy) => self.update_policy(policy, item, step),
            Subject::Route(route) => self.update_route(route, item, step),
            Subject::Pod(pod) => self.sync_pod(*pod),
            Subject::Claims => {
                self.check_backlog(step);
                false
            }
            Subject::Set(set) => {
                self.ledger.refresh(*set, &self.inputs);
                false
            }
        }
    }

    fn has_failed(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Policy(policy) => self.policies.has_failures(policy),
            Subject::Route(_) | Subject::Claims => false,
            Subject::Pod(pod) => self.pod_failure(*pod).is_some(),
            Subject::Set(set) => self.ledger.set_failure(*set).is_some(),
        }
    }

    /// Tries again whatever the subject has left failed.
    fn retry(&mut self, subject: &Subject) -> Result<(), NotInstalled> {
        if !self.has_failed(subject) {
            return Ok(());
        }
        let failure = match subject {
            Subject::Policy(policy) => self.retry_policy(policy),
            Subject::Route(_) | Subject::Claims => None,
            Subject::Pod(pod) => {
                self.sync_pod(*pod);
                self.pod_failure(*pod)
            }
            Subject::Set(set) => {
                self.ledger.mark_stale(*set);
                self.ledger.refresh(*set, &self.inputs);
                self.ledger.set_failure(*set)
            }
        };
        failure.map_or(Ok(()), Err)
    }

    fn enqueue(&mut self, subject: Subject, scope: Scope, lane: Lane, cause: Cause, at: Instant) {
        let consumer = scope.only_consumer().cloned();
        debug!(
            policy = subject.policy().map(tracing::field::display),
            subject = subject.policy().is_none().then(|| tracing::field::display(&subject)),
            consumer = consumer.as_ref().map(tracing::field::display),
            %cause,
            "requeued"
        );
        let is_new = self.queue.push(&subject, scope, lane, at);
        self.metrics.requeued(&subject, cause, is_new);
        let is_small = consumer.is_some() || matches!(subject, Subject::Pod(_) | Subject::Set(_));
        if lane == Lane::Urgent && is_small && self.urgent.len() < HURRIED {
            self.urgent.push((subject, consumer));
        }
    }

    /// Has a set written again, if any route here uses it.
    fn requeue_set(&mut self, set: crate::route::SetId, cause: Cause, at: Instant) {
        if self.ledger.mark_stale(set) {
            self.enqueue(Subject::Set(set), Scope::Everything, Lane::Urgent, cause, at);
        }
    }

    fn note_presence(&mut self, key: &Key, was_held: bool, is_held: bool) {
        const REMEMBERED: usize = 16;
        if is_held && let Some(place) = self.revoked.iter().position(|it| it == key) {
            self.revoked.remove(place);
            self.news.report = true;
        } else if was_held && !is_held {
            self.revoked.push_front(key.clone());
            self.revoked.truncate(REMEMBERED);
            self.news.report = true;
        }
    }

    fn queue_failed_sets(&mut self) {
        for set in self.ledger.take_newly_failed_sets() {
            self.queue.push_retry(&Subject::Set(set));
        }
    }

    fn requeue_routes_through(&mut self, changed: &[Via], at: Instant) {
        self.requeue_policies_through(changed, at);
        for via in changed {
            if let Via::Pod(pod) = via {
                self.requeue_pod(*pod, Cause::Interface, at);
            }
        }
    }
}
