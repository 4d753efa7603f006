//! A temporary directory and, with root, the hub: a private network that joins the nodes.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::{Janitor, Netns, close};

pub const HUB_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 250, 0, 254);
const PRIVATE: CloneFlags = CloneFlags::CLONE_NEWNET.union(CloneFlags::CLONE_NEWNS);

pub struct Sandbox {
    /// Where the control plane listens.
    pub address: IpAddr,
    directory: PathBuf,
    paths: AtomicU32,
    _janitor: Janitor,
}

/// Whether this process may make namespaces.
pub fn can_isolate() -> bool {
    std::thread::spawn(|| unshare(PRIVATE).is_ok()).join().unwrap()
}

impl Sandbox {
    pub fn enter() -> Self {
        let directory = tempfile::Builder::new().prefix("serviceroute-").tempdir().unwrap().keep();
        let janitor = Janitor::new(r#"rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#, &directory);
        let mut address = Ipv4Addr::LOCALHOST.into();
        if unshare(PRIVATE).is_ok() {
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
            Netns::current().ip(&format!(
                "link set lo up
                link add management up type bridge mcast_snooping 0
                link add fabric up mtu 9000 type bridge mcast_snooping 0
                link set management address 02:00:00:00:00:fe
                address add {HUB_ADDRESS}/24 dev management"
            ));
            address = HUB_ADDRESS.into();
        }
        Self { address, directory, paths: AtomicU32::new(0), _janitor: janitor }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        let folder = self.directory.join(self.paths.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&folder).unwrap();
        folder.join(name)
    }

    /// Ports that differ from each other and were free a moment ago.
    pub fn free_ports<const N: usize>(&self) -> [u16; N] {
        let listeners = [(); N].map(|()| TcpListener::bind((self.address, 0)).unwrap());
        let ports = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
        listeners.into_iter().for_each(close);
        ports
    }
}
