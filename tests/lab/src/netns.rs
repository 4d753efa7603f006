//! A network namespace. It has no name, and so lasts only as long as something holds it open.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};

#[derive(Clone)]
pub struct Netns(Arc<File>);

impl Netns {
    pub fn current() -> Self {
        Self(Arc::new(File::open("/proc/thread-self/ns/net").unwrap()))
    }

    pub fn create() -> Self {
        let netns = Self::current().enter(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("network namespaces need root");
            Self::current()
        });
        // A new namespace copies these from the machine.
        netns.sysctl("ipv4/conf/all/rp_filter", "0");
        netns.sysctl("ipv4/conf/default/rp_filter", "0");
        netns
    }

    /// Sockets, threads and processes that `action` makes stay in the namespace.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        struct Return(Netns);
        impl Drop for Return {
            fn drop(&mut self) {
                setns(&self.0.0, CloneFlags::CLONE_NEWNET).unwrap();
            }
        }
        let _return = Return(Self::current());
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        action()
    }

    /// What `ip ... netns` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `ip` commands, one to a line.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        let mut ip = Command::new("ip");
        ip.args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut ip = self.enter(|| ip.spawn()).expect("cannot run `ip`; install iproute2");
        writeln!(ip.stdin.take().unwrap(), "{commands}").unwrap();
        let output = ip.wait_with_output().unwrap();
        assert!(output.status.success(), "{commands}\n{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Runs a command whose words are separated by spaces, and returns what it printed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        self.enter(|| crate::run(Command::new(words.next().unwrap()).args(words)))
    }

    /// Sets one of this namespace's own settings under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value)).unwrap();
    }

    /// With offloads on, a veth never checks a checksum.
    pub fn disable_offloads(&self, interface: &str) {
        self.run(&format!("ethtool --offload {interface} rx off tx off tso off gso off gro off"));
    }
}
