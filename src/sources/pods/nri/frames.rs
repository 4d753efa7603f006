//! NRI's framing: two ttrpc streams, cut into pieces that share one socket.

/// ttrpc's limit on a message.
const MAX_MESSAGE: usize = 4 << 20;
const PIECE_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;

/// Whose calls a stream carries. The answers come back on the same one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Runtime = 1,
    Plugin = 2,
}

/// A request or a response.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub caller: Caller,
    pub call: u32,
    pub is_request: bool,
    pub body: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame is for connection {0}, and there are only 1 and 2")]
    Connection(u32),
    #[error("a frame of {0} bytes is over the limit of 4 MiB")]
    Length(usize),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let length = self.body.len() as u32;
        let words = [self.caller as u32, MESSAGE_HEADER as u32 + length, length, self.call];
        let kind_and_flags = [if self.is_request { 1 } else { 2 }, 0];
        [words.map(u32::to_be_bytes).as_flattened(), &kind_and_flags, &self.body].concat()
    }
}

/// Puts frames together from the socket's bytes, however those are cut.
#[derive(Default)]
pub struct Decoder {
    pub received: Vec<u8>,
    streams: [Vec<u8>; 2],
}

impl Decoder {
    /// `None` until more is received.
    pub fn next(&mut self) -> Result<Option<Frame>, Malformed> {
        loop {
            for (caller, stream) in
                [Caller::Runtime, Caller::Plugin].into_iter().zip(&mut self.streams)
            {
                if let Some((header, body)) = cut::<MESSAGE_HEADER>(stream, 0)? {
                    let (call, is_request) = (word(&header, 1), header[8] == 1);
                    return Ok(Some(Frame { caller, call, is_request, body }));
                }
            }
            let Some((header, piece)) = cut::<PIECE_HEADER>(&mut self.received, 1)? else {
                return Ok(None);
            };
            match word(&header, 0) {
                connection @ (1 | 2) => self.streams[connection as usize - 1].extend(piece),
                other => return Err(Malformed::Connection(other)),
            }
        }
    }
}

/// Takes a header, and the bytes that one of its words counts, once all of them are there.
fn cut<const HEADER: usize>(
    bytes: &mut Vec<u8>,
    length_word: usize,
) -> Result<Option<Packet<HEADER>>, Malformed> {
    let Some((&header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
    let length = word(&header, length_word) as usize;
    if length > MAX_MESSAGE + MESSAGE_HEADER {
        return Err(Malformed::Length(length));
    }
    let Some(body) = rest.get(..length).map(<[u8]>::to_vec) else { return Ok(None) };
    *bytes = bytes.split_off(HEADER + length);
    Ok(Some((header, body)))
}

fn word(header: &[u8], place: usize) -> u32 {
    u32::from_be_bytes(header.as_chunks().0[place])
}

/// A header and its payload.
type Packet<const HEADER: usize> = ([u8; HEADER], Vec<u8>);
