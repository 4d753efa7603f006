//! A node: a network namespace with a BPF filesystem, joined to the control plane and the fabric.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::objects::{Attachment, LOCATOR};
use crate::{Netns, Workload};

/// How many nodes the fabric has routes for.
const FABRIC_NODES: u8 = 4;

pub struct Node {
    pub name: String,
    /// Its BGP node ID.
    pub id: u8,
    pub netns: Netns,
    pub address: Ipv4Addr,
    bpffs: PathBuf,
    hub: Netns,
}

impl Node {
    /// The name of every node's fabric interface.
    pub const FABRIC: &str = "fabric0";

    pub(crate) fn new(name: &str, id: u8, bpffs: PathBuf) -> Self {
        let (hub, netns) = (Netns::current(), Netns::create());
        fs::create_dir(&bpffs).unwrap();
        mount(Some("bpf"), &bpffs, Some("bpf"), MsFlags::empty(), None::<&str>).unwrap();
        let (path, fabric) = (netns.path(), Self::FABRIC);
        hub.ip(&format!(
            "link add management{id} master management up type veth peer eth0 netns {path}
            link add fabric{id} master fabric mtu 9000 up type veth peer {fabric} netns {path}"
        ));
        let address = Ipv4Addr::new(10, 250, 0, id);
        let routes = (1..=FABRIC_NODES).filter(|&peer| peer != id);
        let routes: String = routes
            .map(|peer| format!("route add {LOCATOR}:{peer}::/64 via fd99::{peer}\n"))
            .collect();
        netns.ip(&format!(
            "link set lo up
            link set eth0 up
            address add {address}/24 dev eth0
            link set {fabric} addrgenmode none
            link set {fabric} mtu 1600 up
            address add fe80::99:{id}/64 dev {fabric} nodad
            address add fd99::{id}/64 dev {fabric} nodad
            {routes}"
        ));
        Self { name: name.into(), id, netns, address, bpffs, hub }
    }

    pub fn pin_dir(&self) -> PathBuf {
        self.bpffs.join("serviceroute")
    }

    /// Does what the platform's CNI would for this attachment, with a veth.
    pub fn workload(&self, attachment: &Attachment) -> Workload {
        Workload::on_veth(&self.netns, attachment)
    }

    /// The same with a tap, as for a virtual machine.
    pub fn machine(&self, attachment: &Attachment) -> Workload {
        Workload::on_tap(&self.netns, attachment)
    }

    /// At both ends of its link to the fabric.
    pub fn disable_offloads(&self) {
        self.netns.disable_offloads(Self::FABRIC);
        self.hub.disable_offloads(&format!("fabric{}", self.id));
    }
}

impl Drop for Node {
    /// The kernel would remove the links too, but not before the next node wants their names.
    fn drop(&mut self) {
        let _ = umount2(&self.bpffs, MntFlags::MNT_DETACH);
        self.hub.ip(&format!("link delete management{0}\nlink delete fabric{0}", self.id));
    }
}
