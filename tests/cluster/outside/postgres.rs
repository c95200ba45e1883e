//! PgBouncer, and libpq's rules for TLS.

use std::fs;

use sqlx::{Connection, PgConnection};
use tokio::process::Command;

use super::tls::{Authority, Backend, Clients, TlsProxy};
use super::{check, list, write_in_home};
use crate::services::{Cluster, variable};
use crate::support::*;

const UNKNOWN: Result<(), &str> = Err("UnknownIssuer");
const MISNAMED: Result<(), &str> = Err("not valid for name");

fn address(cluster: &Cluster) -> &str {
    cluster.catalog_url.split(['@', '/']).nth(3).unwrap()
}

fn url(cluster: &Cluster, through: &str, parameters: &str) -> String {
    format!("{}?{parameters}", cluster.catalog_url.replace(address(cluster), through))
}

fn pooler(host: &str) -> String {
    format!("{host}:{}", variable("TEST_POOLER_PORT"))
}

fn list_at(rig: &Rig, url: &str) -> Command {
    let mut command = list(rig);
    command.env("HOLDOVER_CATALOG_URL", url);
    command
}

async fn behind_tls(cluster: &Cluster, server: rustls::ServerConfig) -> TlsProxy {
    TlsProxy::start(server, Backend::Postgres(address(cluster).into())).await
}

/// Notes the settings of each session that writes to these tables. The heartbeat is the update.
const SPY: &str = "
    CREATE TABLE seen (what text, settings text);
    CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO seen VALUES (TG_TABLE_NAME, current_setting('synchronous_commit') || ' '
            || current_setting('idle_in_transaction_session_timeout'));
        RETURN NULL;
    END $$;
    CREATE TRIGGER spy AFTER UPDATE OF expires_at ON sessions EXECUTE FUNCTION spy();
    CREATE TRIGGER spy AFTER INSERT ON snapshots EXECUTE FUNCTION spy();";

#[tokio::test]
async fn replicas_work_behind_pgbouncer_in_session_mode() {
    let direct = Cluster::new().await;
    let mut database = PgConnection::connect(&direct.catalog_url).await.unwrap();
    let name = direct.catalog_url.rsplit('/').next().unwrap();
    let careless = format!("ALTER DATABASE {name} SET synchronous_commit = off");
    sqlx::raw_sql(sqlx::AssertSqlSafe(careless)).execute(&mut database).await.unwrap();
    let verified =
        format!("sslmode=verify-full&sslrootcert={}", variable("TEST_POOLER_CERTIFICATE"));
    let replica = async |host: &str, parameters: &str| {
        let catalog_url = url(&direct, &pooler(host), parameters);
        Cluster { catalog_url, store_url: direct.store_url.clone() }
            .replica("ownership_ttl = '14s'")
            .await
    };
    let (one, two) =
        (replica("127.0.0.1", "sslmode=disable").await, replica("localhost", &verified).await);
    sqlx::raw_sql(SPY).execute(&mut database).await.unwrap();

    let (first, second) = (one.start().await, two.start().await);
    turn(&first, "a", "echo one > f").await;
    assert_eq!(turn(&second, "a", "echo two >> f; cat f").await, "one\ntwo");
    let mut seen: Vec<String> = Vec::new();
    until("a heartbeat has been seen", async || {
        let text = "SELECT DISTINCT what || ' ' || settings FROM seen ORDER BY 1";
        seen = sqlx::query_scalar(text).fetch_all(&mut database).await.unwrap();
        seen.len() >= 2
    })
    .await;
    assert_eq!(seen, ["sessions on 14s", "snapshots on 14s"]);
    let text = "SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND query LIKE 'LISTEN%'";
    let listeners: i64 =
        sqlx::query_scalar(text).bind(name).fetch_one(&mut database).await.unwrap();
    assert_eq!(listeners, 2);
    first.close().await.unwrap();
    two.close(second).await;
}

