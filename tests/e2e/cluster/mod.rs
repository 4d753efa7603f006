//! The shipped image and manifests in a one-node cluster, driven by the docs' own commands.

mod images;

use std::fs;
use std::path::Path;
use std::time::Duration;

use lab::{assets, repository, until};
use testcontainers::core::{AccessMode, CgroupnsMode, CmdWaitFor, ExecCommand, Mount, WaitFor};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use crate::harness::scenarios;
use images::Images;
pub use images::cni_plugin;

scenarios! {
    [
        Docker, Kubernetes("kubelet"), Cni("ptp"), Program("containerd"), Program("runc"),
        Program("busybox"), Program("dnsmasq"), Program("dig"), Program("ip"), Program("strip")
    ] => the_docs_install_try_restart_and_uninstall_it;
}

struct Cluster {
    node: Container<GenericImage>,
    _images: Images,
}

impl Cluster {
    fn start() -> Self {
        let images = Images::build();
        let mount = |from: &Path, to: &str| {
            Mount::bind_mount(from.to_str().unwrap(), to).with_access_mode(AccessMode::ReadOnly)
        };
        let node = GenericImage::new(images.name.as_str(), "node")
            .with_wait_for(WaitFor::message_on_stdout("the cluster is ready"))
            .with_container_name(&images.name)
            .with_host_config_modifier(|host| {
                // Named, since `privileged` would also hand over the machine's devices.
                let capabilities = ["SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN", "BPF", "PERFMON"];
                host.cap_add = Some(capabilities.map(String::from).into());
                host.security_opt =
                    Some(vec!["seccomp=unconfined".into(), "apparmor=unconfined".into()]);
                // The CNI sets its own network namespace's sysctls.
                host.readonly_paths = Some(Vec::new());
            })
            .with_cgroupns_mode(CgroupnsMode::Private)
            .with_network("none")
            .with_mount(mount(assets::directory(), "/kubernetes"))
            .with_mount(mount(&images.archives(), "/images"))
            .with_mount(mount(repository(), "/repository"))
            .with_env_var("PATH", "/kubernetes:/usr/bin")
            .with_env_var("KUBECONFIG", "/etc/kubeconfig")
            .with_startup_timeout(Duration::from_secs(120));
        Self { node: node.start().unwrap(), _images: images }
    }

    /// Runs a script in the node, from the root of the repository.
    fn try_run(&self, script: &str) -> Result<String, String> {
        let command =
            ExecCommand::new(["bash", "-ec", &format!("exec 2>&1; cd /repository\n{script}")]);
        let mut result =
            self.node.exec(command.with_cmd_ready_condition(CmdWaitFor::Nothing)).unwrap();
        let output = String::from_utf8(result.stdout_to_vec().unwrap()).unwrap();
        if until(|| result.exit_code().unwrap(), Option::is_some) == Some(0) {
            Ok(output)
        } else {
            Err(output)
        }
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|output| {
            let state = self.try_run(
                "kubectl get pods -A; kubectl get events -A | tail; tail /var/log/kubelet.log",
            );
            panic!("{script}\n{output}\n{}", state.unwrap_or_else(|output| output))
        })
    }
}

/// The code block that follows `<!-- step: NAME -->` in a page of the docs.
fn step(page: &str, name: &str) -> String {
    let text = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let (_, rest) = text.split_once(&format!("<!-- step: {name} -->\n```sh\n")).expect(name);
    rest.split_once("```").unwrap().0.into()
}

const ONE_QUERY: &str = "dig @198.18.0.53 hello.internal +short +tries=1 +time=5";

fn the_docs_install_try_restart_and_uninstall_it() {
    let cluster = Cluster::start();
    let in_client =
        |script: &str| format!("kubectl -n serviceroute-try exec client -- sh -c '{script}'");
    cluster.run(&step("install.md", "install"));
    cluster.run(&step("private-dns.md", "try"));
    assert!(cluster.run(&step("private-dns.md", "query")).contains("192.0.2.1"));

    let steady = in_client(&format!("until [ -e /tmp/stop ]; do {ONE_QUERY}; sleep 0.05; done"));
    let restart = step("install.md", "restart");
    let answers = cluster.run(&format!(
        "{steady} >/tmp/answers &\n({restart}) >/dev/null\n{}\nwait\ncat /tmp/answers",
        in_client("touch /tmp/stop")
    ));
    assert!(
        answers.lines().count() > 5 && answers.lines().all(|line| line == "192.0.2.1"),
        "{answers}"
    );

    let found = cluster.run(&step("lookup.md", "deploy"));
    assert!(found.contains(r#""name":"kubernetes""#), "{found}");

    cluster.run(&step("install.md", "uninstall"));
    assert!(
        cluster.try_run(&in_client(ONE_QUERY)).unwrap_err().contains("no servers could be reached")
    );
    assert_eq!(cluster.run("ls /sys/fs/bpf | grep -c serviceroute || true"), "0\n");
    assert!(
        cluster.run("kubectl get svcroute -A").contains("dns-udp"),
        "uninstalling keeps the policies"
    );
}
