//! One mapper for each kind of event. Each applies the change to the store, compares what policies
//! read before and after, and names those that are affected.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv6Addr;

use jiff::Timestamp;

use super::Cause;
use crate::model::{Key, Name};
use crate::sources::attachments::plan::{Choice, Health, health, judge, sid, vrf_name};
use crate::sources::attachments::store::{
    Attachment, Boundary, Endpoint, Policy, Pool, Ready, Report, Store, Update, Vpc,
};

/// What an event changed for one policy.
pub enum Effect {
    /// One consumer came, went or changed.
    Consumer(Key),
    /// The producers or their health changed, and the consumers did not.
    Producers,
    /// Anything may have changed.
    Whole,
}

type Effects = Vec<(Key, Effect)>;

pub fn apply(store: &mut Store, update: Update, now: Timestamp) -> (Cause, Effects) {
    match update {
        Update::Attachment(key, new) => {
            let old = store.set_attachment(&key, new);
            let versions = [old.as_deref(), store.attachments().get(&key)];
            (Cause::Attachment, attachment(store, &key, versions))
        }
        Update::Endpoint(key, new) => (Cause::Endpoint, endpoint(store, &key, new)),
        Update::Vpc(key, new) => (Cause::Vpc, vpc(store, &key, new)),
        Update::Report(key, new) => (Cause::Report, report(store, &key, new, now)),
        Update::Policy(key, new) => (Cause::Policy, policy(store, &key, new)),
        Update::Router(..) | Update::Vrf(..) => (Cause::Bgp, bgp(store, update, now)),
    }
}

/// The effects of the clock moving from `before` to `now`.
pub fn time(store: &Store, before: Timestamp, now: Timestamp) -> Effects {
    let started_or_ended =
        crossed(store, before, now).into_iter().filter_map(|boundary| match boundary {
            Boundary::Authorization(policy) => Some((policy.clone(), Effect::Whole)),
            Boundary::Expiry(_) => None,
        });
    let subjects = expiring(store, store.health_time(before), store.health_time(now));
    started_or_ended.chain(health_changes(store, &healths(store, &subjects, before), now)).collect()
}

/// The effects of letting reports age up to another time.
pub fn horizon(store: &mut Store, horizon: Timestamp, now: Timestamp) -> Effects {
    let before = healths(store, &expiring(store, store.health_time(now), horizon.min(now)), now);
    store.set_health_horizon(horizon);
    health_changes(store, &before, now)
}

fn crossed(store: &Store, from: Timestamp, to: Timestamp) -> BTreeSet<&Boundary> {
    let crossed =
        store.boundaries_after(from.min(to)).take_while(|(time, _)| *time <= from.max(to));
    crossed.map(|(_, boundary)| boundary).collect()
}

fn expiring(store: &Store, from: Timestamp, to: Timestamp) -> Vec<Subject> {
    subjects(crossed(store, from, to).into_iter().filter_map(|boundary| match boundary {
        Boundary::Expiry(report) => store.reports().get(report),
        Boundary::Authorization(_) => None,
    }))
}

pub fn policies_of<'a>(store: &'a Store, pool: &'a Pool) -> impl Iterator<Item = &'a Key> {
    pool.endpoints().flat_map(|endpoint| store.policies().of_endpoint(endpoint))
}

fn whole<'a>(changed: bool, policies: impl IntoIterator<Item = &'a Key>) -> Effects {
    policies.into_iter().filter(|_| changed).map(|policy| (policy.clone(), Effect::Whole)).collect()
}

fn policy(store: &mut Store, key: &Key, new: Option<Box<Policy>>) -> Effects {
    let old = store.set_policy(key, new);
    whole(old.as_deref() != store.policies().get(key), [key])
}

fn vpc(store: &mut Store, key: &Key, new: Option<Vpc>) -> Effects {
    let old = store.set_vpc(key, new);
    whole(old.as_ref() != store.vpc(key), store.policies().of_vpc(key))
}

