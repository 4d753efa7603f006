//! The other ends of the tunnel.

use std::collections::HashSet;

use itertools::Itertools;
use tracing::{info, warn};

use super::Controller;
use crate::api::Name;
use crate::dataplane::Via;
use crate::route::NodeId;

impl Controller {
    pub(super) fn write_nodes(&mut self) {
        self.inputs.pods.nodes().collect_vec().into_iter().for_each(|node| self.write_node(node));
    }

    pub(super) fn write_node(&mut self, id: NodeId) {
        let [node, own] = [id, self.inputs.node_id].map(|id| self.inputs.pods.node(id));
        let address = node.and_then(|node| node.tunnel_end(own.unwrap_or(node)));
        if let Err(error) = self.ledger.dataplane.set_node(id, address) {
            warn!(node = ?node.map(|it| &it.name), %error, "cannot enter a node's address");
        }
    }

    /// The nodes that new flows go to through the tunnel.
    pub fn peers(&self) -> HashSet<NodeId> {
        // A slice can name any number of nodes that do not exist.
        self.ledger.peers().filter(|&id| self.inputs.pods.node(id).is_some()).collect()
    }

    /// The peers that do not answer, in order.
    pub fn silent_nodes(&self) -> Vec<Name> {
        let nodes = self.ledger.silent.iter().filter_map(|&id| self.inputs.pods.node(id));
        nodes.map(|node| node.name.clone()).sorted().collect()
    }

    pub fn set_silent(&mut self, silent: HashSet<NodeId>) {
        if self.ledger.silent == silent {
            return;
        }
        self.ledger.silent = silent;
        match &self.silent_nodes()[..] {
            [] => info!("every peer answers through the tunnel"),
            nodes => warn!(
                count = nodes.len(),
                first = %nodes[0],
                "peers do not answer through the tunnel; is its UDP port open, and an agent installed there?"
            ),
        }
        self.news.report = true;
        self.review_routes_through(&Via::Fabric);
    }
}
