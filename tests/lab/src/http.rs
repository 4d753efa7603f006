//! A client for the product's own HTTP servers.

use serde_json::Value;

#[derive(Clone)]
pub struct Http {
    client: ureq::Agent,
    pub address: String,
}

impl Http {
    pub fn new(address: &str) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        Self { client: config.build().into(), address: address.into() }
    }

    /// The status and the body.
    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        read(self.client.get(format!("http://{}{path}", self.address)).call().unwrap())
    }

    pub fn try_get(&self, path: &str) -> Option<(u16, String)> {
        let request = self.client.get(format!("http://{}{path}", self.address));
        request
            .config()
            .timeout_global(Some(std::time::Duration::from_secs(2)))
            .build()
            .call()
            .ok()
            .map(read)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &str) -> (u16, String) {
        let request = self.client.post(format!("http://{}{path}", self.address));
        read(request.content_type("application/json").send(body).unwrap())
    }

    #[track_caller]
    pub fn json(&self, path: &str) -> Value {
        let (status, body) = self.get(path);
        assert_eq!(status, 200, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        crate::until(|| self.get("/readyz"), |(status, _)| *status == 200);
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.get("/metrics").1)
    }
}

fn read(response: ureq::http::Response<ureq::Body>) -> (u16, String) {
    (response.status().as_u16(), response.into_body().into_with_config().read_to_string().unwrap())
}

/// One scrape.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// Each series of the metric, as its labels and its value.
    pub fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            (labels.is_empty() || labels.starts_with('{')).then(|| (labels, value.parse().unwrap()))
        })
    }

    /// The sum over `name` or `name{label="value",...}`. It panics if no series matches, so that a
    /// misspelt name cannot pass for zero.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        let (name, wanted) =
            selector.trim_end_matches('}').split_once('{').unwrap_or((selector, ""));
        let matching =
            self.series(name).filter(|(labels, _)| wanted.split(',').all(|it| labels.contains(it)));
        let Some(sum) = matching.map(|(_, value)| value).reduce(|sum, value| sum + value) else {
            panic!("there is no series {selector}")
        };
        sum
    }
}