#[tokio::test]
async fn a_root_certificate_is_checked_as_psql_checks_it() {
    let (cluster, ours, public) = (Cluster::new().await, Authority::new(), Authority::new());
    let rig = cluster.replica("").await;
    let good = behind_tls(&cluster, ours.server("IP:127.0.0.1", Clients::Any)).await;
    let misnamed = behind_tls(&cluster, ours.server("DNS:other.test", Clients::Any)).await;
    // The system trusts this one, which must not count beside a given root.
    let foreign = behind_tls(&cluster, public.server("IP:127.0.0.1", Clients::Any)).await;
    let agree = async |through: &str, parameters: String, expected| {
        let url = url(&cluster, through, &parameters);
        check(list_at(&rig, &url).env("SSL_CERT_FILE", public.root()), expected).await;
        let mut psql = Command::new(variable("TEST_PSQL"));
        psql.args(["-X", "-c", "SELECT", &url]).env("SSL_CERT_FILE", public.root());
        assert_eq!(psql.output().await.unwrap().status.success(), expected.is_ok(), "{parameters}");
    };
    for mode in ["require", "verify-ca", "verify-full"] {
        let by_name = if mode == "verify-full" { MISNAMED } else { Ok(()) };
        let trusting = |root: String| format!("sslmode={mode}&sslrootcert={root}");
        for (server, expected) in [(&good, Ok(())), (&misnamed, by_name), (&foreign, UNKNOWN)] {
            agree(&server.address, trusting(ours.root()), expected).await;
            assert!(expected != UNKNOWN || !server.take_reached());
        }
        agree(address(&cluster), trusting(ours.root()), Err("does not support TLS")).await;
        let self_signed = trusting(variable("TEST_POOLER_CERTIFICATE"));
        agree(&pooler("localhost"), self_signed.clone(), Ok(())).await;
        agree(&pooler("127.0.0.1"), self_signed, by_name).await;
        agree(&pooler("localhost"), trusting(ours.root()), Err("invalid peer certificate")).await;
    }
    let by_address = format!("sslmode=verify-full&sslrootcert={}&hostaddr=127.0.0.1", ours.root());
    agree(&misnamed.address.replace("127.0.0.1", "other.test"), by_address, Ok(())).await;
    assert_eq!(fs::read_dir(rig.path("TMPDIR")).unwrap().count(), 0);
}

#[tokio::test]
async fn the_variables_and_files_of_libpq_count() {
    let (cluster, ours, public) = (Cluster::new().await, Authority::new(), Authority::new());
    let rig = cluster.replica("").await;
    let foreign = behind_tls(&cluster, public.server("IP:127.0.0.1", Clients::Any)).await;
    let at =
        |server: &TlsProxy, parameters| list_at(&rig, &url(&cluster, &server.address, parameters));

    check(&mut at(&foreign, "sslmode=require"), Ok(())).await;
    for system in ["sslmode=verify-full", "sslrootcert=system"] {
        check(&mut at(&foreign, system), UNKNOWN).await;
        check(at(&foreign, system).env("SSL_CERT_FILE", public.root()), Ok(())).await;
    }
    assert!(foreign.take_reached());
    for (parameters, cause) in [
        ("sslmode=verify-ca", "needs a root certificate"),
        ("sslmode=require&sslrootcert=system", "needs `sslmode=verify-full`"),
        ("sslmode=require&sslrootcert=absent.pem", "absent.pem"),
        ("sslmode=require&sslrootcert=holdover.toml", "not a PEM file"),
    ] {
        check(at(&foreign, parameters).env("SSL_CERT_FILE", public.root()), Err(cause)).await;
    }
    for (name, value) in [("PGSSLMODE", "verify_full"), ("PGCHANNELBINDING", "require")] {
        check(at(&foreign, "").env(name, value), Err(name)).await;
    }
    check(at(&foreign, "").env("PGSSLMODE", "require").env("PGSSLROOTCERT", ours.root()), UNKNOWN)
        .await;
    let copy_home = |from: &str, to: &str| {
        write_in_home(&rig, &format!(".postgresql/{to}"), fs::read(ours.path(from)).unwrap());
    };
    copy_home("ca.pem", "root.crt");
    check(&mut at(&foreign, "sslmode=require"), UNKNOWN).await;
    assert!(!foreign.take_reached());

    let strict = behind_tls(&cluster, ours.server("IP:127.0.0.1", Clients::Certified)).await;
    check(&mut at(&strict, "sslmode=verify-full"), Err("CertificateRequired")).await;
    copy_home("cert.pem", "postgresql.crt");
    copy_home("key.pem", "postgresql.key");
    for parameters in ["sslmode=verify-full", "sslmode=prefer"] {
        check(&mut at(&strict, parameters), Ok(())).await;
    }

    let config = "[ca]\ndefault_ca = ours\n[ours]\ndatabase = index\ncrlnumber = number\n";
    for (name, text) in [("ca.cnf", config), ("index", ""), ("number", "01\n")] {
        fs::write(ours.path(name), text).unwrap();
    }
    for action in ["-revoke server.pem", "-gencrl -crldays 2 -out crl.pem"] {
        ours.openssl(&format!(
            "ca -config ca.cnf -cert ca.pem -keyfile ca.key -md sha256 {action}"
        ));
    }
    copy_home("crl.pem", "root.crl");
    check(&mut at(&strict, "sslmode=verify-full"), Err("Revoked")).await;
}
