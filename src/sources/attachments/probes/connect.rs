//! A TCP connect to a producer that the node has no route to, and whose address others may share.
//!
//! The socket is bound to the producer's interface. IPv4 then takes the address to be on that link.
//! IPv6 insists on a route, so each gets one in a side table that only probes' packets can reach.
//! So does IPv4 under `rp_filter`, for the answer's sake.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;
use std::time::Duration;

use futures::TryStreamExt;
use rtnetlink::packet_route::IpProtocol;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::{Probe, ProbeError};

/// The side table's number and the probes' mark. It avoids the bits that kube-proxy and the common
/// CNIs test.
const TABLE: u32 = 0x3053;
/// Each interface's IPv4 table is numbered by its index from here.
const IPV4_TABLES: u32 = TABLE << 16;
/// Ahead of the rule that sends a VRF's traffic to its own table.
const RULE_PRIORITY: u32 = 99;
/// How long a route outlasts its last probe. On a bridge it would not go with the producer's interface.
const ROUTE_GRACE: Duration = Duration::from_mins(5);

pub async fn connect(probe: &Probe, interface: u32, address: IpAddr) -> Result<(), ProbeError> {
    let (socket, _way_back) = prepare(probe, interface, address)
        .await
        .map_err(|error| ProbeError::Unavailable(format!("{error:#}")))?;
    match timeout(probe.timeout, socket.connect(SocketAddr::new(address, probe.port.get()))).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            Err(ProbeError::Unavailable("the node has no address to probe from".into()))
        }
        Ok(Err(error)) => Err(ProbeError::Failed(error.to_string())),
        Err(_) => Err(ProbeError::Failed(format!("no answer within {:?}", probe.timeout))),
    }
}

