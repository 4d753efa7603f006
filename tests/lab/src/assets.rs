//! Finds etcd, kube-apiserver and their kin, and fetches them once if need be.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use sha2::{Digest, Sha512};

use crate::run;

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const ENVTEST: &str = "1.34.1";
const ENVTEST_RELEASES: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download";

pub fn directory() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("KUBEBUILDER_ASSETS").map_or_else(cached, PathBuf::from));
    &DIRECTORY
}

/// The envtest release has only etcd, kube-apiserver and kubectl.
pub fn program(name: &str) -> PathBuf {
    directory().join(name)
}

/// A program on `PATH`.
pub fn installed(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// containerd 2 and Helm.
pub fn tools() -> PathBuf {
    cache().join("tools/bin")
}

pub fn kernel(series: &str) -> PathBuf {
    cache().join("kernels").join(series).join("vmlinuz")
}

/// The last release's binary.
pub fn release() -> PathBuf {
    cache().join("release-84d1b3a/serviceroute")
}

fn cache() -> PathBuf {
    let home = || env::home_dir().expect("HOME is not set").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("serviceroute-lab")
}

fn cached() -> PathBuf {
    let cache = cache();
    fs::create_dir_all(&cache).unwrap();
    let lock = File::open(&cache).unwrap();
    lock.lock().unwrap();

    let prefix = cache.join(format!("kubernetes-{KUBERNETES}"));
    let complete = prefix.join("complete");
    if !complete.exists() {
        eprintln!("Fetching etcd and Kubernetes into {}, this once", prefix.display());
        let _ = fs::remove_dir_all(&prefix);
        match ["micromamba", "conda"].into_iter().find_map(installed) {
            Some(conda) => fetch_with(&conda, &prefix),
            None => fetch_envtest(&prefix.join("bin")),
        }
        fs::write(complete, "").unwrap();
    }
    prefix.join("bin")
}

fn fetch_with(conda: &Path, prefix: &Path) {
    run(Command::new(conda)
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg(format!("kubernetes-server={KUBERNETES}"))
        .arg(format!("kubernetes-client={KUBERNETES}"))
        .arg(format!("etcd={ETCD}")));
}

fn fetch_envtest(into: &Path) {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let url = format!(
        "{ENVTEST_RELEASES}/envtest-v{ENVTEST}/envtest-v{ENVTEST}-linux-{architecture}.tar.gz"
    );
    unpack(&download(&url), &download(&format!("{url}.sha512")), into).unwrap();
}

fn download(url: &str) -> Vec<u8> {
    crate::api::choose_cryptography();
    let body = ureq::get(url).call().and_then(|it| it.into_body().into_with_config().read_to_vec());
    body.unwrap_or_else(|error| {
        panic!("cannot fetch {url}: {error}; install micromamba, or set KUBEBUILDER_ASSETS")
    })
}

/// The archive holds `controller-tools/envtest/<program>`.
fn unpack(archive: &[u8], checksum: &[u8], into: &Path) -> Result<(), &'static str> {
    if !checksum.starts_with(hex::encode(Sha512::digest(archive)).as_bytes()) {
        return Err("the envtest archive does not match its checksum");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, archive).unwrap();
    fs::create_dir_all(into).unwrap();
    run(Command::new("tar")
        .arg("-xzf")
        .arg(file.path())
        .args(["--strip-components=2", "-C"])
        .arg(into));
    Ok(())
}

#[test]
fn an_archive_is_unpacked_only_if_its_checksum_matches() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir_all(path("controller-tools/envtest")).unwrap();
    fs::write(path("controller-tools/envtest/etcd"), "program").unwrap();
    run(Command::new("tar").current_dir(&folder).args(["-czf", "archive", "controller-tools"]));
    let checksum = run(Command::new("sha512sum").arg(path("archive")));
    let archive = fs::read(path("archive")).unwrap();

    assert!(unpack(&archive[1..], checksum.as_bytes(), &path("bin")).is_err());
    assert!(!path("bin").exists());
    unpack(&archive, checksum.as_bytes(), &path("bin")).unwrap();
    assert_eq!(fs::read_to_string(path("bin/etcd")).unwrap(), "program");
}
