//! etcd and kube-apiserver.

use std::cell::RefCell;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::{Api, Netns, Process, Relay, Signal, assets};

/// Each account's token is its short name. `agent` and `lookup` are the shipped service accounts.
const ACCOUNTS: &str = "\
admin,admin,1,system:masters
agent,system:serviceaccount:serviceroute-system:serviceroute,2
lookup,system:serviceaccount:serviceroute-system:serviceroute-lookup,3
tenant,tenant,4
";

/// Only the lookup account is audited, which keeps the log out of the benchmarks' way.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
  - level: Metadata
    users: ['system:serviceaccount:serviceroute-system:serviceroute-lookup']
";

pub struct ControlPlane {
    pub address: SocketAddr,
    directory: PathBuf,
    /// For its clients, and for its peers.
    etcd_urls: [String; 2],
    server: RefCell<Option<Process>>,
    etcd: RefCell<Option<Process>>,
    relay: Option<Relay>,
}

impl ControlPlane {
    /// The variables with which a lab in an emulated machine, too slow to run one, uses this one.
    pub fn for_guest(&self) -> [(&'static str, String); 2] {
        [
            ("LAB_API_SERVER", self.address.to_string()),
            ("LAB_API_FOLDER", self.directory.display().to_string()),
        ]
    }

    /// `machine` is the network namespace that the sandbox was made from.
    pub(crate) fn of_host(sandbox: &Sandbox, machine: &Netns) -> Option<Self> {
        let (server, directory) = (
            std::env::var("LAB_API_SERVER").ok()?.parse().unwrap(),
            std::env::var_os("LAB_API_FOLDER")?.into(),
        );
        let listener = std::net::TcpListener::bind((sandbox.address, 0)).unwrap();
        let relay = machine.enter(|| Relay::between(listener, server));
        Some(Self {
            address: relay.address,
            directory,
            etcd_urls: Default::default(),
            server: RefCell::default(),
            etcd: RefCell::default(),
            relay: Some(relay),
        })
    }

    /// As opposed to the host's.
    pub fn is_own(&self) -> bool {
        self.relay.is_none()
    }

    pub(crate) fn start(sandbox: &Sandbox) -> Self {
        let directory = sandbox.path("control-plane");
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("tokens.csv"), ACCOUNTS).unwrap();
        fs::write(directory.join("audit.yaml"), AUDIT_POLICY).unwrap();
        let [client, peer, secure] = sandbox.free_ports();
        let this = Self {
            address: (sandbox.address, secure).into(),
            directory,
            etcd_urls: [client, peer].map(|port| format!("http://127.0.0.1:{port}")),
            server: RefCell::default(),
            etcd: RefCell::default(),
            relay: None,
        };
        this.start_etcd();
        this.restart();
        this
    }

