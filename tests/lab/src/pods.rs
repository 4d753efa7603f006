//! Ordinary pods and Services, with the lab in the place of the kubelet, the CNI and the slice
//! controller.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::dns::Resolver;
use crate::nri::Sandbox;
use crate::objects::Object;
use crate::{AgentSetup, Cni, Family, Lab, Node, Workload, builtin};

pub const API_VERSION: &str = "serviceroute.dev/v1alpha1";
/// What resolver pods listen on. Their Service has port 53.
pub const TARGET_PORT: u16 = 5353;

/// Gives every pod both families' frontends for a Service, whose namespace may be `*`.
pub fn route(name: &str, service: &str) -> Object {
    let service = match service.split_once('/').unwrap() {
        ("*", name) => json!({"sameNamespace": true, "name": name}),
        (namespace, name) => json!({"namespace": namespace, "name": name}),
    };
    let addresses = Family::BOTH.map(|family| family.frontend().ip());
    let spec = json!({"from": {"namespaceSelector": {}}, "addresses": addresses, "to": {"service": service}});
    Object::new(API_VERSION, "ClusterServiceRoute", name).set("/spec", spec)
}

/// Headless, with port 53 over UDP and TCP.
pub fn service(key: &str) -> Object {
    Object::new("v1", "Service", key).set("/spec", json!({"clusterIP": "None", "ports": ports(53)}))
}

/// The Service's slice for each family. A state is `ready`, `terminating` or `unready`.
pub fn slices(service: &Object, pods: &[(&Object, &str)]) -> [Object; 2] {
    [("IPv4", 0), ("IPv6", 1)].map(|(family, place)| {
        let entry = |&(pod, state): &(&Object, &str)| {
            json!({
                "addresses": [pod["status"]["podIPs"][place]["ip"]],
                "conditions": {"ready": state == "ready", "serving": state != "unready", "terminating": state == "terminating"},
                "nodeName": pod["spec"]["nodeName"],
                "targetRef": {"kind": "Pod", "namespace": pod.namespace(), "name": pod.name(), "uid": pod.uid()},
            })
        };
        builtin::slice(&format!("{}-{place}", service.name()), service, &[""; 0], true)
            .set("/addressType", family)
            .set("/ports", ports(TARGET_PORT))
            .set("/endpoints", pods.iter().map(entry).collect::<Value>())
    })
}

fn ports(port: u16) -> Value {
    json!([{"name": "udp", "protocol": "UDP", "port": port}, {"name": "tcp", "protocol": "TCP", "port": port}])
}

pub struct Pod {
    pub sandbox: Sandbox,
    pub servers: Vec<Resolver>,
    pub workload: Workload,
}

impl Deref for Pod {
    type Target = Workload;

    fn deref(&self) -> &Workload {
        &self.workload
    }
}

impl Pod {
    pub fn object(&self) -> &Object {
        &self.sandbox.pod
    }

    pub fn address(&self, family: Family) -> IpAddr {
        let place = usize::from(family == Family::V6);
        self.object()["status"]["podIPs"][place]["ip"].as_str().unwrap().parse().unwrap()
    }

    pub fn addresses(&self) -> [IpAddr; 2] {
        [Family::V4, Family::V6].map(|family| self.address(family))
    }

    /// Where it serves as a resolver.
    pub fn backend(&self, family: Family) -> SocketAddr {
        (self.address(family), TARGET_PORT).into()
    }

    /// Has it answer queries in its own name.
    pub fn serving(mut self) -> Self {
        let serve =
            |family| Resolver::at_own_address(&self, self.object().name(), self.backend(family));
        self.servers = Family::BOTH.map(serve).into();
        self
    }
}

impl Lab {
    /// A node that has a Node object, and routes for pods.
    pub fn pod_node(&self, name: &str) -> Node {
        let node = self.node(name);
        self.register(&node, node.address.into());
        node.forward();
        node
    }

    pub fn register(&self, node: &Node, address: IpAddr) {
        self.api.apply(&builtin::node(&node.name, &address.to_string(), "192.0.2.1"));
    }

    pub fn pod_agent<'a>(&'a self, node: &'a Node) -> AgentSetup<'a> {
        self.agent(node)
            .env("SERVICEROUTE_WORKLOADS", "pods")
            .env("SERVICEROUTE_FABRIC_INTERFACE", "")
    }

    /// A running pod, whose addresses the API server knows.
    pub fn pod(&self, node: &Node, key: &str) -> Pod {
        let pod = self.starting_pod(node, key, |pod| pod);
        self.api.set_status(pod.object());
        pod
    }

    /// A pod as the CNI leaves it: only the runtime knows its addresses.
    pub fn starting_pod(
        &self,
        node: &Node,
        key: &str,
        adjust: impl FnOnce(Object) -> Object,
    ) -> Pod {
        self.starting_pod_on(node, None, key, adjust)
    }

    /// Without a CNI, it gets the lab's plain wiring.
    pub fn starting_pod_on(
        &self,
        node: &Node,
        cni: Option<Cni>,
        key: &str,
        adjust: impl FnOnce(Object) -> Object,
    ) -> Pod {
        static PODS: AtomicU32 = AtomicU32::new(0);
        let number = PODS.fetch_add(1, Ordering::Relaxed);
        let (high, low) = (number / 250, number % 250 + 2);
        let addresses = [
            format!("10.{}.{high}.{low}", 100 + node.id),
            format!("fd44:{}::{high}:{low}", node.id),
        ];
        let addresses = addresses.map(|it| it.parse::<IpAddr>().unwrap().to_string());
        let pod = adjust(
            builtin::pod(key, &[&addresses[0], &addresses[1]]).set("/spec/nodeName", &node.name),
        );
        let pod = self.api.apply(&pod.clone().without("/status")).set("/status", &pod["status"]);
        let interface = format!("veth{number}");
        let workload = match cni {
            Some(cni) => Workload::wired(
                node,
                cni,
                &interface,
                addresses.map(|address| address.parse().unwrap()),
            ),
            None => {
                let link = Object(json!({"status": {"hostInterface": interface}}));
                let workload = node.workload(&link.with_addresses(&[&addresses[0], &addresses[1]]));
                workload.become_neighbour();
                node.netns.ip(&addresses
                    .map(|address| format!("route add {address} dev {interface}\n"))
                    .concat());
                workload
            }
        };
        let sandbox =
            Sandbox { id: interface, pod, namespace_file: self.name_namespace(&workload) };
        Pod { sandbox, servers: Vec::new(), workload }
    }

    /// An agent may not open the lab's own file descriptors.
    fn name_namespace(&self, workload: &Workload) -> String {
        let file = self.path("netns");
        std::fs::write(&file, "").unwrap();
        let none = None::<&str>;
        nix::mount::mount(
            Some(&*workload.netns.path()),
            &file,
            none,
            nix::mount::MsFlags::MS_BIND,
            none,
        )
        .unwrap();
        self.mounts.borrow_mut().push(file.clone());
        file.display().to_string()
    }

    /// Creates the Service if need be, and makes these pods its entries.
    pub fn serve(&self, service_key: &str, pods: &[(&Pod, &str)]) {
        let service = self.api.apply(&service(service_key));
        let entries: Vec<_> = pods.iter().map(|&(pod, state)| (pod.object(), state)).collect();
        self.api.apply_all(slices(&service, &entries));
    }
}
