//! Why a request to the API server failed, in words that suggest the fix.

use std::time::Duration;

use kube::core::Status;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the API server does not serve this kind; is its CRD installed?")]
    NotServed,
    #[error("forbidden; check this account's RBAC: {0}")]
    Forbidden(String),
    #[error("the watch cannot resume, so the kind is listed again: {0}")]
    Expired(String),
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("the API server was silent for {0:?}")]
    Silent(Duration),
    #[error("cannot reach the API server: {0}")]
    Transport(String),
}

impl Failure {
    pub fn transport(error: impl Into<anyhow::Error>) -> Self {
        Self::Transport(error.into().root_cause().to_string())
    }

    pub(super) fn refusal(code: u16, message: &str) -> Self {
        let message = message.trim().to_owned();
        match code {
            404 => Self::NotServed,
            403 => Self::Forbidden(message),
            410 => Self::Expired(message),
            code => Self::Refused { code, message },
        }
    }

    /// Gives up on a server that stays silent for this long.
    pub async fn within<T>(patience: Duration, answer: impl Future<Output = T>) -> Result<T, Self> {
        tokio::time::timeout(patience, answer).await.map_err(|_| Self::Silent(patience))
    }

    /// An error inside a watch. Being told to slow down is the only one that leaves it resumable.
    pub(super) fn from_watch_error(json: &str) -> Self {
        match serde_json::from_str::<Status>(json) {
            Ok(Status { code: 429, message, .. }) => Self::Refused { code: 429, message },
            Ok(status) => Self::Expired(status.message),
            Err(error) => Self::transport(error),
        }
    }

    /// Behind a proxy, a server that is down shows as silence or as the proxy's own error.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self, Self::Transport(_) | Self::Silent(_) | Self::Refused { code: 500.., .. })
    }

    /// A 504 is how a server says that it has never reached our version, as after a restore. An
    /// account that may list but not watch has only lists to catch up by.
    pub(super) fn needs_new_list(&self) -> bool {
        matches!(
            self,
            Self::NotServed
                | Self::Forbidden(_)
                | Self::Expired(_)
                | Self::Refused { code: 504, .. }
        )
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::refusal(status.code, &status.message),
            error => Self::transport(error),
        }
    }
}

impl From<kube::core::request::Error> for Failure {
    fn from(error: kube::core::request::Error) -> Self {
        Self::transport(error)
    }
}
