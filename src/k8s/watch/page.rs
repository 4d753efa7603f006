//! One page of a list, read an object at a time. A page can be hundreds of megabytes of a tenant's
//! making, and serde cannot pause in the middle of a document to wait for the network.

use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::Failure;

pub const PATIENCE: Duration = Duration::from_secs(30);
const SMALLEST_READ: usize = 64 * 1024;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Position {
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next_page: String,
}

/// Shows each object's JSON to `visit`.
pub async fn read(
    body: impl AsyncRead + Unpin,
    mut visit: impl FnMut(&str) -> Result<(), Failure>,
) -> Result<Position, Failure> {
    let (mut text, mut position) = (Text { body, buffer: Vec::new(), start: 0 }, None);
    text.skip(b'{').await?;
    while !text.skip(b'}').await? {
        let field = text.value().await?.to_owned();
        if field == r#""items""# && text.skip(b'[').await? {
            while !text.skip(b']').await? {
                visit(text.value().await?)?;
            }
        } else if let (r#""metadata""#, value) = (&*field, text.value().await?) {
            position = Some(serde_json::from_str(value).map_err(Failure::transport)?);
        }
    }
    position.ok_or_else(|| Failure::Transport("its answer is not a list".into()))
}

struct Text<R> {
    body: R,
    buffer: Vec<u8>,
    /// What lies before this has been read.
    start: usize,
}

impl<R: AsyncRead + Unpin> Text<R> {
    /// Passes over the bracket, if it comes next.
    async fn skip(&mut self, bracket: u8) -> Result<bool, Failure> {
        let is_next = self.peek().await? == bracket;
        self.start += usize::from(is_next);
        Ok(is_next)
    }

    async fn value(&mut self) -> Result<&str, Failure> {
        self.peek().await?;
        let length = loop {
            // Half a number would be taken for a bad one, rather than for the end of the input.
            let unread = &self.buffer[self.start..];
            let partial = unread.iter().rev().take_while(|byte| b"+-.eE".contains(byte)).count();
            let mut values = Deserializer::from_slice(&unread[..unread.len() - partial])
                .into_iter::<IgnoredAny>();
            match values.next() {
                Some(Ok(_)) => break values.byte_offset(),
                Some(Err(error)) if !error.is_eof() => return Err(Failure::transport(error)),
                _ => self.refill().await?,
            }
        };
        self.start += length;
        str::from_utf8(&self.buffer[self.start - length..self.start]).map_err(Failure::transport)
    }

    /// The next byte that is no separator.
    async fn peek(&mut self) -> Result<u8, Failure> {
        loop {
            match self.buffer.get(self.start) {
                Some(byte) if byte.is_ascii_whitespace() || b",:".contains(byte) => self.start += 1,
                Some(&byte) => return Ok(byte),
                None => self.refill().await?,
            }
        }
    }

    /// Doubles what is unread, so that scanning a large object again and again stays linear.
    async fn refill(&mut self) -> Result<(), Failure> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let mut more = (&mut self.body).take(self.buffer.len().max(SMALLEST_READ) as u64);
        let read = Failure::within(PATIENCE, more.read_to_end(&mut self.buffer)).await?;
        match read.map_err(Failure::transport)? {
            0 => Err(Failure::Transport("a list ends early".into())),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn items_of(text: &[u8]) -> Result<(Vec<Value>, Position), Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut items = Vec::new();
        let visit = |json: &str| {
            items.push(serde_json::from_str(json).unwrap());
            Ok(())
        };
        let position = runtime.block_on(read(text, visit))?;
        Ok((items, position))
    }

    #[test]
    fn a_page_gives_its_objects_wherever_a_read_ends_and_fails_if_it_is_cut() {
        lab::model::for_seeds(40, |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, mut item) = (rng.usize(..12), || {
                let text = "é\"]}\\,".repeat(rng.usize(..8_000));
                json!({"items": [text], "metadata": null, "numbers": vec![-1.5e-7; rng.usize(..4_000)]})
            });
            let items: Vec<_> = std::iter::repeat_with(&mut item).take(count).collect();
            let page = json!({"items": items, "kind": "List", "metadata": {"continue": "on", "resourceVersion": "7"}});
            let text = if rng.bool() { format!("{page:#}") } else { page.to_string() };
            let position = Position { resource_version: "7".into(), next_page: "on".into() };
            assert!(items_of(text.as_bytes()) == Ok((items, position)));
            assert!(items_of(&text.as_bytes()[..rng.usize(..text.len())]).is_err());
        });
    }

    #[test]
    fn null_is_no_items_and_a_proxys_page_is_no_list() {
        assert_eq!(items_of(br#"{"metadata":{},"items":null}"#), Ok(Default::default()));
        assert!(items_of(b"{}").is_err() && items_of(b"<html>").is_err());
    }
}
