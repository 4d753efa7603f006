//! Times a write until a bare watcher sees it, and until the consumer is answered.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use lab::{Api, PATIENCE, Workload, dns};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::report::milliseconds;

/// How often the consumer asks. Half of it is added to our figure, on average.
const RETRY: Duration = Duration::from_micros(250);
/// In the writes that are timed, and in no others.
pub const MARK: &str = "timed-write";

/// When each marked write reaches a watcher that does nothing else.
pub fn bare_watcher(api: &Api, path: &str) -> Receiver<Instant> {
    let ((sender, receiver), events) = (channel(), api.watch(path));
    let marked =
        events.filter(|line| line.contains(MARK) && !line.starts_with(r#"{"type":"DELETED""#));
    thread::spawn(move || marked.map(|_| Instant::now()).try_for_each(|seen| sender.send(seen)));
    receiver
}

/// The floor and the first answer, in milliseconds from the start of the write.
pub fn time(
    watcher: &Receiver<Instant>,
    consumer: &Workload,
    server: SocketAddr,
    write: impl FnOnce() + Send,
) -> (f64, f64) {
    // The pause keeps the samples out of step with the churn.
    thread::sleep(Duration::from_micros(fastrand::u64(10_000..30_000)));
    let (sent, answered) = thread::scope(|scope| {
        let writer = scope.spawn(|| (Instant::now(), write()).0);
        let answered = consumer.netns.enter(|| ask_until_answered(server));
        (writer.join().unwrap(), answered)
    });
    let seen = watcher.recv_timeout(PATIENCE).unwrap();
    assert!(seen > sent && answered > sent, "the consumer was served before the write");
    (milliseconds(seen - sent), milliseconds(answered - sent))
}

/// Moves to a new port every few milliseconds, since connection tracking remembers a failed one.
fn ask_until_answered(server: SocketAddr) -> Instant {
    let (question, started) = (dns::question(dns::WHOAMI), Instant::now());
    let open = || UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap();
    let mut sockets = vec![open()];
    for attempt in 1.. {
        assert!(started.elapsed() < PATIENCE, "no answer came");
        if attempt % 8 == 0 {
            sockets.insert(0, open());
            sockets.truncate(4);
        }
        sockets[0].send_to(&question, server).unwrap();
        let mut waiting: Vec<_> =
            sockets.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
        if ppoll(&mut waiting, Some(RETRY.into()), None).unwrap() > 0 {
            break;
        }
    }
    Instant::now()
}
