//! Steady queries in the background, to show that a change loses none.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use crate::dns::{self, Answer, WHOAMI};
use crate::{Background, PATIENCE, Workload};

/// Each query waits this long, so a slow machine is not taken for a lost packet.
const LOST_AFTER: Duration = Duration::from_secs(5);

pub struct Traffic {
    /// Who answered each query, or why nobody did.
    results: Arc<Mutex<Vec<Result<String, String>>>>,
    pause: Arc<Mutex<Duration>>,
    _sender: Background,
}

impl Traffic {
    /// From one socket.
    pub fn udp(consumer: &Workload, server: SocketAddr) -> Self {
        let socket = consumer.udp(0, server);
        Self::start(move || dns::ask(&socket, WHOAMI, LOST_AFTER))
    }

    /// As a resolver library asks.
    pub fn from_new_ports(consumer: &Workload, server: SocketAddr) -> Self {
        let (netns, any) =
            (consumer.netns.clone(), if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
        Self::start(move || {
            let socket = netns.enter(|| std::net::UdpSocket::bind(any))?;
            socket.connect(server).and_then(|()| dns::ask(&socket, WHOAMI, LOST_AFTER))
        })
    }

    /// Over one connection.
    pub fn tcp(consumer: &Workload, server: SocketAddr) -> Self {
        let mut stream = consumer.connect(server, PATIENCE).unwrap();
        Self::start(move || dns::ask_over(&mut stream))
    }

    fn start(mut ask: impl FnMut() -> std::io::Result<Answer> + Send + 'static) -> Self {
        let results = Arc::new(Mutex::new(Vec::new()));
        let pause = Arc::new(Mutex::new(Duration::from_millis(2)));
        let (shared, shared_pause) = (results.clone(), pause.clone());
        let sender = Background::spawn(move |is_running| {
            while is_running() {
                let result = ask().map(|answer| answer.producer).map_err(|error| error.to_string());
                shared.lock().unwrap().push(result);
                let pause = *shared_pause.lock().unwrap();
                sleep(pause);
            }
        });
        let traffic = Self { results, pause, _sender: sender };
        traffic.next(5);
        traffic
    }

    /// Between two queries.
    pub fn set_pause(&self, pause: Duration) {
        *self.pause.lock().unwrap() = pause;
    }

    /// Waits for so many more queries, and returns who answered them, sorted and once each.
    #[track_caller]
    pub fn next(&self, count: usize) -> Vec<String> {
        let length = || self.results.lock().unwrap().len();
        // The one under way may have been sent before this call.
        let start = length() + 1;
        crate::until(length, |&length| length >= start + count);
        let mut producers: Vec<_> =
            self.results.lock().unwrap()[start..].iter().flatten().cloned().collect();
        producers.sort();
        producers.dedup();
        producers
    }

    /// Returns how many queries there have been, and panics if one was lost.
    #[track_caller]
    pub fn check(&self) -> usize {
        self.next(5);
        let results = self.results.lock().unwrap().clone();
        let lost: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
        assert!(
            lost.is_empty(),
            "{} of {} queries were lost: {}",
            lost.len(),
            results.len(),
            lost[0]
        );
        results.len()
    }

    /// Stops the queries too.
    #[track_caller]
    pub fn assert_none_lost(self) {
        self.check();
    }
}
