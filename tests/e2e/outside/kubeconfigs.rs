//! Wherever kubectl connects, so do we, and through the proxy exactly when it does.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use lab::objects::Object;
use lab::{Lab, Relay};
use serde_json::json;

use super::{kubectl, outcome};
use crate::harness::{BINARY, scenarios};

scenarios! {
    [] => a_token_file_that_ends_in_a_newline_is_read_again;
    [Root] => every_set_up_that_kubectl_connects_in_works;
}

/// Speaks HTTP's CONNECT and SOCKS 5, and leads everything to one server.
fn proxy(server: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    let (listener, uses) =
        (TcpListener::bind((server.ip(), 0)).unwrap(), Arc::new(AtomicUsize::new(0)));
    let result = (listener.local_addr().unwrap(), uses.clone());
    let serve = move |mut client: TcpStream| -> io::Result<u64> {
        let mut reader = BufReader::new(client.try_clone()?);
        if reader.fill_buf()?.first() == Some(&5) {
            for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                let _message = reader.read(&mut [0; 512])?;
                client.write_all(answer)?;
            }
        } else {
            reader.by_ref().lines().map_while(Result::ok).find(String::is_empty);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let mut upstream = TcpStream::connect(server)?;
        let mut downstream = upstream.try_clone()?;
        thread::spawn(move || io::copy(&mut downstream, &mut client));
        io::copy(&mut reader, &mut upstream)
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            uses.fetch_add(1, SeqCst);
            thread::spawn(move || serve(client));
        }
    });
    result
}

fn every_set_up_that_kubectl_connects_in_works() {
    let lab = &Lab::start(BINARY);
    let [certificate, key] = lab.control_plane.certify_client();
    let server = lab.control_plane.address;
    let ((proxy, uses), loopback) =
        (proxy(server), Relay::between(TcpListener::bind("127.0.0.1:0").unwrap(), server));
    let plain = Object(
        serde_json::from_slice(&fs::read(lab.control_plane.kubeconfig("admin")).unwrap()).unwrap(),
    );
    let save = |text: &str| {
        let file = lab.path("config");
        fs::write(&file, text).map(|()| file.display().to_string()).unwrap()
    };
    let with = |pointer: &str, value| save(&plain.clone().set(pointer, value).to_string());
    let cluster =
        |field: &str, value: String| with(&format!("/clusters/0/cluster/{field}"), json!(value));
    let user = |user| with("/users/0/user", user);
    let home = lab.path("home");
    fs::create_dir_all(home.join(".kube"))
        .and_then(|()| fs::write(home.join(".kube/config"), plain.to_string()))
        .unwrap();

    let (file, url, ip) = (save(&plain.to_string()), format!("http://{proxy}"), server.ip());
    // Only the proxy knows this name.
    let named = cluster("server", "https://api.lab.invalid".into());
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "admin"}});
    let plugin = json!({"apiVersion": credential["apiVersion"], "command": "/bin/echo", "args": [credential.to_string()], "interactiveMode": "Never"});
    let unverified =
        json!({"server": format!("https://{server}"), "insecure-skip-tls-verify": true});
    let (_forwarder, forwarded) = lab.control_plane.kubectl_proxy();
    let cases = [
        (file.clone(), vec![]),
        (String::new(), vec![("HOME", home.display().to_string())]),
        (format!("/nonexistent::{file}:{}", save("")), vec![]),
        (
            format!(
                "{}:{}",
                save(r#"{"current-context": "lab"}"#),
                with("/current-context", json!("other"))
            ),
            vec![],
        ),
        (
            save(&format!(
                "\u{feff}{}",
                serde_saphyr::to_string(&plain.0).unwrap().replace('\n', "\r\n")
            )),
            vec![],
        ),
        (forwarded.display().to_string(), vec![("HTTPS_PROXY", url.clone())]),
        (cluster("server", format!("https://{server}/")), vec![]),
        (with("/clusters/0/cluster", unverified), vec![]),
        (user(json!({"tokenFile": save("admin\n")})), vec![]),
        (user(json!({"client-certificate": certificate, "client-key": key})), vec![]),
        (user(json!({"exec": plugin})), vec![]),
        (user(json!({"token": "admin", "as": "someone", "as-groups": ["system:masters"]})), vec![]),
        (named.clone(), vec![("HTTPS_PROXY", url.clone())]),
        (named.clone(), vec![("https_proxy", proxy.to_string())]),
        (named.clone(), vec![("HTTPS_PROXY", format!("http://user:p%40ss@{proxy}"))]),
        (named.clone(), vec![("HTTPS_PROXY", format!("socks5://{proxy}"))]),
        (
            named.clone(),
            vec![
                ("HTTPS_PROXY", url.clone()),
                ("NO_PROXY", "b.invalid, ,10.0.0.0/8,no/host,".into()),
            ],
        ),
        (file.clone(), vec![("HTTP_PROXY", url.clone())]),
        (
            file.clone(),
            vec![("HTTPS_PROXY", url.clone()), ("NO_PROXY", format!("example.com,{ip},"))],
        ),
        (file.clone(), vec![("HTTPS_PROXY", url.clone()), ("no_proxy", server.to_string())]),
        (file.clone(), vec![("HTTPS_PROXY", url.clone()), ("NO_PROXY", "10.0.0.0/8".into())]),
        (file.clone(), vec![("HTTPS_PROXY", url.clone()), ("NO_PROXY", "example.com,*".into())]),
        (
            cluster("server", format!("https://{}", loopback.address)),
            vec![("HTTPS_PROXY", url.clone())],
        ),
        (cluster("proxy-url", url.clone()), vec![]),
        (cluster("proxy-url", url.clone()), vec![("NO_PROXY", "*".into())]),
    ];
    let mut proxied = 0;
    for (kubeconfig, variables) in cases {
        let commands =
            [(kubectl(lab), &["get", "--raw=/api"][..]), (lab.serviceroute(), &["plan"])];
        let [theirs, ours] = commands.map(|(mut command, arguments)| {
            let before = uses.load(SeqCst);
            let (status, output) = outcome(
                command
                    .env_clear()
                    .env("KUBECONFIG", &kubeconfig)
                    .envs(variables.clone())
                    .args(arguments),
            );
            assert_eq!(
                status,
                0,
                "{arguments:?} with {variables:?} and {:?}: {output}",
                fs::read_to_string(&kubeconfig)
            );
            uses.load(SeqCst) > before
        });
        assert_eq!(ours, theirs, "the use of the proxy, with {variables:?}");
        proxied += usize::from(ours);
    }
    assert_eq!(proxied, 7);

    let broken = save("clusters: [");
    let (status, output) =
        outcome(lab.serviceroute().env("KUBECONFIG", format!("{broken}:{file}")).arg("plan"));
    assert!(status == 2 && output.contains(&broken), "{output}");
}

fn a_token_file_that_ends_in_a_newline_is_read_again(lab: &Lab) {
    let file = lab.path("token");
    fs::write(&file, "tenant\n").unwrap();
    let kubeconfig =
        lab.control_plane.kubeconfig_with(lab.control_plane.address, json!({"tokenFile": file}));
    let agent = lab.dry_run("node-a").kubeconfig(kubeconfig).spawn();
    lab::until(|| agent.public.get("/readyz").1, |cause| cause.contains("forbidden"));
    fs::write(&file, "agent\n").unwrap();
    agent.public.wait_until_ready();
}
