//! Real parts for serviceroute's tests, demo and benchmarks: etcd and kube-apiserver, network
//! namespaces for nodes and workloads, and the agent as a process.
//!
//! The lab knows the product only from outside. Its calls block, and panic with the cause when they
//! fail. Whatever it starts dies with the thread that started it, even after a panic or Ctrl-C.

#![allow(missing_docs)]

mod agent;
mod api;
pub mod assets;
pub mod builtin;
mod cni;
mod control_plane;
pub mod differential;
pub mod dns;
mod http;
pub mod kube_proxy;
pub mod model;
mod netns;
mod node;
pub mod nri;
pub mod objects;
mod outside;
pub mod pods;
mod process;
mod relay;
mod sandbox;
mod socket;
mod tap;
mod tenant;
mod traffic;
mod wire;
mod workload;

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use agent::{Agent, AgentSetup};
pub use api::{Api, Refusal};
pub use cni::Cni;
pub use control_plane::ControlPlane;
pub use http::{Http, Metrics};
pub use netns::Netns;
pub use node::Node;
pub use outside::Outside;
pub use pods::Pod;
pub use process::{Background, Janitor, Process, Signal, process_status, run};
pub use relay::Relay;
pub use sandbox::can_isolate;
pub use socket::close;
pub use tenant::{Family, Instance, Tenant, resolvers_vpc};
pub use traffic::Traffic;
pub use wire::Wire;
pub use workload::Workload;

use sandbox::Sandbox;

/// How long anything may take. It is generous, since it only ever ends a test that has failed.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// A control plane with the product's CRDs and RBAC.
pub struct Lab {
    pub api: Api,
    pub control_plane: ControlPlane,
    binary: PathBuf,
    nodes: Cell<u8>,
    /// They keep pods' network namespaces alive.
    mounts: RefCell<Vec<PathBuf>>,
    /// Last, so that it outlives everything in it.
    sandbox: Sandbox,
}

pub struct LookupServer {
    pub process: Process,
    pub http: Http,
}

impl Lab {
    /// With root, this moves the calling thread to network and mount namespaces of its own.
    pub fn start(binary: impl Into<PathBuf>) -> Self {
        let lab = Self::without_crds(binary);
        lab.install_crds();
        lab
    }

    pub fn without_crds(binary: impl Into<PathBuf>) -> Self {
        // Fetching needs the machine's network, which the sandbox shuts out.
        assets::directory();
        let (machine, sandbox) = (Netns::current(), Sandbox::enter());
        let control_plane = ControlPlane::of_host(&sandbox, &machine)
            .unwrap_or_else(|| ControlPlane::start(&sandbox));
        let api = control_plane.api();
        api.apply_all(["agent", "lookup"].into_iter().flat_map(rbac));
        api.apply_all(
            ["config/agent/lease.yaml", "config/pods/rbac.yaml"]
                .iter()
                .flat_map(|it| objects::read(&repository().join(it))),
        );
        Self {
            api,
            control_plane,
            binary: binary.into(),
            nodes: Cell::new(0),
            mounts: RefCell::default(),
            sandbox,
        }
    }

    pub fn install_crds(&self) {
        let files = ["crds/owned.yaml", "crds/platform/platform.yaml"];
        self.install(files.iter().flat_map(|file| objects::read(&repository().join(file))));
    }

    /// Applies CRDs, and waits until their kinds are served.
    pub fn install(&self, crds: impl IntoIterator<Item = objects::Object>) {
        for crd in crds.into_iter().map(|crd| self.api.apply(&crd)).collect::<Vec<_>>() {
            let [group, version, plural] =
                ["/spec/group", "/spec/versions/0/name", "/spec/names/plural"]
                    .map(|pointer| crd.pointer(pointer).and_then(|it| it.as_str()).unwrap());
            let path = format!("/apis/{group}/{version}/{plural}?timeout=20s");
            within(PATIENCE * 2, || {
                self.api.request("GET", &path, None).inspect_err(|refusal| {
                    // Rarely, the server's new connection to etcd for a kind hangs.
                    if matches!(refusal.code, 0 | 504) && self.control_plane.is_own() {
                        self.control_plane.restart();
                    }
                })
            });
        }
    }

    /// Deletes every object of the kinds that the product reads or writes, so that the lab can be used again.
    pub fn reset(&self) {
        self.api.delete_everything();
        self.nodes.set(0);
        for file in self.mounts.take() {
            nix::mount::umount2(&file, nix::mount::MntFlags::MNT_DETACH).unwrap();
        }
    }

    /// A node on the management network and the fabric. Nodes are numbered from 1 in this order.
    pub fn node(&self, name: &str) -> Node {
        self.nodes.set(self.nodes.get() + 1);
        Node::new(name, self.nodes.get(), self.path("pins"))
    }

    /// An agent with the real dataplane.
    pub fn agent<'a>(&'a self, node: &'a Node) -> AgentSetup<'a> {
        AgentSetup::new(self, &node.name, Some(node))
    }

    /// An agent with `--dry-run`, which needs no privileges.
    pub fn dry_run(&self, node: &str) -> AgentSetup<'_> {
        AgentSetup::new(self, node, None)
    }

    /// Returns once it listens.
    pub fn lookup_server(&self, kubeconfig: PathBuf, flags: &[&str]) -> LookupServer {
        let mut command = self.serviceroute();
        command.args(["lookup-server", "--listen=127.0.0.1:0", "--log-format=json"]).args(flags);
        let mut process =
            Process::spawn(command.env("KUBECONFIG", kubeconfig), self.path("lookup.log"));
        LookupServer {
            http: Http::new(process.wait_for_start()["listen"].as_str().unwrap()),
            process,
        }
    }

    /// The product's binary, as the cluster's administrator.
    pub fn serviceroute(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("KUBECONFIG", self.control_plane.kubeconfig("admin"));
        command
    }

    /// A fresh path that is removed with the lab.
    pub fn path(&self, name: &str) -> PathBuf {
        self.sandbox.path(name)
    }
}

/// The shipped ClusterRole of `agent` or `lookup`, and its binding.
pub fn rbac(account: &str) -> [objects::Object; 2] {
    let mut all = objects::read(&repository().join(format!("config/{account}/rbac.yaml")));
    all.retain(|object| object["kind"] != "ServiceAccount");
    all.try_into().unwrap()
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Tries `check` until it gives `Ok`, and panics with its last error after `patience`.
#[track_caller]
pub fn within<T, E: Debug>(patience: Duration, mut check: impl FnMut() -> Result<T, E>) -> T {
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) if started.elapsed() > patience => {
                panic!("still not so after {patience:?}: {error:#?}")
            }
            Err(_) => sleep((started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        }
    }
}

const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[track_caller]
pub fn eventually<T, E: Debug>(check: impl FnMut() -> Result<T, E>) -> T {
    within(PATIENCE, check)
}

/// Waits until `look` gives a value that passes `test`.
#[track_caller]
pub fn until<T: Debug>(mut look: impl FnMut() -> T, test: impl Fn(&T) -> bool) -> T {
    eventually(|| {
        let value = look();
        if test(&value) { Ok(value) } else { Err(value) }
    })
}

#[track_caller]
pub fn until_eq<T: Debug + PartialEq<U>, U: Debug>(mut look: impl FnMut() -> T, expected: U) {
    eventually(|| match look() {
        value if value == expected => Ok(()),
        value => Err(format!("{value:?} is not {expected:?}")),
    });
}