async fn prepare(
    probe: &Probe,
    interface: u32,
    address: IpAddr,
) -> anyhow::Result<(TcpSocket, Option<WayBack>)> {
    let socket = Socket::new(Domain::for_address((address, 0).into()), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    let way_back = match address {
        IpAddr::V4(address) if filters_by_reverse_path(interface)? => {
            Some(WayBack::open(&socket, interface, address).await?)
        }
        _ => None,
    };
    socket.bind_device_by_index_v4(NonZeroU32::new(interface))?;
    if let IpAddr::V6(address) = address {
        socket.set_mark(TABLE)?;
        let netlink = open_netlink()?;
        add_route(&netlink, interface, address, probe.timeout + ROUTE_GRACE).await?;
        // The producer can answer a link-local address whatever its own routes are.
        if let Some(source) = link_local_address(&netlink, interface).await? {
            socket.bind(&SocketAddrV6::new(source, 0, 0, interface).into())?;
        }
    }
    Ok((TcpSocket::from_std_stream(socket.into()), way_back))
}

fn filters_by_reverse_path(interface: u32) -> anyhow::Result<bool> {
    let name = nix::net::if_::if_indextoname(interface)?;
    let is_on = |scope: &str| {
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"))
            .map(|setting| setting.trim() != "0")
    };
    Ok(is_on("all")? || is_on(&name.to_string_lossy())?)
}

/// A route to the producer for one socket, while that is open. The check of an answer's reverse path
/// ignores marks, so the rule goes by the socket's port.
struct WayBack {
    netlink: Handle,
    route: RouteMessage,
    rule: RuleMessage,
}

impl WayBack {
    async fn open(socket: &Socket, interface: u32, address: Ipv4Addr) -> anyhow::Result<Self> {
        // Before it is bound to the interface, so that no other socket has the port.
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
        let port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
        let (netlink, table) = (open_netlink()?, IPV4_TABLES + interface);
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(address, 32)
            .output_interface(interface);
        let route = route
            .scope(rtnetlink::packet_route::route::RouteScope::Link)
            .priority(port.into())
            .table_id(table)
            .build();
        let mut rule = netlink
            .rule()
            .add()
            .v4()
            .destination_prefix(address, 32)
            .table_id(table)
            .priority(RULE_PRIORITY)
            .action(RuleAction::ToTable);
        let ports = RulePortRange { start: port, end: port };
        rule.message_mut().attributes.extend([
            RuleAttribute::IpProtocol(IpProtocol::Tcp),
            RuleAttribute::SourcePortRange(ports),
        ]);
        let way_back = Self { rule: rule.message_mut().clone(), route: route.clone(), netlink };
        way_back.netlink.route().add(route).replace().execute().await?;
        rule.execute().await?;
        Ok(way_back)
    }
}

impl Drop for WayBack {
    fn drop(&mut self) {
        let (rule, route) = (
            self.netlink.rule().del(self.rule.clone()),
            self.netlink.route().del(self.route.clone()),
        );
        tokio::spawn(async { (rule.execute().await, route.execute().await) });
    }
}

/// The connection ends when the handle is dropped.
fn open_netlink() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn add_route(
    netlink: &Handle,
    interface: u32,
    address: Ipv6Addr,
    lifetime: Duration,
) -> Result<(), rtnetlink::Error> {
    let rule = netlink.rule().add().v6().fw_mark(TABLE).table_id(TABLE).priority(RULE_PRIORITY);
    match rule.action(RuleAction::ToTable).execute().await {
        Err(rtnetlink::Error::NetlinkError(error))
            if error.to_io().kind() == io::ErrorKind::AlreadyExists => {}
        result => result?,
    }
    // Its own metric lets each interface have a route to an address that several producers share.
    let route = RouteMessageBuilder::<Ipv6Addr>::new().destination_prefix(address, 128);
    let mut route = route.output_interface(interface).priority(interface).table_id(TABLE).build();
    route.attributes.push(RouteAttribute::Expires(lifetime.as_secs() as u32));
    netlink.route().add(route).replace().execute().await
}

async fn link_local_address(
    netlink: &Handle,
    interface: u32,
) -> Result<Option<Ipv6Addr>, rtnetlink::Error> {
    let addresses: Vec<_> =
        netlink.address().get().set_link_index_filter(interface).execute().try_collect().await?;
    let usable = addresses
        .into_iter()
        .filter(|message| !message.header.flags.contains(AddressHeaderFlags::Tentative));
    Ok(usable.flat_map(|message| message.attributes).find_map(|attribute| match attribute {
        AddressAttribute::Address(IpAddr::V6(address)) if address.is_unicast_link_local() => {
            Some(address)
        }
        _ => None,
    }))
}

/// Removes the rules and the side tables.
pub async fn remove_routes() -> anyhow::Result<()> {
    let netlink = open_netlink()?;
    let is_ours =
        |&table: &u32| table == TABLE || (IPV4_TABLES..IPV4_TABLES + (1 << 24)).contains(&table);
    let families = [
        (IpVersion::V4, RouteMessageBuilder::<Ipv4Addr>::new().build()),
        (IpVersion::V6, RouteMessageBuilder::<Ipv6Addr>::new().build()),
    ];
    // A kernel without IPv6 cannot list its rules, and has none.
    let has_ipv6 = std::fs::exists("/proc/net/if_inet6")?;
    for (version, every_route) in
        families.into_iter().filter(|family| has_ipv6 || family.0 == IpVersion::V4)
    {
        let rules: Vec<_> = netlink.rule().get(version).execute().try_collect().await?;
        for rule in rules {
            if rule
                .attributes
                .iter()
                .any(|attribute| matches!(attribute, RuleAttribute::Table(table) if is_ours(table)))
            {
                netlink.rule().del(rule).execute().await?;
            }
        }
        let routes: Vec<_> = netlink.route().get(every_route).execute().try_collect().await?;
        for route in routes {
            if route.attributes.iter().any(
                |attribute| matches!(attribute, RouteAttribute::Table(table) if is_ours(table)),
            ) {
                netlink.route().del(route).execute().await?;
            }
        }
    }
    Ok(())
}
