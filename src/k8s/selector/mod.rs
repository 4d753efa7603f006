//! Label selectors, with Kubernetes' rules.
//!
//! kube's own `Selector` accepts forms that Kubernetes rejects, such as an empty `NotIn`, which
//! then matches everything. Selectors grant access here, so they are checked in full.

mod index;
mod labels;

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

pub use index::SelectorIndex;
pub use labels::{Label, Labels, is_label_key, is_label_value};

use crate::model::Name;

/// A valid selector in a normal form, so that equal selectors compare equal however written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(Box<[Requirement]>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: Name,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Test {
    In(Box<[Name]>),
    NotIn(Box<[Name]>),
    Exists,
    DoesNotExist,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    #[error("operator {0:?} is not one of In, NotIn, Exists and DoesNotExist")]
    Operator(String),
    #[error("{operator} on key {key:?} needs at least one value")]
    MissingValues { key: String, operator: String },
    #[error("{operator} on key {key:?} takes no values")]
    UnexpectedValues { key: String, operator: String },
    #[error("{0:?} is not a valid label key")]
    Key(String),
    #[error("{0:?} is not a valid label value")]
    Value(String),
}

impl TryFrom<LabelSelector> for Selector {
    type Error = SelectorError;

    fn try_from(selector: LabelSelector) -> Result<Self, SelectorError> {
        let equalities = selector.match_labels.into_iter().flatten().map(|(key, value)| {
            LabelSelectorRequirement { key, operator: "In".into(), values: Some(vec![value]) }
        });
        let expressions = selector.match_expressions.into_iter().flatten();
        let requirements: BTreeSet<_> =
            equalities.chain(expressions).map(Requirement::parse).try_collect()?;
        Ok(Self(requirements.into_iter().collect()))
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        #[cfg(test)]
        crate::testing::count_operation();
        self.first_unmet(labels).is_none()
    }

    /// Why it does not match, for people.
    pub fn objection(&self, labels: &Labels) -> Option<String> {
        let unmet = self.first_unmet(labels)?;
        let key = &unmet.key;
        let has =
            labels.get(key).map_or(format!("no label {key}"), |value| format!("{key}={value}"));
        Some(format!("the selector wants {unmet}, but it has {has}"))
    }

    fn first_unmet(&self, labels: &Labels) -> Option<&Requirement> {
        self.0.iter().find(|requirement| !requirement.is_met(labels))
    }

    /// For each `In` requirement, the labels of which every match must carry one.
    pub fn required_labels(&self) -> impl Iterator<Item = Vec<(Name, Name)>> {
        self.0.iter().filter_map(|Requirement { key, test }| match test {
            Test::In(values) => {
                Some(values.iter().map(|value| (key.clone(), value.clone())).collect())
            }
            _ => None,
        })
    }
}

impl Requirement {
    fn parse(requirement: LabelSelectorRequirement) -> Result<Self, SelectorError> {
        let LabelSelectorRequirement { key, operator, values } = requirement;
        let values: Box<[Name]> =
            values.into_iter().flatten().map(Name::from).sorted().dedup().collect();
        if !is_label_key(&key) {
            return Err(SelectorError::Key(key));
        }
        if let Some(value) = values.iter().find(|value| !is_label_value(value)) {
            return Err(SelectorError::Value(value.to_string()));
        }
        let test = match (operator.as_str(), values.is_empty()) {
            ("In", false) => Test::In(values),
            ("NotIn", false) => Test::NotIn(values),
            ("Exists", true) => Test::Exists,
            ("DoesNotExist", true) => Test::DoesNotExist,
            ("In" | "NotIn", true) => return Err(SelectorError::MissingValues { key, operator }),
            ("Exists" | "DoesNotExist", false) => {
                return Err(SelectorError::UnexpectedValues { key, operator });
            }
            _ => return Err(SelectorError::Operator(operator)),
        };
        Ok(Self { key: labels::shared(key.into()), test })
    }

    fn is_met(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        match &self.test {
            Test::In(values) => value.is_some_and(|value| values.contains(value)),
            Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Test::Exists => value.is_some(),
            Test::DoesNotExist => value.is_none(),
        }
    }
}

impl fmt::Display for Requirement {
    /// The syntax of `kubectl get -l`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.test {
            Test::In(values) if values.len() == 1 => write!(f, "{key}={}", values[0]),
            Test::In(values) => write!(f, "{key} in ({})", values.join(",")),
            Test::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
            Test::Exists => write!(f, "{key}"),
            Test::DoesNotExist => write!(f, "!{key}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

    use super::*;
    use crate::model::index::Edit;

    fn parse(selector: Value) -> Result<Selector, SelectorError> {
        serde_json::from_value::<LabelSelector>(selector).unwrap().try_into()
    }

    fn expression(key: &str, operator: &str, values: &[&str]) -> Result<Selector, SelectorError> {
        parse(json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]}))
    }

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect::<BTreeMap<_, _>>()
            .into()
    }

    #[test]
    fn negative_operators_match_when_the_key_is_absent() {
        assert!(expression("a", "NotIn", &["x"]).unwrap().matches(&labels(&[])));
        assert!(expression("a", "DoesNotExist", &[]).unwrap().matches(&labels(&[])));
        assert!(!expression("a", "In", &[""]).unwrap().matches(&labels(&[])));
    }

    #[test]
    fn what_kubernetes_rejects_is_invalid() {
        let long = "x".repeat(64);
        for (key, operator, values) in [
            ("a", "in", &["x"][..]),
            ("a", "NotIn", &[]),
            ("a", "Exists", &["x"]),
            ("", "Exists", &[]),
            ("a/b/c", "Exists", &[]),
            ("Example.com/a", "Exists", &[]),
            ("a", "In", &["-x"]),
            ("a", "In", &[&long]),
        ] {
            assert!(expression(key, operator, values).is_err(), "{key} {operator} {values:?}");
        }
        assert!(parse(json!({"matchLabels": {"a": "has space"}})).is_err());
    }

    #[test]
    fn two_spellings_of_one_selector_are_equal() {
        assert_eq!(parse(json!({"matchLabels": {"a": "x"}})), expression("a", "In", &["x", "x"]));
    }

    #[test]
    fn a_label_that_all_selectors_share_does_not_make_a_scan() {
        let mut index = SelectorIndex::default();
        for tenant in 0..100 {
            let selector =
                parse(json!({"matchLabels": {"app": "web", "tenant": tenant.to_string()}}));
            index.edit(Edit::Add, &selector.unwrap(), &tenant);
        }
        let labels = labels(&[("app", "web"), ("tenant", "7")]);
        assert_eq!(index.candidates(&labels).collect_vec(), [&0, &7]);
    }
}
