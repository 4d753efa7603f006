//! The agent as a process.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::libc::{PR_CAPBSET_DROP, c_ulong, prctl};
use serde_json::Value;

use crate::objects::Object;
use crate::{Http, Lab, Node, PATIENCE, Process};

pub struct AgentSetup<'a> {
    lab: &'a Lab,
    node: Option<&'a Node>,
    command: Command,
    expects_repairs: bool,
}

pub struct Agent {
    pub process: Process,
    /// `/metrics`, `/healthz` and `/readyz`.
    pub public: Http,
    /// `/routes` and `/wait`.
    pub admin: Http,
    expects_repairs: bool,
}

impl Drop for Agent {
    /// Audits run twice a second, and would otherwise hide a missed requeue from the scenario.
    fn drop(&mut self) {
        let log = self.process.log();
        let repair = log.lines().find(|line| {
            line.contains("the audit is making a repair") || line.contains("the audit repaired")
        });
        assert!(
            repair.is_none() || self.expects_repairs || std::thread::panicking(),
            "{}",
            repair.unwrap()
        );
    }
}

impl<'a> AgentSetup<'a> {
    /// It runs under the shipped RBAC and capabilities. Settings go by environment, so that flags
    /// override them.
    pub(crate) fn new(lab: &'a Lab, name: &str, node: Option<&'a Node>) -> Self {
        let listen = node.map_or("127.0.0.1:0".into(), |node| format!("{}:0", node.address));
        let mut command = lab.serviceroute();
        command
            .args(["run", "--node", name, "--log-format=json"])
            .args(["--metrics-addr", &listen, "--admin-addr", &listen])
            .env("RUST_LOG", "warn,serviceroute=debug,kube_client=off,netlink_packet_route=off")
            .env("SERVICEROUTE_AUDIT_INTERVAL", "500ms")
            .env("SERVICEROUTE_NRI_SOCKET", lab.path("absent.sock"))
            .env("KUBECONFIG", lab.control_plane.kubeconfig("agent"));
        match node {
            Some(node) => command
                .env("SERVICEROUTE_PIN_DIR", node.pin_dir())
                .env("SERVICEROUTE_FABRIC_INTERFACE", Node::FABRIC),
            None => command.arg("--dry-run"),
        };
        Self { lab, node, command, expects_repairs: false }
    }

    /// Runs another build.
    pub fn binary(self, path: &std::path::Path) -> Self {
        self.launched_by(&[path])
    }

    /// These words take the place of the binary's name.
    pub fn launched_by(self, words: &[impl AsRef<OsStr>]) -> Self {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(self.command.get_args())
            .envs(self.command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self { command, ..self }
    }

    pub fn expecting_repairs(self) -> Self {
        Self { expects_repairs: true, ..self }
    }

    pub fn flag(mut self, flag: &str) -> Self {
        self.command.arg(flag);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn kubeconfig(self, path: PathBuf) -> Self {
        self.env("KUBECONFIG", path)
    }

    /// The log level and audit interval that users get.
    pub fn as_shipped(mut self) -> Self {
        self.command.env_remove("RUST_LOG").env_remove("SERVICEROUTE_AUDIT_INTERVAL");
        self
    }

    /// For an agent that is expected not to start.
    pub fn process(mut self) -> Process {
        let log = self.lab.path("agent.log");
        match self.node {
            Some(node) => node
                .netns
                .enter(|| Process::spawn(with_shipped_capabilities(&mut self.command), log)),
            None => Process::spawn(&mut self.command, log),
        }
    }

    /// Returns once it listens.
    pub fn spawn(self) -> Agent {
        let expects_repairs = self.expects_repairs;
        let mut process = self.process();
        let started = process.wait_for_start();
        let [public, admin] =
            ["metrics", "admin"].map(|it| Http::new(started[it].as_str().unwrap()));
        Agent { process, public, admin, expects_repairs }
    }

    /// Returns once it is ready.
    #[track_caller]
    pub fn start(self) -> Agent {
        let agent = self.spawn();
        agent.public.wait_until_ready();
        agent
    }
}

/// Root has more, which would hide a call that the agent may not make in a cluster.
fn with_shipped_capabilities(command: &mut Command) -> &mut Command {
    const NET_ADMIN_PERFMON_BPF: [c_ulong; 3] = [12, 38, 39];
    let drop_the_rest = || {
        for capability in (0..64).filter(|it| !NET_ADMIN_PERFMON_BPF.contains(it)) {
            // SAFETY: the call takes only numbers. It refuses those that are no capability.
            unsafe { prctl(PR_CAPBSET_DROP, capability) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(drop_the_rest) }
}

impl Agent {
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        self.public.metrics().sum(selector)
    }

    /// The policies in `/routes`.
    pub fn policies(&self) -> Vec<Value> {
        serde_json::from_value(self.admin.json("/routes")["policies"].take()).unwrap()
    }

    /// The policy's entry in `/routes`, or `null`.
    pub fn policy(&self, policy: &Object) -> Value {
        self.policies().into_iter().find(|it| it["policy"] == policy.key()).unwrap_or_default()
    }

    pub fn routes(&self) -> Vec<Value> {
        self.policies().iter().flat_map(|it| it["routes"].as_array().unwrap().clone()).collect()
    }

    /// The ClusterServiceRoutes' routes in `/routes`.
    pub fn pod_routes(&self) -> Vec<Value> {
        let plan = self.admin.json("/routes");
        let all = plan["clusterServiceRoutes"].as_array().into_iter().flatten();
        all.flat_map(|it| it["routes"].as_array().unwrap().clone()).collect()
    }

    /// Waits until a pod has its four routes, each to so many producers.
    #[track_caller]
    pub fn wait_for_pod(&self, pod: &crate::Pod, producers: usize) {
        let is_ready = |it: &&Value| {
            it["consumer"] == pod.object().key()
                && it["installed"] == true
                && it["producers"] == producers
        };
        crate::until(|| self.pod_routes(), |routes| routes.iter().filter(is_ready).count() == 4);
    }

    /// Waits until exactly this many routes are in the kernel.
    #[track_caller]
    pub fn wait_for_routes(&self, count: usize) {
        let installed =
            |routes: &Vec<Value>| routes.iter().filter(|it| it["installed"] == true).count();
        crate::until(|| self.routes(), |routes| installed(routes) == count);
    }

    /// What a runtime does before it starts a workload.
    #[track_caller]
    pub fn wait_for(&self, attachment: &Object) {
        let (status, body) =
            self.admin.get(&format!("/wait/{}?timeout={PATIENCE:?}", attachment.key()));
        assert_eq!(status, 200, "{body}");
    }

    /// Waits for a whole audit, and checks that none has ever had to repair anything.
    #[track_caller]
    pub fn assert_no_repairs(&self) {
        let audits = || self.metric("serviceroute_audits_total");
        let before = audits();
        crate::until(audits, |&now| now >= before + 2.0);
        assert_eq!(self.metric("serviceroute_audit_repairs_total"), 0.0);
    }
}
