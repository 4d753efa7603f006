//! Naming rules: text with `${path,path,...}` placeholders.

use std::borrow::Cow;
use std::collections::HashMap;
use std::str::FromStr;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::{Key, Name};

/// Stands for no value, in a rule and in what it renders.
const NONE: &str = "-";

/// Makes a display name from an object's fields, in Apache SkyWalking's syntax.
///
/// In `${path,path,...}` the first path with a value wins, and `-` stands for none. A path starts at
/// `pod`, `service` or `serviceEntry`, and `.(a.b/c)` quotes a key that has dots.
#[derive(Clone, Debug)]
pub struct NameRule {
    parts: Vec<Part>,
    paths: Vec<(Root, Vec<String>)>,
}

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    FirstOf(Vec<(Root, Place)>),
}

/// Where a store has a path's value.
#[derive(Clone, Copy, Debug)]
enum Place {
    Name,
    Namespace,
    /// The position among the other paths with its root.
    Field(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "camelCase")]
pub(super) enum Root {
    Pod,
    Service,
    ServiceEntry,
}

/// What a rule reads of one object besides its key, which is all that a store keeps for it.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Fields(Box<[Name]>);

/// The text was not a naming rule.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0}; expected text with ${{path,path,...}} placeholders whose paths start at pod, service or \
    serviceEntry, such as ${{pod.metadata.labels.(app.kubernetes.io/name),pod.metadata.name}}"
)]
pub struct ParseRuleError(String);

impl FromStr for NameRule {
    type Err = ParseRuleError;

    fn from_str(mut text: &str) -> Result<Self, ParseRuleError> {
        if text.trim().is_empty() {
            return Err(ParseRuleError("the rule is empty".into()));
        }
        let mut rule = Self { parts: Vec::new(), paths: Vec::new() };
        while let Some((before, rest)) = text.split_once("${") {
            let unclosed = || ParseRuleError("a placeholder has no closing brace".into());
            let (placeholder, after) = rest.split_once('}').ok_or_else(unclosed)?;
            let mut choices = Vec::new();
            for path in placeholder.split(',').map(str::trim).filter(|&path| path != NONE) {
                let (root, steps) = parse_path(path)
                    .ok_or_else(|| ParseRuleError(format!("{path:?} is not a path")))?;
                let place = match &steps[..] {
                    [part, field] if part == "metadata" && field == "name" => Place::Name,
                    [part, field] if part == "metadata" && field == "namespace" => Place::Namespace,
                    _ => Place::Field(rule.paths_from(root).count()),
                };
                choices.push((root, place));
                rule.paths.extend(matches!(place, Place::Field(_)).then_some((root, steps)));
            }
            rule.parts.extend([Part::Text(before.into()), Part::FirstOf(choices)]);
            text = after;
        }
        rule.parts.push(Part::Text(text.into()));
        Ok(rule)
    }
}

fn parse_path(path: &str) -> Option<(Root, Vec<String>)> {
    let (root, mut rest) = path.split_at(path.find('.')?);
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let step;
        rest = rest.strip_prefix('.')?;
        (step, rest) = match rest.strip_prefix('(') {
            Some(quoted) => quoted.split_once(')')?,
            None => rest.split_at(rest.find('.').unwrap_or(rest.len())),
        };
        if step.is_empty() || step.contains(|c: char| c.is_whitespace() || "(){$".contains(c)) {
            return None;
        }
        steps.push(step.into());
    }
    Some((root.parse().ok()?, steps))
}

impl NameRule {
    pub(super) fn read(&self, root: Root, json: &str) -> Fields {
        Fields(
            self.paths_from(root).map(|steps| value_at(json, steps).unwrap_or_default()).collect(),
        )
    }

    pub(super) fn render(&self, objects: &[(Root, &Key, &Fields)]) -> String {
        let value = |&(root, place): &(Root, Place)| {
            let (_, key, Fields(values)) = objects.iter().find(|(other, ..)| *other == root)?;
            let value = match place {
                Place::Name => key.name(),
                Place::Namespace => key.namespace(),
                Place::Field(position) => values.get(position)?,
            };
            Some(value).filter(|value| !value.is_empty())
        };
        let texts = self.parts.iter().map(|part| match part {
            Part::Text(text) => text.as_str(),
            Part::FirstOf(choices) => choices.iter().find_map(value).unwrap_or(NONE),
        });
        texts.collect()
    }

