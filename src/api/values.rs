//! Scalar types that several kinds share, parsed once and with their own schemas.

use std::net::IpAddr;
use std::num::NonZeroU16;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Protocol;

/// Gives a type a schema that is written out in place, as CRDs require.
macro_rules! inline_schema {
    ($type:ty, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(super) use inline_schema;

inline_schema!(Protocol, {"type": "string", "enum": ["tcp", "udp"]});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port(NonZeroU16);

inline_schema!(Port, {"type": "integer", "format": "int32", "minimum": 1, "maximum": 65535});

impl Port {
    pub fn get(self) -> u16 {
        self.0.get()
    }
}

/// What CEL's `isIP` accepts: no zones and no IPv4-mapped forms.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "IpAddr")]
pub struct Address(pub IpAddr);

inline_schema!(Address, {
    "type": "string",
    "x-kubernetes-validations": [{
        "rule": "isIP(self)",
        "message": "must be an IP address, without a zone and not IPv4-mapped",
    }],
});

impl TryFrom<IpAddr> for Address {
    type Error = String;

    fn try_from(address: IpAddr) -> Result<Self, String> {
        match address.to_canonical() {
            plain if plain == address => Ok(Self(address)),
            plain => Err(format!("{address} is IPv4-mapped; write {plain}")),
        }
    }
}

/// An RFC 3339 time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Timestamp);

inline_schema!(Time, {"type": "string", "format": "date-time"});

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // jiff also takes the shorter forms of ISO 8601, which the API server refuses.
        let is_full = text.get(10..11).is_some_and(|separator| separator.eq_ignore_ascii_case("T"))
            && text.get(16..17) == Some(":");
        // People write 9999-12-31 for "never", and jiff's range ends a day earlier.
        let is_never = || text.replacen("9999-12-3", "9998-12-3", 1).parse::<Timestamp>().is_ok();
        match text.parse() {
            Ok(time) if is_full => Ok(Self(time)),
            Err(_) if is_full && is_never() => Ok(Self(Timestamp::MAX)),
            _ => Err(format!("{text:?} is not a time such as 2030-01-02T15:04:05Z")),
        }
    }
}
