//! A plugin for the container runtime's Node Resource Interface, which tells of each pod's sandbox
//! after its network is set up and before any of its containers starts.

mod frames;
mod messages;
#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub use messages::Call;

use frames::{Caller, Decoder, Frame, Malformed};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the runtime refused the plugin: {0}")]
    Refused(String),
    #[error("the runtime closed the connection")]
    Closed,
}

pub struct Plugin {
    socket: UnixStream,
    decoder: Decoder,
}

/// A call that the runtime waits for the answer to. One that does not decode is answered too.
pub struct Pending {
    pub call: Result<Call, prost::DecodeError>,
    pub reply: Reply,
}

pub struct Reply(Frame);

impl Reply {
    pub fn fail(&mut self, message: String) {
        self.0.body = messages::error(message);
    }
}

impl Plugin {
    pub async fn register(path: &Path) -> Result<Self, Error> {
        let mut socket = UnixStream::connect(path).await?;
        let body = messages::registration();
        socket
            .write_all(&Frame { caller: Caller::Plugin, call: 1, is_request: true, body }.encode())
            .await?;
        Ok(Self { socket, decoder: Decoder::default() })
    }

    pub async fn next(&mut self) -> Result<Pending, Error> {
        loop {
            match self.decoder.next()? {
                Some(frame) if frame.is_request => {
                    let call = Call::decode(&frame.body);
                    let body = call.as_ref().unwrap_or(&Call::Other).response();
                    return Ok(Pending {
                        call,
                        reply: Reply(Frame { is_request: false, body, ..frame }),
                    });
                }
                Some(frame) => messages::refusal(&frame.body)
                    .map_or(Ok(()), |refusal| Err(Error::Refused(refusal)))?,
                None => {
                    self.decoder.received.reserve(4096);
                    if self.socket.read_buf(&mut self.decoder.received).await? == 0 {
                        return Err(Error::Closed);
                    }
                }
            }
        }
    }

    pub async fn answer(&mut self, Reply(frame): Reply) -> Result<(), Error> {
        Ok(self.socket.write_all(&frame.encode()).await?)
    }
}
