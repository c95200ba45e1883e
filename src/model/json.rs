//! The JSON forms of values that serde would write otherwise than the HTTP API does. A field asks
//! for its form with `#[serde(with = "json")]`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use holdover_actors::Scope;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, ExitStatus};

pub trait Json: Sized {
    type Form: Serialize + DeserializeOwned;
    fn to_form(&self) -> Self::Form;
    fn from_form(form: Self::Form) -> Option<Self>;
}

pub fn serialize<S: Serializer>(value: &impl Json, to: S) -> Result<S::Ok, S::Error> {
    value.to_form().serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>, T: Json>(from: D) -> Result<T, D::Error> {
    T::from_form(T::Form::deserialize(from)?).ok_or_else(|| D::Error::custom("a malformed value"))
}

/// Gives each type its form, and the functions to and from that.
macro_rules! forms {
    ($($type:ty => $form:ty, $to:expr, $from:expr;)*) => {$(
        impl Json for $type {
            type Form = $form;
            fn to_form(&self) -> $form {
                let to: fn(&Self) -> $form = $to;
                to(self)
            }
            fn from_form(form: $form) -> Option<Self> {
                let from: fn($form) -> Option<Self> = $from;
                from(form)
            }
        }
    )*};
}

forms! {
    PathBuf => String, |path| path.to_string_lossy().into(), |text| Some(text.into());
    OsString => String, |name| name.to_string_lossy().into(), |text| Some(text.into());
    // Without its tenant, which is the caller's own.
    Scope => String, Scope::to_string, |name| Some(Scope::new(name));
    // Permission bits.
    u32 => String, |mode| format!("{mode:04o}"), |text| u32::from_str_radix(&text, 8).ok();
    SystemTime => String, timestamp, |text| humantime::parse_rfc3339(&text).ok();
    Option<PathBuf> => Option<String>, optional, |text| Some(text.map(PathBuf::from));
    Option<Scope> => Option<String>, optional, |name| Some(name.map(Scope::new));
    Option<SystemTime> => Option<String>, optional, |text| Some(text.and_then(Json::from_form));
    Option<ExitStatus> => LastExit, LastExit::of, |exit| Some(exit.status());
}

fn optional<T: Json>(value: &Option<T>) -> Option<T::Form> {
    value.as_ref().map(T::to_form)
}

/// RFC 3339. A file's time can be anything, so it is clamped to the years that this can show.
fn timestamp(time: &SystemTime) -> String {
    let latest = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(*time.clamp(&UNIX_EPOCH, &latest)).to_string()
}

/// How a background process last ended. While it runs, all is null or false.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct LastExit {
    exit_code: Option<i32>,
    signal: Option<i32>,
    oom_killed: bool,
    disk_killed: bool,
}

impl LastExit {
    fn of(status: &Option<ExitStatus>) -> Self {
        let ExitStatus { code, signal, oom_killed, disk_killed, .. } = status.unwrap_or_default();
        Self { exit_code: code, signal, oom_killed, disk_killed }
    }

    fn status(self) -> Option<ExitStatus> {
        let Self { exit_code: code, signal, oom_killed, disk_killed } = self;
        let status = ExitStatus { code, signal, oom_killed, disk_killed, ..Default::default() };
        (status != ExitStatus::default()).then_some(status)
    }
}

/// An error's stable code, and its message.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Failure {
    pub code: String,
    pub detail: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { code: error.code().into(), detail: error.to_string() }
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Failure::from(self).serialize(to)
    }
}

/// A scope and its tenant, in a report that covers every tenant.
#[derive(Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Owner {
    tenant: Option<String>,
    scope: Option<String>,
}

impl Owner {
    fn of(scope: &(impl Clone + Into<Option<Scope>>)) -> Self {
        let scope: Option<Scope> = scope.clone().into();
        Self { tenant: scope.as_ref().map(|scope| scope.tenant().into()), scope: scope.to_form() }
    }

    pub fn one<S: Serializer>(
        scope: &(impl Clone + Into<Option<Scope>>),
        to: S,
    ) -> Result<S::Ok, S::Error> {
        Self::of(scope).serialize(to)
    }

    pub fn each<S: Serializer>(scopes: &[Scope], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(scopes.iter().map(Self::of))
    }
}
