//! Serves HTTP within fixed limits, so that no client can make the process grow or go deaf.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD: usize = 16 << 10;
/// Room for a full batch of the longest pod names.
const MAX_BODY: usize = 4 << 20;
/// For a request's head, from the last response on, and again for its body.
const READ_DEADLINE: Duration = Duration::from_secs(30);
/// For all the bodies on their way in or out. Small ones do not count, so nobody can starve them.
const BODY_BUDGET: usize = 32 << 20;
const SMALL_BODY: usize = 64 << 10;

type Refusal = (StatusCode, &'static str);

/// Whether a connection is being answered, and since when that has been so. The least goes first.
type Activity = Arc<Mutex<(bool, Instant)>>;

pub async fn serve(listener: TcpListener, router: Router) -> Infallible {
    let budget = Arc::new(Semaphore::new(BODY_BUDGET));
    let (mut tasks, mut open) = (JoinSet::new(), HashMap::new());
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(%error, "cannot accept a connection; retrying");
                sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        while let Some(ended) = tasks.try_join_next_with_id() {
            open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        }
        let activity = Activity::new(Mutex::new((false, Instant::now())));
        let task = tasks.spawn(converse(stream, router.clone(), budget.clone(), activity.clone()));
        // Making room rather than refusing lets a probe through a crowd of idle connections.
        if open.len() >= MAX_CONNECTIONS {
            let idlest = open
                .iter()
                .min_by_key(|(_, (_, activity)): &(_, &(_, Activity))| *activity.lock())
                .map(|(id, _)| *id);
            let evicted: Option<(tokio::task::AbortHandle, _)> =
                idlest.and_then(|id| open.remove(&id));
            evicted.inspect(|(task, _)| task.abort());
        }
        open.insert(task.id(), (task, activity));
        // Only then does an evicted connection close, and a new one get to speak.
        tokio::task::yield_now().await;
    }
}

async fn converse(stream: TcpStream, router: Router, budget: Arc<Semaphore>, activity: Activity) {
    let router = TowerToHyperService::new(router);
    let answer = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let body = timeout(READ_DEADLINE, receive(body, &budget)).await;
        let body = body.or(Err((StatusCode::REQUEST_TIMEOUT, "the body took over 30 s\n")))??;
        *activity.lock() = (true, Instant::now());
        let Ok(response) = router.call(Request::from_parts(head, Body::from(body))).await;
        // A stream stays in use.
        *activity.lock() = (response.size_hint().exact().is_none(), Instant::now());
        account_for(response, &budget).await
    };
    let service = service_fn(|request| {
        let answer = answer(request);
        async { Ok::<_, Infallible>(answer.await.into_response()) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_DEADLINE).max_buf_size(MAX_HEAD);
    // A client that breaks off is its own concern.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}

/// Bytes that count against the budget until they are dropped.
struct Counted<B>(B, #[expect(dead_code, reason = "it is held for its drop")] OwnedSemaphorePermit);

impl<B: AsRef<[u8]>> AsRef<[u8]> for Counted<B> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

fn reserve(budget: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
    let permit = budget.clone().try_acquire_many_owned(bytes.min(BODY_BUDGET) as u32);
    permit.or(Err((
        StatusCode::SERVICE_UNAVAILABLE,
        "too many large bodies are under way; try again\n",
    )))
}

async fn receive(mut body: Incoming, budget: &Arc<Semaphore>) -> Result<Bytes, Refusal> {
    let (mut bytes, mut permit) = (Vec::new(), reserve(budget, 0)?);
    while let Some(frame) = body.frame().await {
        let frame = frame.or(Err((StatusCode::BAD_REQUEST, "the body was cut off\n")))?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > MAX_BODY {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "a body may hold 4 MiB\n"));
        }
        let counted = (bytes.len() + data.len()).saturating_sub(SMALL_BODY);
        permit.merge(reserve(budget, counted - permit.num_permits())?);
        bytes.extend_from_slice(&data);
    }
    Ok(Bytes::from_owner(Counted(bytes, permit)))
}

async fn account_for(response: Response, budget: &Arc<Semaphore>) -> Result<Response, Refusal> {
    let size = response.size_hint().exact().unwrap_or_default() as usize;
    if size <= SMALL_BODY {
        return Ok(response);
    }
    let (permit, (head, body)) = (reserve(budget, size)?, response.into_parts());
    let bytes = body.collect().await.unwrap_or_default().to_bytes();
    Ok(Response::from_parts(head, Bytes::from_owner(Counted(bytes, permit)).into()))
}
