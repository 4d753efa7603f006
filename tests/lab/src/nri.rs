//! The runtime's side of NRI, for nodes without containerd and for what containerd would never send.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use crate::objects::Object;
use crate::{PATIENCE, eventually};

#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub pod: Object,
    pub namespace_file: String,
}

pub struct Runtime {
    pub socket: PathBuf,
    listener: UnixListener,
}

/// A plugin that has registered.
pub struct Plugin {
    stream: UnixStream,
    calls: u32,
}

impl Sandbox {
    /// The payload of `StateChange`.
    pub fn event(&self, event: u8) -> Vec<u8> {
        [vec![1 << 3, event], field(2, self.encode())].concat()
    }

    fn encode(&self) -> Vec<u8> {
        let pod = &self.pod;
        let pairs = |number, part: &str| {
            let pairs = pod["metadata"][part].as_object().into_iter().flatten();
            pairs.map(move |(key, value)| {
                field(number, [field(1, key), field(2, value.as_str().unwrap())].concat())
            })
        };
        let addresses = pod["status"]["podIPs"].as_array().into_iter().flatten();
        let addresses = addresses.map(|it| field(10, it["ip"].as_str().unwrap()));
        let network = [field(1, "network"), field(2, &self.namespace_file)].concat();
        let names = [
            field(1, &self.id),
            field(2, pod.name()),
            field(3, pod.uid()),
            field(4, pod.namespace()),
        ];
        names
            .into_iter()
            .chain(pairs(5, "labels"))
            .chain(pairs(6, "annotations"))
            .chain([field(8, field(5, network))])
            .chain(addresses)
            .flatten()
            .collect()
    }
}

impl Runtime {
    pub fn listen(socket: PathBuf) -> Self {
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { socket, listener }
    }

    /// Waits for a plugin, and tells it of these sandboxes, one to a message.
    pub fn accept(&self, running: &[&Sandbox]) -> Plugin {
        let (stream, _) = eventually(|| self.listener.accept());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut plugin = Plugin { stream, calls: 1 };
        assert!(String::from_utf8_lossy(&plugin.receive()).contains("RegisterPlugin"));
        plugin.call("Configure", &[]);
        for sandbox in running {
            plugin.call("Synchronize", &[field(1, sandbox.encode()), vec![3 << 3, 1]].concat());
        }
        plugin.call("Synchronize", &[]);
        plugin
    }
}

impl Plugin {
    /// Returns once the plugin lets the pod start.
    pub fn run(&mut self, sandbox: &Sandbox) {
        self.call("StateChange", &sandbox.event(1));
    }

    /// Whether the plugin lets the pod start, and if not, its whole answer.
    pub fn try_run(&mut self, sandbox: &Sandbox) -> Result<(), String> {
        self.try_call("StateChange", &sandbox.event(1))
    }

    pub fn stop(&mut self, sandbox: &Sandbox) {
        self.call("StopPodSandbox", &field(1, sandbox.encode()));
    }

    /// It panics if the answer is an error, which would fail the pod.
    pub fn call(&mut self, method: &str, payload: &[u8]) {
        self.try_call(method, payload).unwrap();
    }

    fn try_call(&mut self, method: &str, payload: &[u8]) -> Result<(), String> {
        self.calls += 2;
        self.send(&piece(&request(self.calls, method, payload)));
        let response = self.receive();
        assert_eq!(response[4..10], [&self.calls.to_be_bytes()[..], &[2, 0]].concat());
        let has_succeeded = response[10..12] == field(1, "");
        has_succeeded.then_some(()).ok_or_else(|| String::from_utf8_lossy(&response).into())
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut header = [0; 8];
        self.stream.read_exact(&mut header).unwrap();
        let mut message = vec![0; u64::from_be_bytes(header) as u32 as usize];
        self.stream.read_exact(&mut message).unwrap();
        message
    }
}

/// A ttrpc request.
pub fn request(call: u32, method: &str, payload: &[u8]) -> Vec<u8> {
    let body =
        [field(1, "nri.pkg.api.v1alpha1.Plugin"), field(2, method), field(3, payload)].concat();
    [&(body.len() as u32).to_be_bytes()[..], &call.to_be_bytes(), &[1, 0], &body].concat()
}

/// Some bytes of the stream of the runtime's calls, as they go over the socket.
pub fn piece(bytes: &[u8]) -> Vec<u8> {
    [&1u32.to_be_bytes(), &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// A protobuf field that has a length.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![number << 3 | 2], value.as_ref().len());
    while length >= 128 {
        bytes.push(length as u8 | 128);
        length >>= 7;
    }
    [&bytes, &[length as u8][..], value.as_ref()].concat()
}