fn endpoint(store: &mut Store, key: &Key, new: Option<Box<Endpoint>>) -> Effects {
    let as_policies_see_it = |endpoint: Box<Endpoint>| Endpoint { health_check: None, ..*endpoint };
    let old = store.set_endpoint(key, new.clone());
    whole(
        old.map(as_policies_see_it) != new.map(as_policies_see_it),
        store.policies().of_endpoint(key),
    )
}

/// `versions` is the old and the new object.
fn attachment(store: &Store, key: &Key, versions: [Option<&Attachment>; 2]) -> Effects {
    let [old, new] = versions.map(|version| version.and_then(Attachment::ready));
    let both = old.zip(new);
    // Labels and the VPC's name matter only through what they match.
    let same_consumer = both.is_some_and(|(old, new)| {
        (&old.uid, &old.node, &old.interface, &old.vpc_identity)
            == (&new.uid, &new.node, &new.interface, &new.vpc_identity)
    });
    let same_producer =
        same_consumer && both.is_some_and(|(old, new)| old.addresses == new.addresses);
    if same_producer
        && both.is_some_and(|(old, new)| old.labels == new.labels && old.vpc == new.vpc)
    {
        return Effects::new();
    }

    let consumes = |version: Option<Ready<'_>>| {
        version
            .into_iter()
            .flat_map(|ready| store.policies_selecting(ready))
            .map(|policy| &policy.key)
            .collect()
    };
    let produces = |version: Option<Ready<'_>>| {
        let counting = |ready| {
            store
                .pools_matching(Ready::get(ready))
                .into_iter()
                .filter(move |pool| pool.counts(ready))
        };
        version.into_iter().flat_map(counting).flat_map(|pool| policies_of(store, pool)).collect()
    };
    let consumer = affected(consumes(old), consumes(new), same_consumer)
        .map(|policy| (policy, Effect::Consumer(key.clone())));
    let producer = affected(produces(old), produces(new), same_producer)
        .map(|policy| (policy, Effect::Producers));
    consumer.chain(producer).collect()
}

/// The policies in either set, or in only one of them if the attachment looks the same to those in both.
fn affected<'a>(
    old: BTreeSet<&'a Key>,
    new: BTreeSet<&'a Key>,
    looks_the_same: bool,
) -> impl Iterator<Item = Key> {
    if looks_the_same { &old ^ &new } else { &old | &new }.into_iter().cloned()
}

/// An endpoint and one of its producers.
type Subject = (Key, Key);

fn report(store: &mut Store, key: &Key, new: Option<Box<Report>>, now: Timestamp) -> Effects {
    let versions = store.reports().get(key).into_iter().chain(new.as_deref());
    let before = healths(store, &subjects(versions), now);
    store.set_report(key, new);
    health_changes(store, &before, now)
}

fn subjects<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Vec<Subject> {
    let of = |report: &'a Report| {
        report.entries.iter().map(|entry| (report.endpoint.clone(), entry.producer.clone()))
    };
    reports.into_iter().flat_map(of).collect()
}

/// The health of those subjects that really are producers of a Spread endpoint.
fn healths<'a>(
    store: &Store,
    subjects: impl IntoIterator<Item = &'a Subject>,
    now: Timestamp,
) -> BTreeMap<Subject, Health> {
    let health_of = |subject: &Subject| {
        let endpoint = store.endpoint(&subject.0).filter(|endpoint| endpoint.is_spread())?;
        let producer = store.attachments().ready(&subject.1)?;
        let counts = store.pool(endpoint)?.on(&producer.node).any(|key| *key == producer.key);
        counts.then(|| (subject.clone(), health(store, endpoint, producer, now)))
    };
    subjects.into_iter().filter_map(health_of).collect()
}

fn health_changes(store: &Store, before: &BTreeMap<Subject, Health>, now: Timestamp) -> Effects {
    let after = healths(store, before.keys(), now);
    let changed = before.iter().filter(|&(subject, health)| after.get(subject) != Some(health));
    let endpoints: BTreeSet<&Key> = changed.map(|((endpoint, _), _)| endpoint).collect();
    let policies =
        endpoints.into_iter().flat_map(|endpoint| store.policies().of_endpoint(endpoint));
    policies.map(|policy| (policy.clone(), Effect::Producers)).collect()
}

