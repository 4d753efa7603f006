//! The agent's programs and maps, from outside.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya::maps::{Array, HashMap, Map, MapData};
use aya::programs::{SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use lab::{Agent, Netns, Node};
use nix::libc::{SYS_bpf, syscall};
use nix::net::if_::if_nametoindex;

pub const NEXT: u32 = u32::MAX;
pub const DROP: u32 = 2;
pub const REDIRECT: u32 = 7;

/// The agent's program, as it is attached to one interface.
pub struct Hook {
    program: SchedClassifier,
    index: u32,
    netns: Netns,
}

impl Hook {
    pub fn on(node: &Node, interface: &str) -> Self {
        Self::at(node, interface, TcAttachType::Ingress)
    }

    /// The one for what the node sends there.
    pub fn toward(node: &Node, interface: &str) -> Self {
        Self::at(node, interface, TcAttachType::Egress)
    }

    fn at(node: &Node, interface: &str, side: TcAttachType) -> Self {
        node.netns.enter(|| {
            let (_, mut chain) = SchedClassifier::query_tcx(interface, side).unwrap();
            let program =
                SchedClassifier::from_program_info(chain.remove(0), "hook".into()).unwrap();
            Self { program, index: if_nametoindex(interface).unwrap(), netns: node.netns.clone() }
        })
    }

    /// The verdict and the frame afterwards, unless the kernel refuses so short a frame.
    pub fn run(&self, frame: &[u8]) -> Option<(u32, Vec<u8>)> {
        // `struct __sk_buff`, as far as its ifindex.
        let context = [&[0; 40][..], &self.index.to_ne_bytes()].concat();
        let mut output = vec![0; 4096];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(&context),
            ..Default::default()
        };
        let result = self.netns.enter(|| self.program.test_run(options)).ok()?;
        output.truncate(result.data_size_out as usize);
        Some((result.return_value, output))
    }
}

/// One of the programs that an agent has loaded, attached or not.
pub fn program_of(agent: &Agent, name: &'static str) -> SchedClassifier {
    let ids = descriptor_facts(agent, "prog_id:");
    let mut all = aya::programs::loaded_programs().flatten();
    let info = all.find(|info| ids.contains(&info.id()) && info.name_as_str() == Some(name));
    SchedClassifier::from_program_info(info.unwrap(), name.into()).unwrap()
}

/// The numbers that the kernel gives under this label for the agent's file descriptors.
pub fn descriptor_facts(agent: &Agent, label: &str) -> Vec<u32> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", agent.process.id())).unwrap();
    let text: String =
        files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok()).collect();
    text.lines().filter_map(|line| line.strip_prefix(label)?.trim().parse().ok()).collect()
}

/// A hash map of the node's, with keys and values of so many bytes.
pub fn pinned_map<const K: usize, const V: usize>(
    node: &Node,
    name: &str,
) -> HashMap<MapData, [u8; K], [u8; V]> {
    Map::HashMap(pinned(node, name)).try_into().unwrap()
}

/// Takes the name under which a larger copy would be pinned, so that growing fails as for want of memory.
pub fn stunt(node: &Node, name: &str) {
    fs::create_dir(node.pin_dir().join(format!("maps-v4/{name}_next"))).unwrap();
}

pub fn pinned_array<V: aya::Pod>(node: &Node, name: &str) -> Array<MapData, V> {
    Map::Array(pinned(node, name)).try_into().unwrap()
}

fn pinned(node: &Node, name: &str) -> MapData {
    let folders = fs::read_dir(node.pin_dir()).unwrap().map(|entry| entry.unwrap().path());
    MapData::from_pin(folders.map(|folder| folder.join(name)).find(|pin| pin.exists()).unwrap())
        .unwrap()
}

/// Stands in for a CNI's program at the tail of tcx, until the result is dropped.
pub fn drop_everything(interface: &str, is_ingress: bool) -> OwnedFd {
    const LOAD: u32 = 5;
    const LINK: u32 = 28;
    const CLASSIFIER: u64 = 3;
    const TCX_EGRESS: u64 = 47;
    let bpf = |command: u32, attributes: &[u64]| {
        // SAFETY: the kernel reads only `attributes` and what those point to, which outlives the call.
        let descriptor =
            unsafe { syscall(SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
        assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new, and nothing else owns it.
        unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
    };
    let return_drop: [u64; 2] = [0xb7 | u64::from(DROP) << 32, 0x95];
    let program =
        bpf(LOAD, &[CLASSIFIER | 2 << 32, return_drop.as_ptr() as u64, c"".as_ptr() as u64]);
    let index = u64::from(if_nametoindex(interface).unwrap());
    bpf(LINK, &[program.as_raw_fd() as u64 | index << 32, TCX_EGRESS - u64::from(is_ingress)])
}
