//! The shipped image and manifests in a one-node cluster, driven by the docs' own commands.

mod images;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use lab::{Process, assets, repository, run, until, within};
use testcontainers::core::{AccessMode, CgroupnsMode, CmdWaitFor, ExecCommand, Mount};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use crate::harness::scenarios;
use images::Images;
pub use images::cni_plugin;

scenarios! {
    [
        Root, Docker, Program("nsenter"), Kubernetes("kubelet"), Cni("bridge"), Program("containerd"), Program("runc"),
        Program("busybox"), Program("dnsmasq"), Program("dig"), Program("ip"), Program("strip")
    ] => the_docs_install_try_restart_and_uninstall_it;
}

const PATH: &str = "/kubernetes:/usr/bin";
const KUBECONFIG: &str = "/etc/kubeconfig";

struct Cluster {
    node: Container<GenericImage>,
    _boot: Process,
    _images: Images,
}

impl Cluster {
    fn start() -> Self {
        let images = Images::build();
        let mount = |from: &Path, to: &str| {
            Mount::bind_mount(from.to_str().unwrap(), to).with_access_mode(AccessMode::ReadOnly)
        };
        let node = GenericImage::new(images.name.as_str(), "node")
            .with_container_name(&images.name)
            .with_cgroupns_mode(CgroupnsMode::Private)
            .with_network("none")
            .with_mount(mount(assets::directory(), "/kubernetes"))
            .with_mount(mount(&images.archives(), "/images"))
            .with_mount(mount(repository(), "/repository"))
            .with_env_var("PATH", PATH)
            .with_env_var("KUBECONFIG", KUBECONFIG)
            .start()
            .unwrap();

        // Docker 20.10 cannot give a container CAP_BPF, so the node's programs enter it with ours.
        let id =
            run(Command::new("docker").args(["inspect", "--format={{.State.Pid}}", node.id()]));
        let mut command = Command::new(assets::installed("nsenter").unwrap());
        command.args(["--all", "--root", "--wd", "--target", id.trim(), "/usr/bin/boot.sh"]);
        command.env_clear().env("PATH", PATH).env("KUBECONFIG", KUBECONFIG);
        let mut boot = Process::spawn(&mut command, images.archives().join("boot.log"));
        within(Duration::from_secs(180), || {
            assert_eq!(boot.exit_status(), None, "the node did not boot");
            boot.log().contains("the cluster is ready").then_some(()).ok_or("it is booting")
        });
        Self { node, _boot: boot, _images: images }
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
    // The node has the API server's Service address as its own, and a Node comes first.
    assert!(found.contains(r#""kind":"Node","name":"node""#), "{found}");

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
