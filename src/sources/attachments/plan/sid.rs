//! An attachment's SRv6 segment identifier.

use std::net::Ipv6Addr;

use crate::model::{Key, Name};
use crate::sources::attachments::store::{Attachment, Store};

const BASE62: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
/// The four bits between the node and the VRF.
const FUNCTION: u16 = 0xE000;

#[derive(Debug, thiserror::Error)]
pub enum NoSid {
    #[error("its status.vpc {0:?} is not a base-62 number")]
    Identity(Name),
    #[error("BGPVRFInstance {0} {1}")]
    Vrf(Key, &'static str),
    #[error("BGPRouter {0} {1}")]
    Router(Key, &'static str),
}

pub fn sid(store: &Store, attachment: &Attachment) -> Result<Ipv6Addr, NoSid> {
    let name =
        vrf_name(attachment).ok_or_else(|| NoSid::Identity(attachment.vpc_identity.clone()))?;
    let bad_vrf = |fault| NoSid::Vrf(store.bgp_key(&name), fault);
    let vrf = store.vrf(&name).ok_or_else(|| bad_vrf("does not exist"))?;
    let vrf_id = in_range(vrf.id, 0xFFF).ok_or_else(|| bad_vrf("needs a vrfID from 1 to 4095"))?;

    let bad_router = |fault| NoSid::Router(store.bgp_key(&vrf.router), fault);
    let router = match store.router(&vrf.router) {
        None => return Err(bad_router("does not exist")),
        Some(router) if router.node != attachment.node => {
            return Err(bad_router("targets another node"));
        }
        Some(router) if router.has_class => return Err(bad_router("has a routerClassName")),
        Some(router) => router,
    };
    let locator = router.locator.filter(|locator| locator.prefix_len() == 48);
    let locator = locator.ok_or_else(|| bad_router("needs an IPv6 /48 as its srv6Locator"))?;
    let node_id = in_range(router.node_id, 0xDFFF)
        .ok_or_else(|| bad_router("needs a nodeID from 1 to 57343"))?;

    let [a, b, c, ..] = locator.addr().segments();
    Ok(Ipv6Addr::new(a, b, c, node_id, FUNCTION | vrf_id, 0, 0, 0))
}

/// The name of the BGPVRFInstance for the attachment's VPC on its node.
pub fn vrf_name(attachment: &Attachment) -> Option<String> {
    Some(format!("{}-{}", base62_to_hex(&attachment.vpc_identity)?, attachment.node))
}

fn in_range(id: i64, max: u16) -> Option<u16> {
    u16::try_from(id).ok().filter(|id| (1..=max).contains(id))
}

/// Long multiplication, since nothing bounds an identity but the length of an object's name.
fn base62_to_hex(text: &str) -> Option<String> {
    let mut reversed = vec![0];
    for byte in text.bytes() {
        let mut carry = BASE62.iter().position(|&digit| digit == byte)?;
        for digit in &mut reversed {
            carry += *digit * 62;
            (*digit, carry) = (carry % 16, carry / 16);
        }
        while carry > 0 {
            reversed.push(carry % 16);
            carry /= 16;
        }
        if reversed.len() > 253 {
            return None;
        }
    }
    Some(reversed.iter().rev().map(|&digit| char::from(BASE62[digit])).collect())
}

#[cfg(test)]
#[test]
fn identities_are_read_in_base_62() {
    assert_eq!(base62_to_hex("jU").unwrap(), "4d2");
    assert_eq!(base62_to_hex("00jU").unwrap(), "4d2");
    assert_eq!(base62_to_hex("0").unwrap(), "0");
    assert_eq!(base62_to_hex("7N42dgm5tFLK9N8MT7fHC8").unwrap(), format!("1{}", "0".repeat(32)));
    assert_eq!(base62_to_hex("j-U"), None);
}
