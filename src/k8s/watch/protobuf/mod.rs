//! A watch of EndpointSlices in protobuf. The server compresses no watch, and in JSON the slices
//! would be most of what it sends to every node.

mod slice;

use std::io;

use futures::{AsyncRead, AsyncReadExt, Stream, TryStreamExt, stream};
use http::header::{ACCEPT, HeaderValue};
use http_body_util::BodyExt;
use kube::Client;
use kube::client::Body;
use prost::Message;
use serde::Serialize;

use super::Failure;
use slice::Slice;

const MEDIA_TYPE: HeaderValue = HeaderValue::from_static("application/vnd.kubernetes.protobuf");

/// Gives each event as the line of JSON that it would have been, less what [`Slice`] leaves out.
pub async fn watch_slices(
    client: &Client,
    mut request: http::Request<Vec<u8>>,
) -> Result<impl Stream<Item = io::Result<String>> + use<>, Failure> {
    request.headers_mut().insert(ACCEPT, MEDIA_TYPE);
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    if !head.status.is_success() {
        let body = body.collect_bytes().await?;
        // A proxy refuses in words of its own.
        let message = unwrap::<Status>(&body)
            .map_or_else(|_| String::from_utf8_lossy(&body).into(), |status| status.message);
        return Err(Failure::refusal(head.status.as_u16(), &message));
    }
    let body = body.into_data_stream().map_err(io::Error::other).into_async_read();
    Ok(stream::try_unfold(body, async |mut body| {
        let frame = next_frame(&mut body).await?;
        frame.map(|frame| Ok((to_line(&frame)?, body))).transpose()
    }))
}

async fn next_frame(body: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let (mut length, mut frame) = ([0; 4], Vec::new());
    if body.read(&mut length[..1]).await? == 0 {
        return Ok(None);
    }
    body.read_exact(&mut length[1..]).await?;
    let mut rest = body.take(u32::from_be_bytes(length).into());
    rest.read_to_end(&mut frame).await?;
    if rest.limit() == 0 { Ok(Some(frame)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn to_line(frame: &[u8]) -> io::Result<String> {
    let WatchEvent { r#type, object } = WatchEvent::decode(frame)?;
    Ok(if r#type == "ERROR" {
        serde_json::to_string(&Line { r#type, object: unwrap::<Status>(&object.raw)? })?
    } else {
        serde_json::to_string(&Line { r#type, object: unwrap::<Slice>(&object.raw)? })?
    })
}

fn unwrap<T: Message + Default>(wrapped: &[u8]) -> io::Result<T> {
    let envelope = wrapped.strip_prefix(b"k8s\0").ok_or(io::ErrorKind::InvalidData)?;
    Ok(T::decode(&*Envelope::decode(envelope)?.raw)?)
}

#[derive(Serialize)]
struct Line<T> {
    r#type: String,
    object: T,
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(message, required, tag = "2")]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = "1")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message, Serialize)]
struct Status {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(int32, tag = "6")]
    code: i32,
}
