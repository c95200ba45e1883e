//! Reads environment variables. An empty one counts as unset, as shells and compose files expect.

pub fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

#[cfg(any(feature = "postgres", feature = "s3"))]
pub fn text_variable(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_string_lossy().into_owned())
}
