//! The shipped image and chart on two real nodes. The scripts in `tests/cluster` do the work.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use lab::{Janitor, Process, assets, repository, run, within};
use testcontainers::core::{AccessMode, CgroupnsMode, Mount};
use testcontainers::runners::SyncRunner;
use testcontainers::{GenericImage, ImageExt};

use crate::harness::{BINARY, scenarios};

// The runtime drops a plugin that is silent for 2 s, and the kubelet's probes allow 1 s. Other
// scenarios can take the cores, or the kernel's one lock for network devices, for longer than that.
scenarios! {
    [Root, WholeMachine, Docker, Kubernetes("kubelet"), Tool("containerd"), Tool("helm"), Tool("nginx")] =>
        the_proofs_hold_on_two_real_nodes;
}

fn the_proofs_hold_on_two_real_nodes() {
    let name = format!("serviceroute-lab-{:x}", fastrand::u64(..));
    let (folder, scripts) = (std::env::temp_dir().join(&name), repository().join("tests/cluster"));
    let remove = r#"name=$(basename "$0"); docker rm --force --volumes "$name"
        docker rmi $(docker images --format '{{.Repository}}:{{.Tag}}' "$name"); rm -rf "$0""#;
    let _janitor = Janitor::new(remove, &folder);
    fs::create_dir(&folder).unwrap();
    run(Command::new(scripts.join("images.sh")).arg(&name).arg(&folder).arg(BINARY));

    let mount = |from: &Path, to: &str| {
        Mount::bind_mount(from.to_str().unwrap(), to).with_access_mode(AccessMode::ReadOnly)
    };
    let _container = GenericImage::new(name.as_str(), "node")
        .with_container_name(&name)
        .with_cgroupns_mode(CgroupnsMode::Private)
        .with_network("none")
        .with_mount(mount(assets::directory(), "/kubernetes"))
        .with_mount(mount(&assets::tools(), "/tools"))
        .with_mount(mount(&folder, "/images"))
        .with_mount(mount(repository(), "/repository"))
        .start()
        .unwrap();
    let enter = |script: &str| {
        let mut command = Command::new(scripts.join("enter.sh"));
        command.arg(&name).arg(format!("tests/cluster/{script}"));
        command
    };
    let mut boot = Process::spawn(&mut enter("boot.sh"), folder.join("boot.log"));
    within(Duration::from_mins(5), || {
        assert_eq!(boot.exit_status(), None, "the cluster did not boot");
        boot.log().contains("the cluster is ready").then_some(()).ok_or("it is booting")
    });
    print!("{}", run(&mut enter("prove.sh")));
}
