//! Says what each address on the command line belongs to.

use serviceroute::lookup::{Answer, Lookups, Query, Settings};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let lookups = Lookups::start(kube::Client::try_default().await?, Settings::default())?;
    while !lookups.is_ready() {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    for address in std::env::args().skip(1) {
        // Not async: any thread may call this, and it returns at once.
        match lookups.get(&Query::Address(address.parse()?)) {
            Answer::Found(it) => println!("{address} is {} {}", it.kind, it.name),
            Answer::NotFound => println!("{address} is not in this cluster"),
            Answer::Unknown => println!("{address} is not known yet"),
        }
    }
    Ok(())
}
