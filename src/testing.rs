//! Joins the lab's objects to the pure parts, for tests that need neither server nor kernel.

use jiff::Timestamp;
use lab::Family::V6;
use lab::model::Change;
use lab::objects::{Object, attachment, endpoint, policy, vpc};

use crate::Key;
use crate::cell::{Cell, DEFAULT_BGP_NAMESPACE};
use crate::source::{Cells, Kind, Update};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

thread_local!(static OPERATIONS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// An operation is a lookup by key, a selector's match, a producer's score or a slice's entry.
pub fn count_operation() {
    OPERATIONS.set(OPERATIONS.get() + 1);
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

pub fn cell<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Cell {
    let mut cells = Cells::new(Cell::new(DEFAULT_BGP_NAMESPACE, crate::Transport::Srv6));
    objects.into_iter().for_each(|object| cells.apply(update(&Change::Put(object.clone()))));
    cells.platform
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
