//! Joins the lab's objects to the pure parts, for tests that need neither server nor kernel.

use std::cell::Cell;

use jiff::Timestamp;
use lab::Family::V6;
use lab::model::Change;
use lab::objects::{Object, attachment, endpoint, policy, vpc};

use crate::api::Kind;
use crate::model::Key;
use crate::sources::attachments::store::{self, DEFAULT_BGP_NAMESPACE, Store};
use crate::sources::{Stores, Update};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

thread_local! {
    static OPERATIONS: Cell<usize> = const { Cell::new(0) };
    static IS_LOOKING: Cell<bool> = const { Cell::new(false) };
}

/// An operation is a lookup that finds its key, a selector's match, a producer's score or a slice's entry.
pub fn count_operation() {
    OPERATIONS.set(OPERATIONS.get() + 1);
}

/// A key is being hashed. That alone is not counted, since a table's random seed decides when it hashes
/// all its keys again.
pub fn begin_lookup() {
    IS_LOOKING.set(true);
}

/// A key has met its equal.
pub fn end_lookup() {
    IS_LOOKING.take().then(count_operation);
}

/// How many operations the work takes.
pub fn operations(work: impl FnOnce()) -> usize {
    let before = OPERATIONS.get();
    work();
    OPERATIONS.get() - before
}

pub fn update(change: &Change) -> Update {
    let object = change.object();
    let (kind, key) = (
        Kind::all().find(|kind| kind.name() == object.kind()).unwrap(),
        Key::new(object.namespace(), object.name()),
    );
    match change {
        Change::Put(object) => Update::decode(kind, &key, &object.to_string()).unwrap(),
        Change::Delete(_) => Update::removal(kind, key),
    }
}

pub fn attachments_update(change: &Change) -> store::Update {
    match update(change) {
        Update::Attachments(update) => update,
        other => panic!("{other:?} is not of the platform"),
    }
}

pub fn store<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Store {
    let mut stores = Stores::new(Store::new(DEFAULT_BGP_NAMESPACE, crate::model::Transport::Srv6));
    objects.into_iter().for_each(|object| stores.apply(update(&Change::Put(object.clone()))));
    stores.attachments
}

/// A tenant with one consumer on node-a, and its policy `<name>/dns`.
pub struct Tenant {
    pub vpc: Object,
    pub endpoint: Object,
    pub policy: Object,
    pub web: Object,
}

impl Tenant {
    pub fn new(name: &str, number: u16) -> Self {
        let vpc = vpc(&format!("{name}/main"), &number.to_string());
        let endpoint = endpoint(&format!("{name}/dns"), V6.service(number));
        let policy = policy("dns", &endpoint).frontend(&vpc, V6.frontend());
        Self { web: attachment("web", &vpc, "node-a").consumer(), vpc, endpoint, policy }
    }

    pub fn objects(&self) -> Vec<Object> {
        [&self.vpc, &self.endpoint, &self.policy, &self.web].map(Object::clone).into()
    }
}

pub fn resolver(name: &str, node: &str) -> Object {
    attachment(name, &lab::resolvers_vpc(), node).resolver()
}
