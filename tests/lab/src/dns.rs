//! A DNS server that tells each client who answered, and a client for it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{Name, RData, Record, RecordType};

use crate::{Background, PATIENCE, Workload, close};

pub const WHOAMI: &str = "whoami.internal.";
/// Its answer has 3,000 bytes more.
pub const LARGE: &str = "large.internal.";
/// How often a server looks up to see whether it should stop.
const TICK: Duration = Duration::from_millis(20);
/// Longer than any scenario, which may keep a connection idle from start to end.
const ABANDONED_AFTER: Duration = Duration::from_secs(1800);

/// What the server saw.
#[derive(Debug, PartialEq)]
pub struct Answer {
    pub producer: String,
    pub service: SocketAddr,
    pub client: SocketAddr,
}

/// Serves over UDP and TCP until dropped. Connections that are open then carry on.
pub struct Resolver {
    _servers: [Background; 2],
}

impl Resolver {
    pub fn start(workload: &Workload, name: &str, service: SocketAddr) -> Self {
        workload.accept(service.ip());
        Self::at_own_address(workload, name, service)
    }

    pub fn at_own_address(workload: &Workload, name: &str, service: SocketAddr) -> Self {
        let name = name.to_owned();
        let whoami = move |query: &Query, client: SocketAddr| {
            let mut texts = vec![name.clone(), service.to_string(), client.to_string()];
            if query.name.to_ascii() == LARGE {
                texts.extend(vec!["x".repeat(249); 12]);
            }
            vec![Record::from_rdata(
                query.name.clone(),
                0,
                RData::TXT(TXT::try_new(texts.into_iter().map(String::into_bytes)).unwrap()),
            )]
        };
        let (udp, tcp) = (workload.bind(service), workload.listen(service));
        // The threads stay in the namespace that they start in, where they close their sockets.
        let serve = || [serve_udp(udp, whoami.clone()), serve_tcp(tcp, whoami)];
        Self { _servers: workload.netns.enter(serve) }
    }
}

pub trait Zone: Fn(&Query, SocketAddr) -> Vec<Record> + Clone + Send + 'static {}
impl<F: Fn(&Query, SocketAddr) -> Vec<Record> + Clone + Send + 'static> Zone for F {}

pub fn serve_udp(socket: UdpSocket, zone: impl Zone) -> Background {
    socket.set_read_timeout(Some(TICK)).unwrap();
    Background::spawn(move |is_running| {
        let mut buffer = [0; 512];
        while is_running() {
            if let Ok((length, client)) = socket.recv_from(&mut buffer)
                && let Ok(response) = respond(&buffer[..length], client, &zone)
            {
                let _ = socket.send_to(&response, client);
            }
        }
        close(socket);
    })
}

fn serve_tcp(listener: TcpListener, zone: impl Zone) -> Background {
    socket2::SockRef::from(&listener).set_read_timeout(Some(TICK)).unwrap();
    Background::spawn(move |is_running| {
        while is_running() {
            let Ok((mut stream, client)) = listener.accept() else { continue };
            let zone = zone.clone();
            thread::spawn(move || -> io::Result<()> {
                stream.set_read_timeout(Some(ABANDONED_AFTER))?;
                loop {
                    let response = respond(&read_framed(&mut stream)?, client, &zone)?;
                    write_framed(&mut stream, &response)?;
                }
            });
        }
        close(listener);
    })
}

fn respond(request: &[u8], client: SocketAddr, zone: &impl Zone) -> io::Result<Vec<u8>> {
    let mut message = Message::from_vec(request).map_err(io::Error::other)?.into_response();
    message.answers = message.queries.iter().flat_map(|query| zone(query, client)).collect();
    message.to_vec().map_err(io::Error::other)
}

pub fn question(name: &str) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::TXT));
    message.to_vec().unwrap()
}

/// Sends one query, with no retry. Late answers to earlier ones are skipped.
pub fn ask(socket: &UdpSocket, name: &str, patience: Duration) -> io::Result<Answer> {
    let (question, mut buffer) = (question(name), [0; 4096]);
    socket.set_read_timeout(Some(patience))?;
    socket.send(&question)?;
    loop {
        let length = socket.recv(&mut buffer)?;
        if buffer[..2] == question[..2] {
            return parse(&buffer[..length]);
        }
    }
}

pub fn ask_over(stream: &mut TcpStream) -> io::Result<Answer> {
    write_framed(stream, &question(WHOAMI))?;
    parse(&read_framed(stream)?)
}

pub fn parse(response: &[u8]) -> io::Result<Answer> {
    let message = Message::from_vec(response).map_err(io::Error::other)?;
    let RData::TXT(txt) = &message.answers[0].data else { panic!("not a TXT record: {message}") };
    let text = |index: usize| str::from_utf8(&txt.txt_data[index]).unwrap();
    Ok(Answer {
        producer: text(0).into(),
        service: text(1).parse().unwrap(),
        client: text(2).parse().unwrap(),
    })
}

fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

impl Workload {
    /// One query from a new socket. It panics unless that very query is answered.
    #[track_caller]
    pub fn ask(&self, server: SocketAddr) -> Answer {
        ask(&self.new_udp(server), WHOAMI, PATIENCE / 4).expect("the query was not answered")
    }

    /// One query, which is given up on soon.
    pub fn try_ask(&self, server: SocketAddr) -> io::Result<Answer> {
        ask(&self.new_udp(server), WHOAMI, Duration::from_millis(300))
    }
}
