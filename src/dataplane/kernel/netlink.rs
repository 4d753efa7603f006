//! The node's links as a stream of events.

use std::time::Duration;

use anyhow::bail;
use futures::{StreamExt, TryStreamExt};
use nix::errno::Errno;
use nix::net::if_::if_nameindex;
use rtnetlink::Error::NetlinkError;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::link::{
    InfoPortKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::{MulticastGroup, new_connection, new_multicast_connection};
use tracing::warn;

use crate::dataplane::{Link, LinkEvent};

/// Starts with a list, and lists again whenever events may have been lost.
pub async fn watch_links(mut deliver: impl FnMut(LinkEvent)) {
    loop {
        if let Err(error) = follow(&mut deliver).await {
            warn!(%error, "lost track of the interfaces; listing them again");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn follow(deliver: &mut impl FnMut(LinkEvent)) -> anyhow::Result<()> {
    let (connection, _handle, mut messages) = new_multicast_connection(&[MulticastGroup::Link])?;
    let events = async {
        deliver(LinkEvent::Listed(list().await?));
        while let Some((message, _)) = messages.next().await {
            // A bridge reports its ports under its own family, and their leaving it as a deletion.
            let is_device =
                |message: &LinkMessage| message.header.interface_family == AddressFamily::Unspec;
            match message.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewLink(new))
                    if is_device(&new) =>
                {
                    deliver(LinkEvent::Changed(link(&new)));
                }
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelLink(old))
                    if is_device(&old) =>
                {
                    deliver(LinkEvent::Gone(old.header.index));
                }
                NetlinkPayload::Overrun(_) => bail!("events came faster than they were read"),
                _ => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        result = events => result,
        () = connection => bail!("the netlink socket closed"),
    }
}

/// Asks for one link at a time. The library would hold a whole dump parsed, at over 10 KB a link. The
/// socket is not the events' one, where a burst could crowd out an answer.
async fn list() -> anyhow::Result<Vec<Link>> {
    let (connection, handle, _) = new_connection()?;
    tokio::spawn(connection);
    let indexes: Vec<u32> = if_nameindex()?.iter().map(|interface| interface.index()).collect();
    let mut links = Vec::new();
    for index in indexes {
        match handle.link().get().match_index(index).execute().try_next().await {
            Err(NetlinkError(error)) if error.raw_code() == -(Errno::ENODEV as i32) => {}
            message => links.extend(message?.as_ref().map(link)),
        }
    }
    Ok(links)
}

fn link(message: &LinkMessage) -> Link {
    let running = message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
    let (mut name, mut mtu, mut controller, mut is_bridge_port) = ("", 0, None, false);
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(value) => name = value,
            LinkAttribute::Mtu(value) => mtu = *value,
            LinkAttribute::Controller(index) => controller = Some(*index),
            LinkAttribute::LinkInfo(facts) => {
                is_bridge_port = facts.contains(&LinkInfo::PortKind(InfoPortKind::Bridge));
            }
            _ => {}
        }
    }
    let bridge = controller.filter(|_| is_bridge_port);
    Link { index: message.header.index, name: name.into(), mtu, running, bridge }
}
