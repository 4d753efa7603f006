//! Images made from this machine's own programs, so that no registry is needed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::{Janitor, assets, repository, run};

use crate::harness::BINARY;

/// Where distributions put the CNI plugins.
const CNI_FOLDERS: [&str; 3] = ["/usr/lib/cni", "/opt/cni/bin", "/usr/libexec/cni"];
pub const KUBERNETES: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];

/// The images and the container share one random name, by which they are removed.
pub struct Images {
    pub name: String,
    folder: PathBuf,
    _janitor: Janitor,
}

pub fn cni_plugin(name: &str) -> Option<PathBuf> {
    CNI_FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|file| file.exists())
}

impl Images {
    pub fn build() -> Self {
        let name = format!("serviceroute-lab-{:x}", fastrand::u64(..));
        let folder = std::env::temp_dir().join(&name);
        let script = r#"name=$(basename "$0"); docker rm --force --volumes "$name"
            docker rmi $(docker images --format '{{.Repository}}:{{.Tag}}' "$name"); rm -rf "$0""#;
        let images = Self { _janitor: Janitor::new(script, &folder), name, folder };
        fs::create_dir_all(images.archives()).unwrap();

        let installed = |names: &[&str]| {
            names.iter().map(|it| assets::installed(it).unwrap()).collect::<Vec<_>>()
        };
        images.of_programs("tools", &installed(&["dnsmasq", "dig"]), &[]);
        let mut programs = installed(&[
            "bash",
            "containerd",
            "containerd-shim-runc-v2",
            "ctr",
            "runc",
            "ip",
            "mount",
            "umount",
        ]);
        programs.extend(["bridge", "host-local", "loopback"].map(|name| cni_plugin(name).unwrap()));
        programs.push(repository().join("tests/e2e/cluster/boot.sh"));
        images.of_programs("node", &programs, &KUBERNETES.map(assets::program));
        images.agent();

        let tags = [
            ("tools", "pause:lab"),
            ("tools", "alpine:3.20"),
            ("agent", concat!("serviceroute:", env!("CARGO_PKG_VERSION"))),
        ];
        let lines = tags.map(|(built, wanted)| {
            format!("docker.io/library/{}:{built} docker.io/library/{wanted}\n", images.name)
        });
        fs::write(images.archives().join("tags"), lines.concat()).unwrap();
        for tag in ["tools", "agent"] {
            run(Command::new("docker")
                .args(["save", &images.tagged(tag), "-o"])
                .arg(images.archives().join(format!("{tag}.tar"))));
        }
        images
    }

    /// For the node to import.
    pub fn archives(&self) -> PathBuf {
        self.folder.join("archives")
    }

    /// `SERVICEROUTE_IMAGE` names an image to test instead. The binary under test is not static, as
    /// a released one is, so its libraries go on top of the Dockerfile's `prebuilt` target.
    fn agent(&self) {
        if let Ok(image) = std::env::var("SERVICEROUTE_IMAGE") {
            run(Command::new("docker").args(["tag", &image, &self.tagged("agent")]));
            return;
        }
        let context = self.context("prebuilt");
        run(Command::new("strip").arg(BINARY).arg("-o").arg(context.join("serviceroute")));
        fs::copy(repository().join("Dockerfile"), context.join("Dockerfile")).unwrap();
        run(Command::new("docker")
            .args(["build", "--target=prebuilt", "-t", &self.tagged("prebuilt")])
            .arg(context));
        copy_libraries(Path::new(BINARY), &self.context("agent").join("root"));
        self.finish("agent", &self.tagged("prebuilt"), "");
    }

    /// BusyBox and these programs. Those that will be `mounted` need only their libraries.
    fn of_programs(&self, tag: &str, programs: &[PathBuf], mounted: &[PathBuf]) {
        let root = self.context(tag).join("root");
        let (bin, busybox) = (root.join("usr/bin"), assets::installed("busybox").unwrap());
        for folder in ["usr/bin", "tmp", "etc"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\n").unwrap();
        std::os::unix::fs::symlink("usr/bin", root.join("bin")).unwrap();
        for program in programs.iter().chain([&busybox]) {
            fs::copy(program, bin.join(program.file_name().unwrap())).unwrap();
        }
        programs
            .iter()
            .chain(mounted)
            .chain([&busybox])
            .for_each(|program| copy_libraries(program, &root));
        for applet in run(Command::new(&busybox).arg("--list")).lines() {
            let _ = std::os::unix::fs::symlink("busybox", bin.join(applet));
        }
        self.finish(tag, "scratch", r#"CMD ["sleep", "infinity"]"#);
    }

    fn finish(&self, tag: &str, base: &str, command: &str) {
        fs::write(
            self.context(tag).join("Dockerfile"),
            format!("FROM {base}\nCOPY root /\n{command}\n"),
        )
        .unwrap();
        run(Command::new("docker").args(["build", "-t", &self.tagged(tag)]).arg(self.context(tag)));
    }

    fn context(&self, tag: &str) -> PathBuf {
        let context = self.folder.join(tag);
        fs::create_dir_all(&context).unwrap();
        context
    }

    fn tagged(&self, tag: &str) -> String {
        format!("{}:{tag}", self.name)
    }
}

/// `ldd` fails for a static program or a script, and lists nothing.
fn copy_libraries(program: &Path, root: &Path) {
    let listing =
        String::from_utf8(Command::new("ldd").arg(program).output().unwrap().stdout).unwrap();
    for library in listing.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        fs::create_dir_all(root.join(library).parent().unwrap()).unwrap();
        fs::copy(Path::new("/").join(library), root.join(library)).unwrap();
    }
}
