//! Reads `catalog_url`, with libpq's variables for what it leaves out.

use std::collections::HashMap;

use sqlx::postgres::PgConnectOptions;

use crate::model::{Error, Result};
use crate::settings::Secret;
use crate::support::environment::text_variable;

const KNOWN: [&str; 12] = [
    "application_name",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "options",
];

/// libpq's variables for checks that Holdover cannot make, each with its harmless values.
const UNSUPPORTED: [(&str, &[&str]); 8] = [
    ("PGCHANNELBINDING", &["disable", "prefer"]),
    ("PGGSSENCMODE", &["disable", "prefer"]),
    ("PGREQUIREAUTH", &[]),
    ("PGREQUIREPEER", &[]),
    ("PGSERVICE", &[]),
    ("PGSSLCERTMODE", &["allow"]),
    ("PGSSLCRLDIR", &[]),
    ("PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
];

pub struct Parameters(HashMap<String, String>);

impl Parameters {
    pub fn parse(url: &Secret) -> Result<(PgConnectOptions, Self)> {
        // The parsers' own messages may quote the URL.
        let malformed = || {
            Error::settings(
                "the setting `catalog_url` must look like postgres://USER:PASSWORD@HOST:5432/DATABASE, with any special character in the password percent-encoded",
            )
        };
        let parsed = url::Url::parse(url.expose()).map_err(|_| malformed())?;
        let given: HashMap<String, String> = parsed.query_pairs().into_owned().collect();
        // sqlx logs the value of a parameter that it does not know, which may be a password.
        if let Some(name) = given.keys().find(|name| !KNOWN.contains(&name.as_str())) {
            return Err(Error::settings(format!(
                "the setting `catalog_url` takes the parameters {}, and not {name:.20?}",
                KNOWN.join(", ")
            )));
        }
        for (name, harmless) in UNSUPPORTED {
            if text_variable(name).is_some_and(|value| !harmless.contains(&value.as_str())) {
                return Err(Error::settings(format!(
                    "Holdover cannot do what {name} asks for; unset it, and check the server with `sslmode=verify-full` in `catalog_url`"
                )));
            }
        }
        Ok((url.expose().parse().map_err(|_| malformed())?, Self(given)))
    }

    /// The parameter of this name, or else its variable: `PGSSLMODE` for `sslmode`.
    pub fn get(&self, name: &str) -> Option<String> {
        let given = self.0.get(name).filter(|value| !value.is_empty()).cloned();
        given.or_else(|| text_variable(&format!("PG{}", name.to_uppercase())))
    }
}
