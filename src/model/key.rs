//! An object's namespace and name.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An object's namespace and name, written `namespace/name`.
///
/// Keys are ordered by namespace and then name, by bytes, which is what "first" means everywhere.
#[derive(Clone, Eq, PartialOrd, Ord)]
pub struct Key(Arc<str>);

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        let is_same = self.0 == other.0;
        #[cfg(test)]
        is_same.then(crate::testing::end_lookup);
        is_same
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        // Nearly all work looks objects up by key, so this is where tests count it.
        #[cfg(test)]
        crate::testing::begin_lookup();
        self.0.hash(hasher);
    }
}

/// Sorts below every byte of a name, so that one string comparison orders both parts.
const SEPARATOR: char = '\0';

impl Key {
    /// The namespace is empty for cluster-scoped objects.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}{SEPARATOR}{name}").into())
    }

    /// The part before the slash.
    pub fn namespace(&self) -> &str {
        self.parts().0
    }

    /// The part after the slash.
    pub fn name(&self) -> &str {
        self.parts().1
    }

    /// Another object in the same namespace.
    pub(crate) fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }

    fn parts(&self) -> (&str, &str) {
        self.0.split_once(SEPARATOR).unwrap_or_default()
    }
}

impl fmt::Display for Key {
    /// References can hold any text, so control characters are escaped.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            ("", name) => write!(f, "{}", name.escape_debug()),
            (namespace, name) => write!(f, "{}/{}", namespace.escape_debug(), name.escape_debug()),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The text was not `namespace/name`.
#[derive(Debug, thiserror::Error)]
#[error("expected NAMESPACE/NAME in lower-case letters, digits, '-' and '.', such as blue/web-1")]
pub struct ParseKeyError;

impl FromStr for Key {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        match text.split_once('/') {
            Some((namespace, name)) if is_namespace(namespace) && is_subdomain(name) => {
                Ok(Self::new(namespace, name))
            }
            _ => Err(ParseKeyError),
        }
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(|error| de::Error::custom(format!("{text:?}: {error}")))
    }
}

/// Stands for a value where only its equality with another matters.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// An RFC 1123 subdomain, which is what object names and label prefixes must be.
pub(crate) fn is_subdomain(text: &str) -> bool {
    let is_label = |label: &str| {
        let inner = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(inner)
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

pub(crate) fn is_namespace(text: &str) -> bool {
    text.len() <= 63 && !text.contains('.') && is_subdomain(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_namespace_decides_the_order_before_the_name() {
        // As plain text, "a-b/a" would sort before "a/z".
        assert!(Key::new("a", "z") < Key::new("a-b", "a"));
    }

    #[test]
    fn only_valid_names_parse() {
        assert_eq!("blue/web.1".parse::<Key>().unwrap(), Key::new("blue", "web.1"));
        for text in ["web", "/web", "blue/", "blue/a/b", "Blue/web", "a.b/web", "blue/../x"] {
            assert!(text.parse::<Key>().is_err(), "{text}");
        }
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(Key::new("a", "b\n\x1b").to_string(), r"a/b\n\u{1b}");
    }
}
