//! A TCP relay in front of the API server, for the faults of a network between them.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::Background;

pub struct Relay {
    pub address: SocketAddr,
    server: Arc<Mutex<SocketAddr>>,
    faults: Arc<Faults>,
    _listener: Background,
}

#[derive(Default)]
struct Faults {
    /// Holding them keeps a silenced connection open.
    clients: Mutex<Vec<Option<TcpStream>>>,
    /// Connections numbered below this stay open and carry nothing.
    silent_below: AtomicUsize,
    /// Unless 0, a connection is closed once it has carried more than this toward its client.
    byte_limit: AtomicUsize,
    cuts: AtomicUsize,
    bytes_to_clients: AtomicUsize,
    /// Nothing moves once `bytes_to_clients` has reached this.
    held_from: Mutex<Option<usize>>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        Self::between(TcpListener::bind((server.ip(), 0)).unwrap(), server)
    }

    /// It connects from the calling thread's network namespace, wherever the listener is.
    pub fn between(listener: TcpListener, server: SocketAddr) -> Self {
        listener.set_nonblocking(true).unwrap();
        let (address, faults) = (listener.local_addr().unwrap(), Arc::new(Faults::default()));
        let (shared, server) = (faults.clone(), Arc::new(Mutex::new(server)));
        let chosen = server.clone();
        let listener = Background::spawn(move |is_running| {
            while is_running() {
                let Ok((client, _)) = listener.accept() else {
                    thread::sleep(Duration::from_millis(5));
                    continue;
                };
                let Ok(server) = TcpStream::connect(*chosen.lock().unwrap()) else { continue };
                let mut clients = shared.clients.lock().unwrap();
                let number = clients.len();
                clients.push(client.try_clone().ok());
                for (from, to, is_answer) in [(&client, &server, false), (&server, &client, true)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let faults = shared.clone();
                    thread::spawn(move || faults.copy(number, from, to, is_answer));
                }
            }
        });
        Self { address, server, faults, _listener: listener }
    }

    /// New connections go to this server, as a load balancer's would.
    pub fn lead_to(&self, server: SocketAddr) {
        *self.server.lock().unwrap() = server;
    }

    /// The connections that are open now never carry another byte. New ones work.
    pub fn silence(&self) {
        self.faults.silent_below.store(self.faults.clients.lock().unwrap().len(), SeqCst);
    }

    /// While it is held, bytes wait and none is lost.
    pub fn set_held(&self, is_held: bool) {
        *self.faults.held_from.lock().unwrap() = is_held.then_some(0);
    }

    /// Holds it once it has carried this many bytes toward its clients in all.
    pub fn hold_after(&self, bytes: usize) {
        *self.faults.held_from.lock().unwrap() = Some(bytes);
    }

    pub fn is_held(&self) -> bool {
        self.faults.is_held()
    }

    /// Closes the connections that are open now.
    pub fn hang_up(&self) {
        for client in self.faults.clients.lock().unwrap().iter_mut().filter_map(Option::take) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Closes every connection that carries more than this many bytes. 0 lifts the limit.
    pub fn cut_after(&self, bytes: usize) {
        self.faults.byte_limit.store(bytes, SeqCst);
    }

    pub fn bytes_to_clients(&self) -> usize {
        self.faults.bytes_to_clients.load(SeqCst)
    }

    pub fn cuts(&self) -> usize {
        self.faults.cuts.load(SeqCst)
    }
}

impl Faults {
    fn is_held(&self) -> bool {
        self.held_from.lock().unwrap().is_some_and(|it| it <= self.bytes_to_clients.load(SeqCst))
    }

    fn copy(&self, number: usize, mut from: TcpStream, mut to: TcpStream, is_answer: bool) {
        let is_silent = || number < self.silent_below.load(SeqCst);
        let (mut buffer, mut total) = ([0; 16 * 1024], 0);
        to.set_nodelay(true).unwrap();
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            crate::until(|| self.is_held(), |is_held| !is_held);
            total += length;
            self.bytes_to_clients.fetch_add(if is_answer { length } else { 0 }, SeqCst);
            if (1..total).contains(&self.byte_limit.load(SeqCst)) {
                self.cuts.fetch_add(1, SeqCst);
                break;
            }
            if !is_silent() && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !is_silent() {
            let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
            self.clients.lock().unwrap()[number] = None;
        }
    }
}
