//! Taps, and frames copied between two ends, as a hypervisor does for its guest.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};

use nix::libc::{
    IFF_NO_PI, IFF_TAP, IFF_VNET_HDR, TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6, TUNSETIFF, TUNSETOFFLOAD,
    c_ulong, ifreq, ioctl,
};
use nix::poll::{PollFd, PollFlags, poll};

use crate::Background;

/// The interface lasts as long as the file.
pub fn open(name: &str) -> File {
    open_with(name, 0)
}

/// Each frame follows a header that describes its batch and its partial checksum.
pub fn with_offloads(name: &str) -> File {
    let file = open_with(name, IFF_VNET_HDR);
    let offloads = c_ulong::from(TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6);
    // SAFETY: TUNSETOFFLOAD takes only a number.
    assert_eq!(unsafe { ioctl(file.as_raw_fd(), TUNSETOFFLOAD, offloads) }, 0);
    file
}

fn open_with(name: &str, flags: i32) -> File {
    let file = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    // SAFETY: all zeros is a valid ifreq.
    let mut request: ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    request.ifr_ifru.ifru_flags = (IFF_TAP | IFF_NO_PI | flags) as _;
    // SAFETY: TUNSETIFF reads and writes one ifreq, which outlives the call.
    assert_eq!(unsafe { ioctl(file.as_raw_fd(), TUNSETIFF, &raw mut request) }, 0);
    file
}

pub fn join(taps: [File; 2]) -> Background {
    Background::spawn(move |is_running| {
        let mut frame = vec![0; 1 << 17];
        while is_running() {
            let mut ends = taps.each_ref().map(|tap| PollFd::new(tap.as_fd(), PollFlags::POLLIN));
            poll(&mut ends, 20u8).unwrap();
            for side in (0..2).filter(|&side| ends[side].any() == Some(true)) {
                // A tap that is down refuses frames, as a cable would lose them.
                let _ = (&taps[side])
                    .read(&mut frame)
                    .and_then(|length| (&taps[1 - side]).write(&frame[..length]));
            }
        }
    })
}