    fn start_etcd(&self) {
        let [client_url, peer_url] = &self.etcd_urls;
        let etcd = Process::spawn(
            Command::new(assets::program("etcd"))
                .current_dir(&self.directory)
                .args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url])
                .args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url])
                .arg(format!("--initial-cluster=default={peer_url}"))
                .args(["--quota-backend-bytes=8000000000", "--data-dir=data"]),
            self.directory.join("etcd.log"),
        );
        self.etcd.replace(Some(etcd));
    }

    /// A copy of etcd's data.
    pub fn back_up(&self) -> PathBuf {
        let backup = self.directory.join(format!("backup-{}", fastrand::u64(..)));
        self.signal_etcd(Signal::SIGSTOP);
        crate::run(
            Command::new("cp").arg("--recursive").arg(self.directory.join("data")).arg(&backup),
        );
        self.signal_etcd(Signal::SIGCONT);
        backup
    }

    pub fn restore(&self, backup: &Path) {
        self.kill();
        self.etcd.take();
        let data = self.directory.join("data");
        fs::remove_dir_all(&data).and_then(|()| fs::rename(backup, data)).unwrap();
        self.start_etcd();
        self.restart();
    }

    /// Starts a new API server on the same data. It cannot resume a watch that has fallen behind.
    pub fn restart(&self) {
        self.kill();
        self.server.replace(Some(self.start_server(self.address, "kube-apiserver.log")));
    }

    /// Another API server on the same data, as a highly available cluster has.
    pub fn start_another(&self) -> (SocketAddr, Process) {
        let free =
            std::net::TcpListener::bind((self.address.ip(), 0)).and_then(|it| it.local_addr());
        let address = free.unwrap();
        (address, self.start_server(address, "another-apiserver.log"))
    }

    fn start_server(&self, address: SocketAddr, log: &str) -> Process {
        let mut command = Command::new(assets::program("kube-apiserver"));
        command.current_dir(&self.directory).args([
            &format!("--etcd-servers={}", self.etcd_urls[0]),
            &format!("--bind-address={}", address.ip()),
            &format!("--secure-port={}", address.port()),
            // Never used, but the server insists on one that is not loopback.
            "--advertise-address=192.0.2.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://lab.invalid",
            "--service-account-key-file=apiserver.key",
            "--service-account-signing-key-file=apiserver.key",
            "--disable-admission-plugins=ServiceAccount",
            "--audit-policy-file=audit.yaml",
            "--audit-log-path=audit.log",
        ]);
        if self.directory.join("clients.crt").exists() {
            command.arg("--client-ca-file=clients.crt");
        }
        let mut server = Process::spawn(&mut command, self.directory.join(log));
        let api = Api::new(address);
        crate::within(crate::PATIENCE * 4, || {
            assert_eq!(server.exit_status(), None, "the API server ended");
            api.request("GET", "/readyz", None)
        });
        server
    }

    /// Restarts the server to trust an administrator's new certificate. Returns that and its key.
    pub fn certify_client(&self) -> [PathBuf; 2] {
        let request = "req -x509 -newkey rsa:2048 -nodes -subj /O=system:masters/CN=admin \
            -keyout clients.key -out clients.crt";
        crate::run(Command::new("openssl").current_dir(&self.directory).args(request.split(' ')));
        self.restart();
        ["clients.crt", "clients.key"].map(|name| self.directory.join(name))
    }

    pub fn kill(&self) {
        self.server.take();
    }

    pub fn signal(&self, signal: Signal) {
        self.server.borrow().as_ref().unwrap().signal(signal);
    }

    pub fn signal_etcd(&self, signal: Signal) {
        self.etcd.borrow().as_ref().unwrap().signal(signal);
    }

    pub fn api(&self) -> Api {
        Api::new(self.address)
    }

    /// For `admin`, `agent`, `lookup`, or `tenant`, who may do nothing.
    pub fn kubeconfig(&self, account: &str) -> PathBuf {
        self.kubeconfig_with(self.address, json!({"token": account}))
    }

    /// `kubectl proxy` as the administrator, and a kubeconfig that leads through it.
    pub fn kubectl_proxy(&self) -> (Process, PathBuf) {
        let mut command = Command::new(assets::program("kubectl"));
        command.env("KUBECONFIG", self.kubeconfig("admin")).args([
            "proxy",
            "--port=0",
            "--accept-hosts=.*",
            &format!("--address={}", self.address.ip()),
        ]);
        let proxy = Process::spawn(&mut command, self.directory.join("proxy.log"));
        let address = crate::eventually(|| {
            proxy.log().split_once("serve on ").map(|it| it.1.trim().to_owned()).ok_or(())
        });
        (proxy, self.write_kubeconfig(json!({"server": address}), json!({})))
    }

    /// For reaching the server through another port, or with other credentials.
    pub fn kubeconfig_with(&self, server: SocketAddr, user: Value) -> PathBuf {
        let cluster = json!({
            "server": format!("https://{server}"),
            "certificate-authority": self.directory.join("apiserver.crt"),
            "tls-server-name": "kubernetes",
        });
        self.write_kubeconfig(cluster, user)
    }

    fn write_kubeconfig(&self, cluster: Value, user: Value) -> PathBuf {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        let path = self.directory.join(format!("kubeconfig-{}", fastrand::u64(..)));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// The audit log: an event for each stage of each request by the `lookup` account.
    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.directory.join("audit.log")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
