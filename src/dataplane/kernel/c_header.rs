//! Writes `bpf/layout.h` from `layout.rs`, and checks that what is committed is current.

use std::fs;
use std::path::PathBuf;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::layout;

type Docs<'a> = &'a [&'a str];

#[derive(Default)]
pub struct Header(String);

impl Header {
    pub fn constant(&mut self, docs: Docs<'_>, name: &str, value: u64) {
        self.0 += &format!("{}#define {name} {value}u\n", comment("", docs));
    }

    pub fn outcomes(&mut self, variants: &[(Docs<'_>, &str)]) {
        self.0 += "\nenum outcome {\n";
        for (docs, name) in variants {
            self.0 += &format!("{}    OUTCOME_{},\n", comment("    ", docs), name.to_uppercase());
        }
        self.0 += "    OUTCOME_COUNT,\n};\n";
    }

    pub fn structure(
        &mut self,
        docs: Docs<'_>,
        name: &str,
        size: usize,
        fields: &[(Docs<'_>, &str, &str)],
    ) {
        let name = c_type(name);
        self.0 += &format!("\n{}{name} {{\n", comment("", docs));
        for (docs, field, rust) in fields {
            let declaration = match rust.trim_matches(['[', ']']).split_once("; ") {
                Some((element, length)) => format!("{} {field}[{length}]", c_type(element)),
                None => format!("{} {field}", c_type(rust)),
            };
            self.0 += &format!("{}    {declaration};\n", comment("    ", docs));
        }
        self.0 +=
            &format!("}};\n_Static_assert(sizeof({name}) == {size}, \"differs from Rust\");\n");
    }
}

fn comment(indent: &str, docs: Docs<'_>) -> String {
    docs.iter().map(|line| format!("{indent}/*{line} */\n")).join("")
}

fn c_type(rust: &str) -> String {
    if rust.starts_with('u') {
        return format!("__{rust}");
    }
    let snake = rust
        .chars()
        .map(|c| if c.is_uppercase() { format!("_{}", c.to_lowercase()) } else { c.into() });
    format!("struct {}", snake.collect::<String>().trim_start_matches('_'))
}

fn source(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "bpf", name].iter().collect()
}

#[test]
fn the_c_layout_is_generated_from_the_rust_one() {
    let preamble = "/* Generated from src/dataplane/kernel/layout.rs by `just bpf`. */\n#pragma once\n\n#include <linux/types.h>\n\n";
    let expected = format!("{preamble}{}", layout::header().0);
    if std::env::var_os("UPDATE_LAYOUT").is_some() {
        fs::write(source("layout.h"), &expected).unwrap();
    }
    assert!(fs::read_to_string(source("layout.h")).unwrap() == expected, "run `just bpf`");
}

#[test]
fn the_object_was_built_from_these_sources() {
    let files = fs::read_dir(source("")).unwrap().map(|entry| entry.unwrap().path());
    let headers =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "h")).sorted();
    let text = headers.chain([source("main.c")]).map(|path| fs::read(path).unwrap()).concat();
    let hash = hex::encode(Sha256::digest(text));
    assert!(
        super::maps::OBJECT.windows(hash.len()).any(|bytes| bytes == hash.as_bytes()),
        "run `just bpf`"
    );
}

/// An agent adopts the pinned maps of its own version, so a layout must never change under one.
#[test]
fn a_changed_layout_has_a_new_version() {
    let maps = fs::read_to_string(source("maps.h")).unwrap();
    let declarations = maps.lines().filter(|line| {
        ["MAP(", "SPARSE_MAP(", "GROWING_MAP("].iter().any(|kind| line.starts_with(kind))
    });
    let header = layout::header().0;
    let code =
        header.lines().filter(|line| !line.contains("/*")).chain(declarations.sorted()).join("\n");
    assert_eq!(
        (layout::VERSION, &hex::encode(Sha256::digest(code))[..16]),
        (4, "81c604e559646959")
    );
}
