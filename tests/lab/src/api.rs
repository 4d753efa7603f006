//! A small client for the API server, as its administrator.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use ureq::http::Request;
use ureq::tls::TlsConfig;

use crate::objects::{API_VERSION, KINDS, Object};

#[derive(Clone)]
pub struct Api {
    client: ureq::Agent,
    server: SocketAddr,
    account: Arc<str>,
    namespaces: Arc<Mutex<HashSet<String>>>,
}

/// The code is 0 if the server did not answer.
#[derive(Debug)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

/// The provider that kube brings, which saves compiling a second one.
#[allow(deprecated)]
pub(crate) fn choose_cryptography() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

impl Api {
    pub fn new(server: SocketAddr) -> Self {
        choose_cryptography();
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().disable_verification(true).build())
            .http_status_as_error(false)
            .max_idle_connections(32)
            .max_idle_connections_per_host(32)
            .proxy(None);
        Self {
            client: config.build().into(),
            server,
            account: "admin".into(),
            namespaces: Arc::default(),
        }
    }

    /// The same server, for `agent`, `lookup` or a token.
    pub fn as_account(&self, account: &str) -> Self {
        Self { account: account.into(), ..self.clone() }
    }

    /// Creates or replaces the object, and then its status, as a controller would. Returns it with
    /// the UID that the server gave it.
    pub fn try_apply(&self, object: &Object) -> Result<Object, Refusal> {
        self.ensure_namespace(object.namespace())?;
        if object.kind() == "Namespace" {
            self.namespaces.lock().unwrap().insert(object.name().into());
        }
        let mut applied = object.clone();
        applied.0["metadata"].as_object_mut().unwrap().remove("uid");
        let status = applied.0.as_object_mut().unwrap().remove("status");
        let stored = self.apply_to(&object.path(), "spec", &applied.0)?;
        let object = object.clone().set("/metadata/uid", &stored["metadata"]["uid"]);
        if status.is_some() {
            self.try_set_status(&object, &stored["metadata"]["generation"])?;
        }
        Ok(object)
    }

    #[track_caller]
    pub fn apply(&self, object: &Object) -> Object {
        self.try_apply(object).unwrap()
    }

    #[track_caller]
    pub fn apply_all(&self, objects: impl IntoIterator<Item = Object>) {
        for object in objects {
            self.apply(&object);
        }
    }

    /// One write, for an object whose spec has not changed since it was created.
    #[track_caller]
    pub fn set_status(&self, object: &Object) {
        self.try_set_status(object, &json!(1)).unwrap();
    }

    fn try_set_status(&self, object: &Object, generation: &Value) -> Result<Value, Refusal> {
        let mut body = json!({
            "apiVersion": object["apiVersion"],
            "kind": object["kind"],
            "status": object["status"],
        });
        if object["kind"] == "VPCAttachment" {
            body["status"]["observedGeneration"] = generation.clone();
        }
        self.apply_to(&format!("{}/status", object.path()), "status", &body)
    }

    fn apply_to(&self, path: &str, manager: &str, body: &Value) -> Result<Value, Refusal> {
        let path = format!("{path}?force=true&fieldManager=lab-{manager}");
        self.request("PATCH", &path, Some(("application/apply-patch+yaml", body)))
    }

    /// A merge patch. `part` is empty or `/status`.
    #[track_caller]
    pub fn patch(&self, object: &Object, part: &str, patch: Value) {
        let body = Some(("application/merge-patch+json", &patch));
        self.request("PATCH", &(object.path() + part), body).unwrap();
    }

    #[track_caller]
    pub fn get(&self, object: &Object) -> Value {
        self.request("GET", &object.path(), None).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, object: &Object) {
        self.request("DELETE", &(object.path() + "?gracePeriodSeconds=0"), None).unwrap();
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.request("GET", path, None).unwrap()["items"].take()).unwrap()
    }

    pub(crate) fn delete_everything(&self) {
        // Nothing here would finish a Namespace's deletion.
        for stored in self.list("/api/v1/namespaces?labelSelector=serviceroute.dev/confined") {
            let namespace = Object(stored).set("/apiVersion", "v1").set("/kind", "Namespace");
            self.patch(
                &namespace,
                "",
                json!({"metadata": {"labels": {"serviceroute.dev/confined": null}}}),
            );
        }
        let others = [
            (crate::pods::API_VERSION, "ClusterServiceRoute"),
            (crate::pods::API_VERSION, "ServiceRouteNode"),
            ("v1", "Pod"),
            ("v1", "Service"),
            ("v1", "Node"),
            ("v1", "Secret"),
            ("discovery.k8s.io/v1", "EndpointSlice"),
            ("coordination.k8s.io/v1", "Lease"),
        ];
        for (version, kind) in KINDS.map(|kind| (API_VERSION, kind)).into_iter().chain(others) {
            for stored in self.list(&Object::collection(version, kind)) {
                let object = Object(stored).set("/apiVersion", version).set("/kind", kind);
                // The API server's own.
                if object.namespace() == "kube-system" || object.key() == "default/kubernetes" {
                    continue;
                }
                if object["metadata"]["finalizers"].is_array() {
                    self.patch(&object, "", json!({"metadata": {"finalizers": null}}));
                }
                let _ = self.request("DELETE", &(object.path() + "?gracePeriodSeconds=0"), None);
            }
        }
    }

    /// A bare watch from now on: one line of JSON for each event.
    pub fn watch(&self, path: &str) -> impl Iterator<Item = String> + Send + use<> {
        let list = self.request("GET", &format!("{path}?limit=1"), None).unwrap();
        let version = list["metadata"]["resourceVersion"].as_str().unwrap();
        let body = self.send("GET", &format!("{path}?watch=true&resourceVersion={version}"), None);
        BufReader::new(body.unwrap().into_reader()).lines().map_while(Result::ok)
    }

    /// Edits the object in protobuf, which unlike JSON can carry text that is no UTF-8.
    pub fn edit_bytes(&self, object: &Object, edit: impl FnOnce(&mut [u8])) {
        const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
        let request = |method| self.request_to(method, &object.path());
        let stored = self.client.run(request("GET").header("Accept", PROTOBUF).body(()).unwrap());
        let mut bytes = stored.unwrap().into_body().read_to_vec().unwrap();
        edit(&mut bytes);
        let edited = request("PUT").header("Content-Type", PROTOBUF).body(bytes).unwrap();
        assert_eq!(self.client.run(edited).unwrap().status(), 200);
    }

    /// An answer that is not JSON comes back as `null`.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value, Refusal> {
        Ok(serde_json::from_str(&self.text(method, path, body)?).unwrap_or_default())
    }

    pub fn text(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<String, Refusal> {
        Ok(self.send(method, path, body)?.into_with_config().read_to_string()?)
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<ureq::Body, Refusal> {
        let request = self.request_to(method, path);
        let response = match body {
            Some((media, body)) => self
                .client
                .run(request.header("Content-Type", media).body(body.to_string()).unwrap()),
            None => self.client.run(request.body(()).unwrap()),
        }?;
        match response.status().as_u16() {
            200..300 => Ok(response.into_body()),
            code => Err(Refusal { code, message: response.into_body().read_to_string()? }),
        }
    }

    fn request_to(&self, method: &str, path: &str) -> ureq::http::request::Builder {
        Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.server))
            .header("Authorization", format!("Bearer {}", self.account))
    }

    fn ensure_namespace(&self, name: &str) -> Result<(), Refusal> {
        if !name.is_empty() && !self.namespaces.lock().unwrap().contains(name) {
            self.try_apply(&Object::new("v1", "Namespace", name))?;
        }
        Ok(())
    }
}

impl From<ureq::Error> for Refusal {
    fn from(error: ureq::Error) -> Self {
        Self { code: 0, message: error.to_string() }
    }
}
