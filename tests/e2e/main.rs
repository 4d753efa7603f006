//! The product from outside: the real binary against a real API server and the real kernel.

mod frames;
mod guest;
mod harness;
mod hook;
mod probes;
mod site;

mod boundary;
mod cluster;
mod commands;
mod faults;
mod fuzz;
mod isolation;
mod local;
mod lookup;
mod monitoring;
mod observe;
mod outside;
mod pods;
mod promises;
mod remote;
mod reports;
mod resources;
mod restart;
mod restores;
mod sandboxes;
mod services;
mod spread;
mod status;
mod traffic;
mod withdrawal;

fn main() -> std::process::ExitCode {
    harness::run([
        // The slowest come first, so that they overlap the rest.
        faults::scenarios(),
        traffic::scenarios(),
        boundary::scenarios(),
        sandboxes::scenarios(),
        services::scenarios(),
        spread::scenarios(),
        isolation::scenarios(),
        pods::scenarios(),
        reports::scenarios(),
        observe::scenarios(),
        lookup::scenarios(),
        outside::scenarios(),
        restores::scenarios(),
        promises::scenarios(),
        resources::scenarios(),
        commands::scenarios(),
        monitoring::scenarios(),
        fuzz::scenarios(),
        status::scenarios(),
        local::scenarios(),
        remote::scenarios(),
        withdrawal::scenarios(),
        restart::scenarios(),
        // It waits until the machine is free.
        cluster::scenarios(),
    ])
}
