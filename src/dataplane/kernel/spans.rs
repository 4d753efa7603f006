//! The trie that leads from a packet to the route for its prefix and its range of ports.

use std::collections::HashMap;

use super::layout::{RouteKey, SPAN_HEAD_BITS, SPAN_IPV4_PREFIX, SPAN_IPV6_PREFIX, Span};
use super::table::Table;
use crate::dataplane::NotInstalled;

const ADDRESS_BITS: u32 = 128;

pub struct Spans {
    table: Table<Span, RouteKey>,
    /// A span leads to its last holder. Routes share prefixes, and a block of ports while one replaces another.
    holders: HashMap<Span, Vec<RouteKey>>,
}

impl Spans {
    pub fn new(table: Table<Span, RouteKey>) -> Self {
        Self { table, holders: HashMap::new() }
    }

    /// After an error it is still held, and may be held again.
    pub fn hold(&mut self, key: &RouteKey) -> Result<(), NotInstalled> {
        for span in spans_of(key) {
            let holders = self.holders.entry(span).or_default();
            holders.retain(|holder| holder != key);
            holders.push(*key);
            self.table.set(&span, key)?;
        }
        Ok(())
    }

    pub fn release(&mut self, key: &RouteKey) -> Result<(), NotInstalled> {
        for span in spans_of(key).into_iter().rev() {
            let mut holders = self.holders.remove(&span).unwrap_or_default();
            holders.retain(|holder| holder != key);
            let Some(&last) = holders.last() else {
                self.table.delete(&span)?;
                continue;
            };
            self.holders.insert(span, holders);
            self.table.set(&span, &last)?;
        }
        Ok(())
    }

    /// Makes the map hold exactly what was written, and returns how many entries differed.
    pub fn repair(&mut self) -> usize {
        self.table.restore(
            &self
                .holders
                .iter()
                .filter_map(|(span, holders)| Some((*span, *holders.last()?)))
                .collect(),
        )
    }
}

/// Its ports, and then its prefix.
fn spans_of(key: &RouteKey) -> Vec<Span> {
    let head =
        Span { origin: key.origin as u32, address: bytemuck::cast(key.address), ..Span::default() };
    let whole = Span { length: SPAN_HEAD_BITS + ADDRESS_BITS, kind: key.bits, ..head };
    let block = |(port, bits): (u16, u32)| Span {
        length: whole.length + 8 + bits,
        protocol: key.protocol,
        port: port.to_be(),
        ..whole
    };
    let mut spans: Vec<_> = match key.port {
        0 => vec![whole],
        first => blocks(u16::from_be(first), u16::from_be(key.last_port)).map(block).collect(),
    };
    let length = u32::from(key.bits) - 1;
    let kind = if std::net::IpAddr::from(key.address).is_ipv4() {
        SPAN_IPV4_PREFIX
    } else {
        SPAN_IPV6_PREFIX
    };
    spans.extend((length < ADDRESS_BITS).then_some(Span {
        length: SPAN_HEAD_BITS + length,
        kind,
        ..head
    }));
    spans
}

/// The fewest aligned blocks that make up a range, each as its first port and how many bits its ports share.
fn blocks(first: u16, last: u16) -> impl Iterator<Item = (u16, u32)> {
    let (mut next, end) = (u32::from(first), u32::from(last) + 1);
    std::iter::from_fn(move || {
        let free_bits = next.trailing_zeros().min(end.checked_sub(next)?.checked_ilog2()?);
        let start = next as u16;
        next += 1 << free_bits;
        Some((start, u16::BITS - free_bits))
    })
}

#[cfg(test)]
#[test]
fn a_range_is_at_most_thirty_blocks_that_cover_exactly_its_ports() {
    lab::model::for_seeds(200, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let first = rng.u16(1..) >> rng.u8(..16) | 1;
        let last = if rng.bool() { u16::MAX } else { rng.u16(first..) };
        let ports = blocks(first, last).flat_map(|(start, bits)| {
            let size = 1 << (16 - bits);
            assert_eq!(u32::from(start) % size, 0);
            u32::from(start)..u32::from(start) + size
        });
        assert!(ports.eq(u32::from(first)..=last.into()) && blocks(first, last).count() <= 30);
    });
}
