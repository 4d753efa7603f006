//! What traffic must survive: from every source, locally and between nodes, and in both families.

mod connections;
mod fast_path;
mod flows;
mod kernels;
mod neighbours;
mod rate_limits;
mod refusals;
mod sizes;
mod upgrades;

use std::io;
use std::net::{SocketAddr, UdpSocket};

use lab::{Family, PATIENCE};

pub use sizes::assert_all_sizes_cross;

use crate::site::Member;

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    let files = [
        kernels::scenarios,
        connections::scenarios,
        fast_path::scenarios,
        flows::scenarios,
        neighbours::scenarios,
        rate_limits::scenarios,
        refusals::scenarios,
        sizes::scenarios,
        upgrades::scenarios,
    ];
    files.into_iter().flat_map(|scenarios| scenarios()).collect()
}

/// A query that has reached its producer, and has not been answered yet.
struct OpenQuery<'a> {
    client: UdpSocket,
    server: &'a UdpSocket,
    seen_as: SocketAddr,
}

impl<'a> OpenQuery<'a> {
    fn send(consumer: &Member, family: Family, server: &'a UdpSocket) -> Self {
        Self::send_from(consumer, 0, family, server)
    }

    fn send_from(consumer: &Member, port: u16, family: Family, server: &'a UdpSocket) -> Self {
        let client = consumer.udp(port, family.frontend());
        client.set_read_timeout(Some(PATIENCE / 4)).unwrap();
        client.send(b"question").unwrap();
        Self { seen_as: server.recv_from(&mut [0; 16]).unwrap().1, client, server }
    }

    /// Whether its answer fails to come soon.
    fn loses_its_answer(self) -> bool {
        self.client.set_read_timeout(Some(PATIENCE / 100)).unwrap();
        self.answer().is_err()
    }

    fn answer(self) -> io::Result<usize> {
        self.server.send_to(b"answer", self.seen_as)?;
        self.client.recv(&mut [0; 16])
    }
}

/// Stops the producer's resolvers, and gives a socket in their place for each family.
fn take_over(producer: &mut Member) -> [UdpSocket; 2] {
    producer.servers.clear();
    Family::BOTH.map(|family| producer.bind(producer.backend(family)))
}
