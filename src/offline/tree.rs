//! A JSON value with YAML's merge keys resolved as kubectl resolves them.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// To kubectl, `<<` is one more assignment, so it overrides the keys that come before it. The YAML
/// specification and its libraries say otherwise, and a selector would then differ from the cluster's.
pub struct Tree(pub Value);

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

macro_rules! scalars {
    ($($visit:ident: $type:ty),+) => {
        $(fn $visit<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        })+
    };
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let next = || items.next_element::<Tree>().transpose();
        std::iter::from_fn(next).map(|item| Ok(item?.0)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Tree(value))) = entries.next_entry::<String, _>()? {
            let merged = match value {
                _ if key != "<<" => {
                    fields.insert(key, value);
                    continue;
                }
                Value::Array(maps) => maps,
                map => vec![map],
            };
            // Among several, the first wins.
            for map in merged.into_iter().rev() {
                let Value::Object(map) = map else {
                    return Err(Error::custom("`<<` takes a map or a list of maps"));
                };
                fields.extend(map);
            }
        }
        Ok(fields.into())
    }
}
