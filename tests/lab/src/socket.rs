//! Closing a socket for certain.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use crate::until_eq;

/// Returns once the socket, which is of this thread's network namespace, has let go of its port.
/// Dropping it is not enough: a process that another thread is starting holds a copy until `exec`.
pub fn close(socket: impl Into<OwnedFd>) {
    let inode = File::from(socket.into()).metadata().unwrap().ino().to_string();
    let lists_it = |table: &&str| {
        let rows = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        rows.lines().any(|row| row.split_whitespace().nth(9) == Some(&inode))
    };
    until_eq(|| ["udp", "udp6", "tcp", "tcp6"].into_iter().find(lists_it), None);
}

#[test]
fn a_port_is_free_although_a_process_was_being_started() {
    use std::io::{Read, Write, pipe};
    use std::os::unix::process::CommandExt;
    use std::{net::UdpSocket, process::Command, thread, time::Duration};

    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let (mut forked, mut announce) = pipe().unwrap();
    let mut command = Command::new("true");
    let dawdle = move || announce.write_all(b"!").map(|()| thread::sleep(Duration::from_secs(1)));
    // SAFETY: writing to a pipe and sleeping neither allocate nor lock.
    unsafe { command.pre_exec(dawdle) };
    let starter = thread::spawn(move || crate::run(&mut command));
    forked.read_exact(&mut [0]).unwrap();

    close(socket);
    UdpSocket::bind(address).unwrap();
    starter.join().unwrap();
}
