//! Parses settings' durations (`30s`), sizes (`2GiB`) and allowlists.

use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::model::Allowed;

/// No timer runs longer, so that adding one to a time cannot overflow.
pub const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    humantime::parse_duration(text.trim()).map_err(|_| {
        D::Error::custom(format!("{text:?} is not a duration such as \"30s\" or \"5m\""))
    })
}

pub fn some_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    duration(deserializer).map(Some)
}

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| {
        D::Error::custom(format!("{text:?} is not a size such as \"512MiB\" or \"2GiB\""))
    })
}

pub fn some_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    size(deserializer).map(Some)
}

/// Takes a list, or the comma-separated text of an environment variable.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a list of hosts or names, such as [\"example.org\"]")]
    enum Entries {
        List(Vec<String>),
        Text(String),
    }
    Ok(match Entries::deserialize(deserializer)? {
        Entries::List(entries) => entries,
        Entries::Text(text) => text.split(',').map(|entry| entry.trim().to_owned()).collect(),
    })
}

pub fn allowlist<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Allowed>, D::Error> {
    list(deserializer)?.iter().map(|entry| entry.parse().map_err(D::Error::custom)).collect()
}
