//! The commands that need no cluster.

mod explain;
mod manifests;
mod pods;
mod usage;

use std::io::Write;
use std::process::{Command, Stdio};

const CELL: &str = include_str!("../../examples/dns-cell.yaml");

/// The exit status, and everything printed.
fn run(arguments: &str, input: impl AsRef<[u8]>) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_serviceroute"));
    // Without an environment there is no cluster to reach by accident.
    command.env_clear().env("KUBECONFIG", "/nonexistent").args(arguments.split(' '));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command may refuse its input before reading all of it.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_plan_in_every_format() {
    for format in ["table", "json", "yaml", "mermaid"] {
        let (status, output) = run(&format!("plan -f - -o {format}"), CELL);
        assert_eq!(status, 0);
        insta::assert_snapshot!(format!("plan_{format}"), output);
    }
    insta::assert_snapshot!("plan_of_one_node", run("plan -f - --node node-2", CELL).1);
}

#[test]
fn users_text_stays_text() {
    let cell = CELL
        .replace("node: node-2", r#"node: "a\e[31m\n\"] --> x[\"""#)
        .replace("PreferNodeLocal", "NodeLocal");
    let cell = cell.replace("node: node-1", r#"node: "a\e[31m\n\"] --> x[\"""#);
    for arguments in ["plan -f -", "explain shop/api -f -"] {
        let (_, output) = run(arguments, &cell);
        assert!(
            output.contains("31m") && !output.contains('\x1b') && !output.contains("\n\"]"),
            "{output}"
        );
    }
    assert!(!run("plan -f - -o mermaid", &cell).1.contains("x["));
}

#[test]
fn colour_is_for_terminals() {
    let plan = |variable| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_serviceroute"));
        command.env_clear().env(variable, "1").args(["plan", "-f", "examples/dns-cell.yaml"]);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    // This variable has a pipe taken for a terminal.
    assert!(plan("CLICOLOR_FORCE").contains("\x1b[32m"));
    assert_eq!(plan("UNRELATED"), run("plan -f -", CELL).1);
}

#[test]
fn the_committed_crds_match_the_types() {
    assert!(run("crds", "").1 == include_str!("../../crds/owned.yaml"), "run `just crds`");
    assert!(
        run("crds --platform", "").1 == include_str!("../../crds/platform/platform.yaml"),
        "run `just crds`"
    );
}
