//! Holds the directions of imports.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module, and the others that it may use.
const LAYERS: [(&str, &str); 14] = [
    ("model", ""),
    ("metrics", ""),
    ("server", ""),
    ("dataplane", "model"),
    ("engine", "model metrics dataplane"),
    ("api", "model"),
    ("k8s", "model metrics api"),
    ("sources::attachments", "model metrics dataplane engine api k8s"),
    ("sources::pods", "model metrics dataplane engine api k8s"),
    ("sources", "model api"),
    ("offline", "model api k8s sources"),
    ("lookup", "model metrics server api k8s sources::attachments::store"),
    ("agent", "model metrics server dataplane engine api k8s sources offline"),
    ("cli", "model server dataplane api k8s sources offline lookup agent"),
];

/// The crates that a module must do without.
const FOREIGN: [(&str, &str); 4] = [
    ("model", "kube k8s_openapi aya"),
    ("dataplane", "kube k8s_openapi"),
    ("engine", "kube k8s_openapi aya"),
    ("sources", "aya"),
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn is_within(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

/// Why this path may not stand in this module's file, if it may not.
fn objection(module: &str, path: &str) -> Option<&'static str> {
    let (layer, allowed) = LAYERS.iter().find(|(layer, _)| is_within(module, layer)).expect(module);
    let foreign = FOREIGN.iter().filter(|(layer, _)| is_within(module, layer));
    if let Some(path) = path.strip_prefix("crate::") {
        let mut allowed = allowed.split(' ').chain([*layer, "testing"]);
        (!allowed.any(|other| is_within(path, other))).then_some("its layer may not use that")
    } else if path.starts_with("super::super") || path.starts_with("super::") && module == *layer {
        Some("name what is further than the parent, or outside the layer, from `crate`")
    } else {
        let mut crates = foreign.flat_map(|(_, crates)| crates.split(' '));
        crates.any(|name| is_within(path, name)).then_some("its layer must do without that crate")
    }
}

#[test]
fn imports_go_one_way() {
    let (source, mut faults, mut paths) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new(), 0);
    for file in files(&source) {
        let name = file.strip_prefix(&source).unwrap().with_extension("");
        let module = name.to_str().unwrap().trim_end_matches("/mod").replace('/', "::");
        if ["lib", "main", "testing"].contains(&&*module) {
            continue;
        }
        let text = fs::read_to_string(&file).unwrap();
        // In a file's own tests, `super` is the file.
        let text = text.split("\nmod tests {").next().unwrap_or_default();
        let code = text.lines().map(|line| line.split("//").next().unwrap_or_default());
        let words = code
            .flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':'));
        for path in words.filter(|word| word.contains("::")) {
            paths += 1;
            faults
                .extend(objection(&module, path).map(|why| format!("{module} has {path}: {why}")));
        }
    }
    assert!(paths > 1000 && faults.is_empty(), "{faults:#?}");
}
