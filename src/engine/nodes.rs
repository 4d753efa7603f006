//! The cluster's nodes, as the other ends of the tunnel.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use tracing::{info, warn};

use super::{Engine, Sources};
use crate::dataplane::Via;
use crate::model::{Name, Node, NodeId};

pub struct Nodes {
    own: NodeId,
    known: HashMap<NodeId, Arc<Node>>,
    /// The peers that do not answer.
    pub silent: HashSet<NodeId>,
}

impl Nodes {
    pub fn new(own: NodeId) -> Self {
        Self { own, known: HashMap::new(), silent: HashSet::new() }
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.known.get(&id).map(Arc::as_ref)
    }
}

impl<S: Sources> Engine<S> {
    pub fn set_node(&mut self, id: NodeId, new: Option<Arc<Node>>) {
        let old = match new.clone() {
            Some(node) => self.cx.nodes.known.insert(id, node),
            None => self.cx.nodes.known.remove(&id),
        };
        if old == new || !self.cx.has_started {
            return;
        }
        // This node's own addresses and keys decide how it reaches the others.
        if id == self.cx.nodes.own && new.is_some() {
            self.write_nodes();
        } else {
            self.write_node(id);
        }
        // A route to a node counts as installed only while that node exists.
        if self.cx.ledger.leads_to(id) && old.is_some() != new.is_some() {
            self.review_routes_through(&Via::Fabric);
        }
    }

    pub(super) fn write_nodes(&mut self) {
        let own = self.cx.nodes.own;
        for id in self.cx.nodes.known.keys().copied().sorted_by_key(|&id| id != own) {
            self.write_node(id);
        }
    }

    fn write_node(&mut self, id: NodeId) {
        let [node, own] = [id, self.cx.nodes.own].map(|id| self.cx.nodes.get(id));
        let end = node.and_then(|node| node.tunnel_end(own));
        if let Err(error) = self.cx.ledger.dataplane.set_node(id, end) {
            warn!(node = ?node.map(|node| &node.name), %error, "cannot enter a node's address");
        }
    }

    /// The nodes that new flows go to through the tunnel.
    pub fn peers(&self) -> HashSet<NodeId> {
        // A set can name any number of nodes that do not exist.
        self.cx.ledger.peers().filter(|&id| self.cx.nodes.get(id).is_some()).collect()
    }

    /// The peers that do not answer, in order.
    pub fn silent_nodes(&self) -> Vec<Name> {
        let nodes = self.cx.nodes.silent.iter().filter_map(|&id| self.cx.nodes.get(id));
        nodes.map(|node| node.name.clone()).sorted().collect()
    }

    /// The UDP ports that the tunnel to and from the silent peers needs.
    pub fn silent_ports(&self, clear_port: u16) -> Vec<u16> {
        let nodes = &self.cx.nodes;
        let port_of = |id| Some(nodes.get(id)?.keys.first()?.port);
        let ports = nodes.silent.iter().flat_map(|&id| {
            port_of(id).zip(port_of(nodes.own)).map_or([clear_port; 2], Into::into)
        });
        ports.sorted().dedup().collect()
    }

    pub fn set_silent(&mut self, silent: HashSet<NodeId>) {
        if self.cx.nodes.silent == silent {
            return;
        }
        self.cx.nodes.silent = silent;
        match &self.silent_nodes()[..] {
            [] => info!("every peer answers through the tunnel"),
            nodes => warn!(
                count = nodes.len(),
                first = %nodes[0],
                "peers do not answer through the tunnel; is its UDP port open, and an agent installed there?"
            ),
        }
        self.cx.changes.report = true;
        self.review_routes_through(&Via::Fabric);
    }
}
