//! Checks a value against a CRD's structural schema.
//!
//! A JSON Schema validator would not do: in Kubernetes an unlisted field is an error unless the
//! schema preserves it, and a list can have keys.

use itertools::Itertools;
use regex::Regex;
use serde_json::{Map, Value};

/// The server treats a null field as an absent one.
pub fn prune_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(prune_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(prune_nulls),
        _ => {}
    }
}

/// The error starts with the path of the field at fault.
pub fn check(schema: &Value, value: &Value, path: &str) -> Result<(), String> {
    if let Some(allowed) = schema["enum"].as_array().filter(|allowed| !allowed.contains(value)) {
        return Err(format!(
            "{path}: {value} is not one of {}",
            allowed.iter().filter(|choice| !choice.is_null()).join(", ")
        ));
    }
    let either = (schema["x-kubernetes-int-or-string"] == true).then_some(if value.is_string() {
        "string"
    } else {
        "integer"
    });
    let pattern = schema["pattern"].as_str().and_then(|pattern| Regex::new(pattern).ok());
    if let Some((pattern, _)) =
        pattern.zip(value.as_str()).filter(|(pattern, text)| !pattern.is_match(text))
    {
        return Err(format!("{path}: {value} does not match {pattern}"));
    }
    match (schema["type"].as_str().or(either), value) {
        (Some("object"), Value::Object(fields)) => check_fields(schema, fields, path),
        (Some("array"), Value::Array(items)) => check_items(schema, items, path),
        (Some("string"), Value::String(text)) => check_bounds(
            schema,
            ["minLength", "maxLength"],
            text.chars().count() as f64,
            path,
            "its length",
        ),
        (Some("integer"), Value::Number(number)) if number.is_i64() => check_bounds(
            schema,
            ["minimum", "maximum"],
            number.as_f64().unwrap_or_default(),
            path,
            "it",
        ),
        (Some("boolean"), Value::Bool(_)) | (None, _) => Ok(()),
        (Some("string"), Value::Bool(_) | Value::Number(_)) => {
            Err(format!("{path}: must be a string, so put quotes around {value}"))
        }
        (Some(expected), Value::Array(_)) => {
            Err(format!("{path}: must be of type {expected}, not a list"))
        }
        (Some(expected), Value::Object(_)) => {
            Err(format!("{path}: must be of type {expected}, not a map"))
        }
        (Some(expected), _) => Err(format!("{path}: must be of type {expected}, not {value}")),
    }
}

fn check_fields(schema: &Value, fields: &Map<String, Value>, path: &str) -> Result<(), String> {
    let path_to =
        |field: &str| format!("{path}.{}", field.escape_debug()).trim_start_matches('.').to_owned();
    for (field, value) in fields {
        match schema["properties"].get(field).or(schema.get("additionalProperties")) {
            Some(schema) => check(schema, value, &path_to(field))?,
            None if schema["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => {
                let known =
                    schema["properties"].as_object().into_iter().flat_map(Map::keys).join(", ");
                return Err(format!(
                    "{}: unknown field; the known ones are {known}",
                    path_to(field)
                ));
            }
        }
    }
    let mut required =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required
        .find(|&field| !fields.contains_key(field))
        .map_or(Ok(()), |field| Err(format!("{}: is required", path_to(field))))
}

fn check_items(schema: &Value, items: &[Value], path: &str) -> Result<(), String> {
    check_bounds(schema, ["minItems", "maxItems"], items.len() as f64, path, "its length")?;
    for (position, item) in items.iter().enumerate() {
        check(&schema["items"], item, &format!("{path}[{position}]"))?;
    }
    let Some(keys) = schema["x-kubernetes-list-map-keys"].as_array() else { return Ok(()) };
    let identity = |item: &Value| {
        let value = |key| item.get(key).unwrap_or(&schema["items"]["properties"][key]["default"]);
        keys.iter().filter_map(Value::as_str).map(value).join("/")
    };
    items
        .iter()
        .map(identity)
        .duplicates()
        .next()
        .map_or(Ok(()), |twice| Err(format!("{path}: {twice} is listed twice")))
}

fn check_bounds(
    schema: &Value,
    [low, high]: [&str; 2],
    actual: f64,
    path: &str,
    what: &str,
) -> Result<(), String> {
    match (schema[low].as_f64(), schema[high].as_f64()) {
        (Some(low), _) if actual < low => {
            Err(format!("{path}: {what} must be at least {low}, but is {actual}"))
        }
        (_, Some(high)) if actual > high => {
            Err(format!("{path}: {what} must be at most {high}, but is {actual}"))
        }
        _ => Ok(()),
    }
}
