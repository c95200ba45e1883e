//! Makes commands trust the proxy's authority, beside whatever they trusted before.
//!
//! Most programs take one file of certificates, so that file is made here, where no snapshot looks.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Mutex;

use super::peek::peek;
use crate::program::{lock, warn};
use crate::protocol::Setup;

const BUNDLE: &str = "/dev/shm/.holdover-certificates.pem";
const MAX_SOURCE: u64 = 4 << 20;

const VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

type Version = Option<(u64, u64, i64, i64)>;

/// The authority, and the versions of the sources and of the bundle, when that was last written.
static WRITTEN: Mutex<(String, Vec<Version>)> = Mutex::new((String::new(), Vec::new()));

/// The variables that point to the bundle, which is brought up to date first.
pub fn variables(setup: &Setup) -> Vec<(String, String)> {
    if setup.authority.is_empty() {
        return Vec::new();
    }
    // A full /dev/shm must not stop the command that would empty it.
    if let Err(error) = refresh(setup) {
        warn(format_args!("writing {BUNDLE}: {error}"));
        return Vec::new();
    }
    VARIABLES.map(|name| (name.to_owned(), BUNDLE.to_owned())).into()
}

fn refresh(setup: &Setup) -> io::Result<()> {
    let named = setup.env.iter().filter(|(name, _)| VARIABLES.contains(&name.as_str()));
    let named = Vec::from_iter(named.map(|(_, path)| path.as_str()));
    let versions = || {
        let version = |path| {
            fs::metadata(path).ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
        };
        Vec::from_iter(SYSTEM_BUNDLES.iter().chain(&named).chain(&[BUNDLE]).map(version))
    };
    let (mut written, mut now) = (lock(&WRITTEN), versions());
    if written.0 == setup.authority && written.1 == now {
        return Ok(());
    }
    let mut all = BTreeSet::from_iter(SYSTEM_BUNDLES.into_iter().flat_map(certificates));
    let spare = if all.is_empty() { &setup.spare_roots } else { "" };
    all.extend(named.iter().copied().flat_map(certificates));

    let temporary = format!("{BUNDLE}.new");
    // Only if it is in the way does that matter, and then the next line fails.
    drop(fs::remove_file(&temporary));
    let mut file = OpenOptions::new().write(true).create_new(true).open(&temporary)?;
    file.set_permissions(fs::Permissions::from_mode(0o644))?;
    file.write_all([&setup.authority, spare, &String::from_iter(all)].concat().as_bytes())?;
    fs::rename(&temporary, BUNDLE)?;
    now.pop();
    now.extend(versions().pop());
    *written = (setup.authority.clone(), now);
    Ok(())
}

/// Nothing but certificates is taken, since the path may be a link to what only root may read.
fn certificates(path: &str) -> Vec<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let text = peek(path, MAX_SOURCE);
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| rest.split_once(END));
    bodies.map(|(body, _)| format!("{BEGIN}{body}{END}\n")).collect()
}
