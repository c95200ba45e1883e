//! Credentials that the proxy adds. Every server here is a test's own, on loopback.

use serde_json::json;

use crate::network::PUBLISH;
use crate::outside::origin::Origin;
use crate::outside::tls::Authority;
use crate::support::*;

const KEY: &str = "Bearer key-of-the-template";
const LENT: &str = "Bearer key-of-one-lease";

fn allowing(addresses: &[&String]) -> String {
    format!("sandbox.network = 'allowlist'\nsandbox.allow = {addresses:?}\n")
}

fn credential(origin: &str) -> String {
    format!("{{ origin = '{origin}', header = 'Authorization', value_env = 'API_KEY' }}")
}

async fn serve(rig: &Rig, trusted: &Authority) -> Server {
    let mut command = rig.command(&["serve", "--log-format", "json", "--log", "debug"]);
    command.env("SSL_CERT_FILE", trusted.root()).env_remove("SSL_CERT_DIR").env("API_KEY", KEY);
    Server::spawn(command).await.with_token_of(rig)
}

async fn lease_with(server: &Server, origin: &str) -> String {
    let credentials = json!([{"origin": origin, "header": "Authorization", "value": LENT}]);
    let lease = server.post("/v1/leases", json!({"scope": "a", "credentials": credentials})).await;
    format!("/v1/leases/{}", lease.expect(201)["id"].as_str().unwrap())
}

/// Looks in every file, and in the variables and the memory of every process, the guest's among them.
const SEARCH: &str = r#"
import glob, os, re
parts, found, read = [b"key-of-", b"the-template"], [], 0
def look(where, data):
    global read
    read += len(data)
    if re.search(b"".join(b"(?:%s)" % part for part in parts), data): found.append(where)
for folder in ["/workspace", "/tmp", "/etc", "/root", "/dev/shm", "/run"]:
    for path in (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names):
        if os.path.isfile(path): look(path, open(path, "rb").read())
for process in glob.glob("/proc/[0-9]*"):
    look(process, open(process + "/environ", "rb").read())
    for line in open(process + "/maps"):
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if line.split()[1].startswith("rw"):
            with open(process + "/mem", "rb") as memory:
                memory.seek(start)
                look(process, memory.read(end - start))
print(found, read > 1 << 20)
"#;

