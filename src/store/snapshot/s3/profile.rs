//! Reads a profile from `~/.aws/config` and `~/.aws/credentials`, as AWS's own tools do.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::model::{Cause, Error, Result};
use crate::support::environment::text_variable;

type Section = HashMap<String, String>;

pub struct Profile {
    pub name: String,
    values: Section,
}

impl Profile {
    /// The one that `AWS_PROFILE` names, which must exist, or else `default`, which may be empty.
    pub fn current() -> Result<Self> {
        let chosen = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]
            .into_iter()
            .find_map(|source| Some((source, text_variable(source)?)));
        let name = chosen.as_ref().map_or("default", |(_, name)| name).to_owned();
        let mut config = read("AWS_CONFIG_FILE", "config")?;
        let mut credentials = read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        // The later ones win.
        let sections = [
            config.remove("default").filter(|_| name == "default"),
            config.remove(&format!("profile {name}")),
            credentials.remove(&name),
        ];
        if let Some((source, _)) = chosen
            && sections.iter().all(Option::is_none)
        {
            return Err(Error::settings(format!(
                "{source} names the profile {name:?}, which is in neither ~/.aws/config nor ~/.aws/credentials; add it, or unset {source}"
            )));
        }
        let mut values: Section = sections.into_iter().flatten().flatten().collect();
        if let Some(services) = values.get("services") {
            let mut section = config.remove(&format!("services {services}")).ok_or_else(|| {
                Error::settings(format!(
                    "the AWS profile {name:?} names the services {services:?}, which ~/.aws/config lacks"
                ))
            })?;
            values
                .extend(section.remove("s3.endpoint_url").map(|url| ("endpoint_url".into(), url)));
        }
        Ok(Self { name, values })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }
}

/// The sections of the file that the variable names, or of the one in `~/.aws`. It may be absent.
fn read(source: &str, default: &str) -> Result<HashMap<String, Section>> {
    let path = text_variable(source).unwrap_or_else(|| format!("~/.aws/{default}"));
    let Some(path) = expand_home(&path).filter(|path| path.is_file()) else {
        return Ok(HashMap::new());
    };
    let unusable = |cause: Cause| {
        Error::Settings(cause.reworded(|why| format!("cannot use the AWS file {path:?}: {why}")))
    };
    let text = std::fs::read(&path).map_err(|error| unusable(Cause::of(error)))?;
    // The line is not quoted, since it may hold a key.
    parse(&String::from_utf8_lossy(&text)).map_err(|line| {
        unusable(format!("line {line} is neither `[section]` nor `key = value`").into())
    })
}

pub fn expand_home(path: &str) -> Option<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Some(dirs::home_dir()?.join(rest)),
        None => Some(path.into()),
    }
}

/// AWS's dialect of INI, in which what is indented under `s3 =` belongs to it: `s3.endpoint_url`.
/// Fails with the number of a line.
fn parse(text: &str) -> Result<HashMap<String, Section>, usize> {
    let mut sections: HashMap<String, Section> = HashMap::new();
    let mut section = None;
    let mut parent: Option<(usize, String)> = None;
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1_usize..) {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        } else if let Some(header) = line.strip_prefix('[') {
            let words = header.split_once(']').ok_or(number)?.0.split_whitespace();
            let name = words.collect::<Vec<_>>().join(" ").replace(['"', '\''], "");
            (section, parent) = (Some(sections.entry(name).or_default()), None);
            continue;
        }
        let (key, value) = line.split_once(['=', ':']).ok_or(number)?;
        let (key, value) = (key.trim().to_lowercase(), value.trim().to_owned());
        let section = section.as_mut().ok_or(number)?;
        parent = parent.filter(|(outer, _)| indent > *outer);
        match &parent {
            Some((_, outer)) => drop(section.insert(format!("{outer}.{key}"), value)),
            None if value.is_empty() => parent = Some((indent, key)),
            None => drop(section.insert(key, value)),
        }
    }
    Ok(sections)
}
