//! A plan as a Mermaid flowchart: consumers, through policies, to producers.

use std::collections::HashMap;

use itertools::Itertools;

use super::output::dials;
use crate::model::Key;
use crate::offline::Plan;

#[derive(Default)]
struct Diagram<'a> {
    lines: Vec<String>,
    /// By kind and key.
    shapes: HashMap<(&'static str, &'a Key), String>,
}

pub fn diagram(plan: &Plan) -> String {
    let mut diagram = Diagram::default();
    for (number, policy) in plan.policies.iter().enumerate() {
        let id = format!("p{number}");
        let class = if policy.accepted { "" } else { ":::rejected" };
        diagram.lines.push(format!(
            "{id}{{{{\"{}<br>{}\"}}}}{class}",
            escape(&policy.policy),
            policy.reason
        ));
        for route in &policy.routes {
            let consumer = diagram.attachment(&route.consumer);
            diagram.lines.push(format!("{consumer} -- \"{}\" --> {id}", escape(dials(route))));
            for producer in &route.producers {
                let target = diagram.attachment(&producer.attachment);
                let arrow = if producer.draining { "-. draining .->" } else { "-->" };
                diagram.lines.push(format!("{id} {arrow} {target}"));
            }
        }
        for unserved in &policy.unserved {
            let consumer = diagram.attachment(&unserved.consumer);
            diagram.lines.push(format!("{consumer} -. {} .-> {id}", unserved.reason));
        }
    }
    for (number, plan) in plan.cluster_service_routes.iter().enumerate() {
        let (id, class) = (format!("r{number}"), if plan.accepted { "" } else { ":::rejected" });
        diagram.lines.push(format!(
            "{id}{{{{\"{}<br>{}\"}}}}{class}",
            escape(&plan.route),
            plan.reason
        ));
        for route in &plan.routes {
            let (pod, service) =
                (diagram.shape("pod", &route.consumer), diagram.shape("service", &route.service));
            diagram.lines.push(format!("{pod} -- \"{}\" --> {id}", escape(route.target())));
            diagram.lines.push(format!("{id} --> {service}"));
        }
        for unserved in &plan.unserved {
            let pod = diagram.shape("pod", &unserved.consumer);
            diagram.lines.push(format!("{pod} -. {} .-> {id}", unserved.reason));
        }
    }
    let body = diagram.lines.iter().unique().map(|line| format!("    {line}\n")).join("");
    format!("flowchart LR\n{body}    classDef rejected stroke:#c00,stroke-width:2px\n")
}

impl<'a> Diagram<'a> {
    fn attachment(&mut self, key: &'a Key) -> String {
        self.shape("attachment", key)
    }

    fn shape(&mut self, kind: &'static str, key: &'a Key) -> String {
        let next = format!("a{}", self.shapes.len());
        let id = self.shapes.entry((kind, key)).or_insert_with(|| {
            self.lines.push(format!("{next}[\"{}\"]", escape(key)));
            next
        });
        id.clone()
    }
}

/// Anything that Mermaid or HTML could read as markup becomes an entity code.
fn escape(text: impl ToString) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-.:".contains(c);
    text.to_string()
        .chars()
        .map(|c| if is_plain(c) { c.into() } else { format!("#{};", u32::from(c)) })
        .collect()
}
