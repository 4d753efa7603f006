//! The product from outside: the real binary against a real API server and the real kernel.

mod harness;

mod isolation;
mod local;
mod remote;
mod resources;
mod restart;
mod spread;
mod status;
mod withdrawal;

fn main() -> std::process::ExitCode {
    harness::run([
        resources::scenarios(),
        status::scenarios(),
        local::scenarios(),
        remote::scenarios(),
        isolation::scenarios(),
        withdrawal::scenarios(),
        spread::scenarios(),
        restart::scenarios(),
    ])
}
