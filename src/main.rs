//! The `serviceroute` command.

fn main() -> std::process::ExitCode {
    serviceroute::main()
}