    fn paths_from(&self, root: Root) -> impl Iterator<Item = &[String]> {
        self.paths.iter().filter(move |(other, _)| *other == root).map(|(_, steps)| &steps[..])
    }
}

/// Splits only the levels on the way, which is far cheaper than parsing the object.
fn value_at(mut json: &str, steps: &[String]) -> Option<Name> {
    for step in steps {
        json = match serde_json::from_str::<HashMap<Cow<'_, str>, &RawValue>>(json) {
            Ok(fields) => fields.get(step.as_str())?.get(),
            Err(_) => serde_json::from_str::<Vec<&RawValue>>(json)
                .ok()?
                .get(step.parse::<usize>().ok()?)?
                .get(),
        };
    }
    match serde_json::from_str(json).ok()? {
        Value::String(text) => Some(text.into()),
        scalar @ (Value::Number(_) | Value::Bool(_)) => Some(scalar.to_string().into()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use lab::model::for_seeds;
    use serde_json::json;

    use super::*;

    fn render(rule: &str, pod: &Value) -> String {
        let rule: NameRule = rule.parse().unwrap();
        rule.render(&[(
            Root::Pod,
            &Key::new("shop", "web"),
            &rule.read(Root::Pod, &pod.to_string()),
        )])
    }

    #[test]
    fn the_first_path_with_a_value_wins() {
        let pod = json!({"metadata": {"name": "web", "labels": {"a.b/c": "shop", "empty": ""}}});
        assert_eq!(
            render("${pod.metadata.labels.empty, service.metadata.name, pod.metadata.name}!", &pod),
            "web!"
        );
        assert_eq!(
            render("$x::${pod.metadata.labels.(a.b/c)}.${pod.spec.gone}.${-}", &pod),
            "$x::shop.-.-"
        );
    }

    #[test]
    fn a_malformed_rule_is_refused_with_the_expected_form() {
        for rule in [
            "",
            "${pod.a",
            "${}",
            "${pod}",
            "${node.a}",
            "${pod..a}",
            "${pod.a,}",
            "${pod.(a}",
            "${pod.(a)b}",
            "${pod.${pod.a}}",
        ] {
            let error = rule.parse::<NameRule>().expect_err(rule).to_string();
            assert!(error.contains("expected text with ${path,path,...}"), "{error}");
        }
    }

    #[test]
    fn any_path_renders_from_the_kept_fields_as_from_the_whole_object() {
        let pod = lab::builtin::pod("shop/web", &["10.0.0.1"])
            .set("/metadata/annotations/a.b~1c", "x \"y\"\n")
            .0;
        for_seeds(500, |seed| {
            let (mut rng, mut path, mut value) =
                (fastrand::Rng::with_seed(seed), "pod".to_owned(), &pod);
            loop {
                let step;
                (step, value) = match value {
                    Value::Object(fields) if !fields.is_empty() => {
                        rng.choice(fields).map(|(key, field)| (key.clone(), field))
                    }
                    Value::Array(items) => rng
                        .choice(items.iter().enumerate())
                        .map(|(at, item)| (at.to_string(), item)),
                    _ => break,
                }
                .unwrap();
                path += &format!(".({step})");
            }
            let whole = match value {
                Value::String(text) if !text.is_empty() => text.clone(),
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => NONE.into(),
            };
            assert_eq!(render(&format!("${{{path}}}"), &pod), whole);
        });
    }

    #[test]
    fn no_text_makes_the_parser_panic() {
        let pieces =
            ["${", "}", "pod", "service", ".", ",", "(", ")", "-", " ", "é", "0", "metadata"];
        for_seeds(20_000, |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: String =
                (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            if text.parse::<NameRule>().is_ok() {
                assert!(!render(&text, &json!({"metadata": ["x"]})).contains("${"));
            }
        });
    }
}
