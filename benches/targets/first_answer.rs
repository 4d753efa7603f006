//! Times a write until a bare watcher sees it, and until the consumer is answered.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use lab::{Api, PATIENCE, Workload, dns};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::report::milliseconds;

/// How often the consumer asks, or after 1% of its wait if that is longer. Half of it is added to
/// the figure, on average.
const RETRY: Duration = Duration::from_micros(100);
/// In the writes that are timed, and in no others.
pub const MARK: &str = "timed-write";

/// A consumer, what it dials, and how the name begins of the producer whose answer it waits for.
pub type Question<'a> = (&'a Workload, SocketAddr, &'a str);

/// When each marked write reaches a watcher that does nothing else.
pub fn bare_watcher(api: &Api, path: &str) -> Receiver<Instant> {
    let ((sender, receiver), events) = (channel(), api.watch(path));
    let marked =
        events.filter(|line| line.contains(MARK) && !line.starts_with(r#"{"type":"DELETED""#));
    thread::spawn(move || marked.map(|_| Instant::now()).try_for_each(|seen| sender.send(seen)));
    receiver
}

/// Keeps the samples out of step with the churn.
pub fn pause() {
    thread::sleep(Duration::from_micros(fastrand::u64(10_000..30_000)));
}

/// The floor and the first answer, in milliseconds from the start of the write.
pub fn time(
    watcher: &Receiver<Instant>,
    (consumer, server, producer): Question<'_>,
    write: impl FnOnce() + Send,
) -> (f64, f64) {
    let (sent, answered) = thread::scope(|scope| {
        let writer = scope.spawn(|| (Instant::now(), write()).0);
        let answered = consumer.netns.enter(|| ask_until_answered(server, producer));
        (writer.join().unwrap(), answered)
    });
    let seen = watcher.recv_timeout(PATIENCE).unwrap();
    assert!(seen > sent && answered > sent, "the consumer was served before the write");
    (milliseconds(seen - sent), milliseconds(answered - sent))
}

/// Each query has a new port, as a resolver's has.
fn ask_until_answered(server: SocketAddr, producer: &str) -> Instant {
    let (question, started) = (dns::question(dns::WHOAMI), Instant::now());
    let (mut sockets, mut due) = (VecDeque::new(), started);
    loop {
        assert!(started.elapsed() < PATIENCE, "no answer came");
        if due <= Instant::now() {
            let socket =
                UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap();
            socket.send_to(&question, server).unwrap();
            sockets.truncate(15);
            sockets.push_front(socket);
            due = Instant::now() + RETRY.max(started.elapsed() / 100);
        }
        let mut waiting =
            sockets.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect_vec();
        ppoll(&mut waiting, Some(due.saturating_duration_since(Instant::now()).into()), None)
            .unwrap();
        for (socket, _) in sockets.iter().zip(waiting).filter(|(_, it)| it.any() == Some(true)) {
            let (now, mut buffer) = (Instant::now(), [0; 512]);
            let length = socket.recv(&mut buffer).unwrap();
            if dns::parse(&buffer[..length]).unwrap().producer.starts_with(producer) {
                return now;
            }
        }
    }
}
