//! Istio's ServiceEntries, by their networks and by what their hosts resolve to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tokio::sync::watch;

use super::owners::Owners;
use crate::lookup::rule::Fields;
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name};

pub struct Entry {
    pub networks: Vec<IpNet>,
    pub hosts: Vec<Name>,
    pub fields: Fields,
}

#[derive(Default)]
pub struct Entries {
    fields: HashMap<Key, Fields>,
    networks: Owners<IpNet>,
    /// Every length ever seen, of which there are 129 at most.
    prefix_lengths: BTreeSet<u8>,
    hosts: Owners<Name>,
    /// A host is here once it has been resolved, if only to nothing.
    resolved: HashMap<Name, Vec<IpAddr>>,
    hosts_by_address: Index<IpAddr, Name>,
    untried: HashSet<Name>,
    /// Those that have been tried, and never with success.
    failing: HashSet<Name>,
    released: HashSet<Name>,
    /// Rings when the hosts change.
    changes: watch::Sender<()>,
}

impl Entries {
    pub fn set(&mut self, key: &Key, new: Option<Entry>) {
        self.fields.remove(key);
        let (networks, hosts) = new.map_or_else(Default::default, |entry| {
            self.fields.insert(key.clone(), entry.fields);
            (entry.networks, entry.hosts)
        });
        self.prefix_lengths.extend(networks.iter().map(IpNet::prefix_len));
        self.networks.set(key, networks);
        let is_new = |host: &&Name| self.hosts.first(host).is_none();
        self.untried.extend(hosts.iter().filter(is_new).cloned());
        for released in self.hosts.set(key, hosts) {
            if self.hosts.first(&released).is_none() {
                self.forget_host(&released);
                self.released.insert(released);
            }
        }
        self.changes.send_replace(());
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Name> {
        self.hosts.addresses()
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Without addresses the attempt failed, and those from before stay.
    pub fn note_resolution(&mut self, host: &Name, addresses: Option<Vec<IpAddr>>) {
        match addresses {
            _ if self.hosts.first(host).is_none() => {}
            Some(addresses) => {
                self.forget_host(host);
                addresses
                    .iter()
                    .for_each(|address| self.hosts_by_address.edit(Edit::Add, address, host));
                self.resolved.insert(host.clone(), addresses);
            }
            None => self.failing.extend(self.untried.take(host)),
        }
    }

    /// The hosts that lost their last entry since the previous call.
    pub fn take_released(&mut self) -> HashSet<Name> {
        std::mem::take(&mut self.released)
    }

    pub fn has_untried_hosts(&self) -> bool {
        !self.untried.is_empty()
    }

    pub fn are_hosts_resolved(&self) -> bool {
        self.untried.is_empty() && self.failing.is_empty()
    }

    pub fn at(&self, address: IpAddr) -> Option<(&Key, &Fields)> {
        let networks =
            self.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok());
        let by_network = networks.filter_map(|network| self.networks.first(&network.trunc()));
        let by_host = self.hosts_by_address.get(&address).filter_map(|host| self.hosts.first(host));
        self.fields.get_key_value(by_network.chain(by_host).min()?)
    }

    fn forget_host(&mut self, host: &Name) {
        self.untried.remove(host);
        self.failing.remove(host);
        for address in self.resolved.remove(host).unwrap_or_default() {
            self.hosts_by_address.edit(Edit::Remove, &address, host);
        }
    }
}
