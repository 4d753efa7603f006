//! A bearer token in a file. kube would send the file's last newline too, which no header may hold.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use kube::client::Body;

/// Gives each request the token that the file holds then. While the file is being replaced, the last one
/// that was read serves.
pub fn authorizer(
    path: PathBuf,
) -> anyhow::Result<impl FnMut(Request<Body>) -> Request<Body> + Clone + Send + 'static> {
    let mut last =
        read(&path).with_context(|| format!("cannot read the token file {}", path.display()))?;
    Ok(move |mut request: Request<Body>| {
        if let Ok(token) = read(&path) {
            last = token;
        }
        request.headers_mut().insert(AUTHORIZATION, last.clone());
        request
    })
}

fn read(path: &Path) -> anyhow::Result<HeaderValue> {
    let text = fs::read_to_string(path)?;
    anyhow::ensure!(!text.trim().is_empty(), "it is empty");
    let mut header = HeaderValue::try_from(format!("Bearer {}", text.trim()))?;
    header.set_sensitive(true);
    Ok(header)
}