fn bgp(store: &mut Store, update: Update, now: Timestamp) -> Effects {
    let sid_of = |store: &Store, key: &Key| {
        store.attachments().get(key).and_then(|attachment| sid(store, attachment).ok())
    };
    let before: HashMap<Key, Option<Ipv6Addr>> = behind_bgp_object(store, &update)
        .into_iter()
        .map(|key| (key.clone(), sid_of(store, key)))
        .collect();
    store.apply(update);
    let changed = before.iter().filter(|&(key, sid)| sid_of(store, key) != *sid);
    remote_paths(store, &changed.map(|(key, _)| key).collect(), now)
}

/// The attachments whose SID a router or VRF could give.
pub fn behind_bgp_object<'a>(store: &'a Store, update: &Update) -> Vec<&'a Key> {
    let on = |node: &str| store.attachments().on(node);
    match update {
        Update::Router(key, new) => {
            let nodes: BTreeSet<&Name> = store
                .router(key.name())
                .into_iter()
                .chain(new)
                .map(|router| &router.node)
                .collect();
            nodes.into_iter().flat_map(|node| on(node)).map(|attachment| &attachment.key).collect()
        }
        Update::Vrf(key, _) => {
            let (_, node) = key.name().split_once('-').unwrap_or_default();
            on(node)
                .filter(|attachment| vrf_name(attachment).as_deref() == Some(key.name()))
                .map(|attachment| &attachment.key)
                .collect()
        }
        _ => Vec::new(),
    }
}

/// Each policy with a remote path, served or not, that has one of these at an end.
fn remote_paths(store: &Store, ends: &BTreeSet<&Key>, now: Timestamp) -> Effects {
    /// A Spread path costs a score for each producer. Past so many, the suspects count as affected.
    const MOST_SCORES: usize = 16_384;

    // `None` stands for all of a policy's consumers.
    let mut suspects: BTreeMap<&Key, Option<Vec<Ready<'_>>>> = BTreeMap::new();
    let mut selections = BTreeSet::new();
    for end in ends.iter().filter_map(|key| store.attachments().ready(key)) {
        for policy in store.policies_selecting(end) {
            suspects.entry(&policy.key).or_default().get_or_insert_default().push(end);
        }
        selections.extend(store.selections_matching(end.get()));
    }
    for pool in selections.iter().filter_map(|selection| store.pool_of(selection)) {
        let is_first = pool.first().is_some_and(|first| ends.contains(first));
        let may_be_chosen =
            |key: &&Key| is_first || store.endpoint(key).is_some_and(Endpoint::is_spread);
        let served = pool
            .endpoints()
            .filter(may_be_chosen)
            .flat_map(|key| store.policies().of_endpoint(key));
        suspects.extend(served.map(|policy| (policy, None)));
    }

    let (mut effects, mut scores) = (Effects::new(), 0);
    for (key, consumers) in suspects {
        let service = store.policies().get(key).and_then(|policy| judge(store, policy, now).ok());
        let Some(service) = service.filter(|service| service.endpoint.crosses_nodes()) else {
            continue;
        };
        let mut is_affected = |consumer: &Ready<'_>| {
            let is_spread = service.endpoint.is_spread();
            scores += if is_spread { service.pool.size() } else { 0 };
            is_spread && scores > MOST_SCORES
                || matches!(service.choose(*consumer), Some(Choice::Remote(producer))
                    if ends.contains(&consumer.key) || ends.contains(&producer.key))
        };
        let found: Vec<_> = match consumers {
            Some(consumers) => {
                let affected = consumers.into_iter().filter(is_affected);
                affected.map(|consumer| Effect::Consumer(consumer.key.clone())).collect()
            }
            None => store
                .consumers(service.policy)
                .find(&mut is_affected)
                .map(|_| Effect::Producers)
                .into_iter()
                .collect(),
        };
        effects.extend(found.into_iter().map(|effect| (key.clone(), effect)));
    }
    effects
}