#[tokio::test]
async fn curl_git_and_pip_send_the_header_and_the_sandbox_never_has_it() {
    let (authority, mut rig) = (Authority::new(), Rig::on(DEBIAN, "").await);
    let origin = Origin::start(&authority, rig.path("site")).await;
    let url = origin.url();
    rig.configure(&format!(
        "{}sandbox.credentials = [{}]\nsandbox.audit = true\nsandbox.capabilities = ['SYS_PTRACE']",
        allowing(&[&origin.secure.address]),
        credential(&url)
    ));
    for args in [&["serve"][..], &["run", "a", "--", "true"]] {
        let said = rig.command(args).output().await.unwrap().stderr;
        assert!(String::from_utf8_lossy(&said).contains(r#""API_KEY", which is not set"#));
    }
    let server = serve(&rig, &authority).await;
    server.sh("/v1/scopes/publisher", PUBLISH).await;
    let site = rig.path("site");
    rig.cli(&["cp", "publisher:/workspace/site", site.to_str().unwrap()]).await;

    let lease = server.acquire("a").await;
    for (command, output) in [
        (format!("curl -sSv -H 'Authorization: mine' {url}/page 2>verbose"), "page"),
        (format!("git clone -q {url}/project.git; cat project/tiny.py"), "ANSWER = 42"),
        (
            format!(
                "python3 -m venv v; v/bin/pip -q install --no-index {url}/simple/tiny/tiny-1-py3-none-any.whl; ls v/lib/*/*/tiny.py | wc -l"
            ),
            "1",
        ),
    ] {
        assert_eq!(server.sh(&lease, &command).await, output);
        let seen = origin.take_seen();
        assert!(!seen.is_empty() && seen.iter().all(|given| given == KEY), "{command}: {seen:?}");
    }
    let download = json!({"name": "open", "command": format!("exec curl -sN {url}/endless")});
    server.post(&format!("{lease}/processes"), download).await.expect(201);
    until("the download has begun", async || origin.take_seen() == [KEY]).await;
    let search = json!({"argv": ["python3", "-c", SEARCH]});
    let found = server.post(&format!("{lease}/exec"), search).await.expect(200);
    assert_eq!(found["stdout"], "[] True\n", "{found}");

    server.release(&lease).await;
    let changes = rig.cli(&["diff", "a"]).await;
    assert!(changes.contains("tiny.py") && !changes.contains("certificates.pem"), "{changes}");
    let logged = server.log();
    server.stop(&rig).await;
    let catalog = std::fs::read(rig.path("data/catalog.db")).unwrap();
    for text in [logged.as_bytes(), &catalog] {
        assert_eq!(memchr::memmem::find(text, b"key-of-the"), None);
    }
}

#[tokio::test]
async fn the_header_goes_to_its_own_verified_origin_and_nowhere_else() {
    let (authority, stranger, mut rig) =
        (Authority::new(), Authority::new(), Rig::on(DEBIAN, "").await);
    let start = async |authority| Origin::start(authority, rig.path("site")).await;
    let (origin, other, forged, unlisted) = (
        start(&authority).await,
        start(&authority).await,
        start(&stranger).await,
        start(&authority).await,
    );
    let listed = [&origin.secure.address, &origin.plain, &other.plain, &forged.secure.address];
    let credentials = [&origin, &forged].map(|it| credential(&it.url())).join(", ");
    rig.configure(&format!("{}sandbox.credentials = [{credentials}]", allowing(&listed)));
    let server = serve(&rig, &authority).await;
    let (lease, url) = (lease_with(&server, &unlisted.url()).await, origin.url());
    let curl = async |arguments: String| {
        server.sh(&lease, &format!("curl -sS {arguments} 2>&1 || true")).await
    };

    assert_eq!(curl(format!("-L --location-trusted {url}/to/http://{}/", other.plain)).await, "ok");
    assert_eq!((origin.take_seen(), other.take_seen()), (vec![KEY.into()], vec!["".into()]));
    assert_eq!(curl(format!("http://{}/", origin.plain)).await, "ok");
    assert_eq!(curl(format!("-X TRACE {url}/")).await, "ok");
    assert_eq!(origin.take_seen(), ["", ""], "it is sent neither in the clear nor to be echoed");

    assert!(curl(format!("-H 'Host: other.test' {url}/")).await.contains("serves only"));
    assert!(curl(format!("-k {}/", forged.url())).await.contains("502"));
    assert!(curl(format!("-k {}/", unlisted.url())).await.contains("403"));
    assert!(!forged.secure.take_reached() && !unlisted.secure.take_reached());
    assert_eq!(origin.take_seen(), [""; 0]);
    server.release(&lease).await;

    for (change, why) in [
        (json!({"origin": "https://a.test/path"}), "`origin`"),
        (json!({"origin": "https://*.a.test"}), "`origin`"),
        (json!({"header": "Host"}), "`header`"),
        (json!({"value": "secret\r\nX: y"}), "one line"),
        (json!({"value_env": "API_KEY"}), "value_env"),
    ] {
        let mut given = json!({"origin": url, "header": "Authorization", "value": "secret"});
        given.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let answer = server.post("/v1/leases", json!({"scope": "a", "credentials": [given]})).await;
        let detail = answer.refused(400, "invalid_request");
        assert!(detail.contains(why) && !detail.contains("secret"), "{detail}");
    }
    server.stop(&rig).await;
}

/// A service that asks again on one connection, whenever it is told to.
const ASKER: &str = r#"
import http.client, os, sys, urllib.parse
proxy, (host, port) = urllib.parse.urlsplit(os.environ["https_proxy"]), sys.argv[1].split(":")
connection = http.client.HTTPSConnection(proxy.hostname, proxy.port)
connection.set_tunnel(host, int(port))
for line in sys.stdin:
    connection.request("GET", "/")
    connection.getresponse().read()
"#;

#[tokio::test]
async fn a_leases_credential_ends_with_its_holds_on_open_connections_too() {
    let (authority, mut rig) = (Authority::new(), Rig::on(DEBIAN, "").await);
    let origin = Origin::start(&authority, rig.path("site")).await;
    let (url, address) = (origin.url(), &origin.secure.address);
    rig.configure(&format!("{}sandbox.service_grace = 0", allowing(&[address])));
    let server = serve(&rig, &authority).await;
    let lease = lease_with(&server, &url).await;
    let next_seen = async || {
        let mut seen = Vec::new();
        until("a request has come", async || {
            seen = origin.take_seen();
            !seen.is_empty()
        })
        .await;
        seen
    };
    let ask = async |through: &str| {
        let path = format!("{through}/processes/asker/stdin");
        Answer::to(server.request(reqwest::Method::POST, &path).body("go\n")).await.expect(204);
        next_seen().await
    };
    let download = format!("curl -sN {url}/endless; touch cut; exec sleep 600");
    for (name, argv) in [
        ("asker", json!(["python3", "-c", ASKER, address])),
        ("get", json!(["sh", "-c", download])),
    ] {
        let service = json!({"name": name, "argv": argv, "lifetime": "workspace"});
        server.post(&format!("{lease}/processes"), service).await.expect(201);
    }
    assert_eq!(next_seen().await, [LENT]);
    assert_eq!(ask(&lease).await, [LENT]);
    let hold = server.hold(&lease, "flush").await;
    server.post(&format!("{lease}/release"), json!({})).await.expect(202);
    assert_eq!(ask(&hold).await, [LENT]);
    server.sh(&hold, "test ! -e cut").await;
    server.delete(&hold).await.expect(204);

    let lease = server.acquire("a").await;
    assert_eq!(ask(&lease).await, [""]);
    server.sh(&lease, "until test -e cut; do sleep 0.01; done").await;
    let asker = server.get(&format!("{lease}/processes/asker")).await.expect(200);
    assert_eq!(asker["restarts"], 0, "it was the same connection");
    server.release(&lease).await;
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    assert!(!server.log().contains("key-of-"));
    server.stop(&rig).await;
}
