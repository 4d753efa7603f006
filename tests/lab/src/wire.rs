//! Whole Ethernet frames on one of the lab's interfaces.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc::{AF_PACKET, ETH_P_ALL, SOL_PACKET, setsockopt, sockaddr_ll};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use crate::{Netns, PATIENCE};

pub struct Wire(Socket);

impl Wire {
    pub fn open(netns: &Netns, interface: &str) -> Self {
        let (socket, index) = netns.enter(|| {
            (Socket::new(Domain::PACKET, Type::RAW, None), nix::net::if_::if_nametoindex(interface))
        });
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage is zeroed, and large enough for an address of any family.
        let link = unsafe { storage.view_as::<sockaddr_ll>() };
        link.sll_family = AF_PACKET as u16;
        link.sll_protocol = (ETH_P_ALL as u16).to_be();
        link.sll_ifindex = index.unwrap() as i32;
        // SAFETY: the storage holds a sockaddr_ll, as its family says.
        let address = unsafe { SockAddr::new(storage, size_of::<sockaddr_ll>() as u32) };
        let socket = socket.unwrap();
        socket.bind(&address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// As a tap with offloads reads and writes.
    pub(crate) fn with_offloads(netns: &Netns, interface: &str) -> File {
        const PACKET_VNET_HDR: i32 = 15;
        let (Self(socket), on) = (Self::open(netns, interface), 1i32);
        // SAFETY: the kernel reads one int, which outlives the call.
        let result = unsafe {
            setsockopt(socket.as_raw_fd(), SOL_PACKET, PACKET_VNET_HDR, (&raw const on).cast(), 4)
        };
        assert_eq!(result, 0);
        OwnedFd::from(socket).into()
    }

    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).unwrap();
    }

    /// The frames that have come, or that other sockets have sent, since the last call.
    pub fn drain(&self) -> Vec<Vec<u8>> {
        let mut buffer = vec![0; 65_536];
        self.0.set_nonblocking(true).unwrap();
        let next = || (&self.0).read(&mut buffer).ok().map(|length| buffer[..length].to_vec());
        let frames = std::iter::from_fn(next).collect();
        self.0.set_nonblocking(false).unwrap();
        frames
    }

    /// The next frame, in either direction, that `is_wanted`.
    pub fn capture(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        let (mut buffer, started) = (vec![0; 65_536], std::time::Instant::now());
        loop {
            assert!(started.elapsed() < crate::PATIENCE, "only other frames came");
            let length = (&self.0).read(&mut buffer).expect("no such frame came");
            if is_wanted(&buffer[..length]) {
                return buffer[..length].into();
            }
        }
    }
}
