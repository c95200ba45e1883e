//! Loads settings from the defaults, a file and the environment, each overriding the one before.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use config::{Config, ConfigError, File, FileFormat, Map, Source, Value, ValueKind};

use super::{Secret, Settings};
use crate::model::{Cause, Error, Result, printable};
use crate::support::environment::variable;

const DEFAULTS: &str = include_str!("../../config/default.toml");
const PREFIX: &str = "HOLDOVER_";

/// The top-level keys that the defaults leave unset.
const OPTIONAL: [&str; 7] =
    ["replica", "advertise_url", "data_dir", "catalog_url", "store_url", "docker_host", "token"];

const MAX_FILE_BYTES: u64 = 16 << 20;

impl Default for Settings {
    /// The built-in defaults, with nothing from a file or the environment.
    fn default() -> Self {
        Self::from_toml("").expect("the built-in defaults are valid")
    }
}

impl Settings {
    /// The defaults, overridden by the file that `HOLDOVER_CONFIG` names, if any, and then by the
    /// environment.
    pub fn load() -> Result<Self> {
        Self::layered(variable("HOLDOVER_CONFIG").as_deref().map(Path::new), std::env::vars_os())
    }

    /// The defaults, overridden by a TOML file and then by the environment.
    pub fn load_from(file: impl AsRef<Path>) -> Result<Self> {
        Self::layered(Some(file.as_ref()), std::env::vars_os())
    }

    /// The defaults, overridden by TOML text. The environment is not read.
    pub fn from_toml(text: &str) -> Result<Self> {
        build(text, Vec::new()).map_err(|error| explain(error, None))
    }

    pub(super) fn layered(
        file: Option<&Path>,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        let text = file.map(read).transpose()?.unwrap_or_default();
        let overrides = overrides(variables)?;
        let data_dir_is_the_files = !overrides.iter().any(|(key, _)| key == "data_dir");
        let mut settings = build(&text, overrides).map_err(|error| explain(error, file))?;

        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        settings.data_dir =
            anchor(&settings.data_dir, if data_dir_is_the_files { folder } else { Path::new("") });
        for template in settings.templates.values_mut().chain([&mut settings.sandbox]) {
            let copied =
                template.seed.iter_mut().chain(&mut template.sync).map(|copied| &mut copied.from);
            for path in copied.chain(template.mounts.iter_mut().map(|mount| &mut mount.from)) {
                *path = anchor(path, folder);
            }
        }
        settings.validate().map(|()| settings)
    }
}

fn read(file: &Path) -> Result<String> {
    let unreadable = |cause: Cause| {
        Error::Settings(
            cause.reworded(|why| format!("cannot read the settings file {file:?}: {why}")),
        )
    };
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(Cause::of(error)))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(unreadable("it is larger than 16 MiB".into()));
    }
    String::from_utf8(bytes).map_err(|_| unreadable("it is not UTF-8; save it as UTF-8".into()))
}

/// Expands `~`, and makes a relative path absolute from `folder`.
fn anchor(path: &Path, folder: &Path) -> PathBuf {
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ if path.as_os_str().is_empty() => PathBuf::new(),
        _ => std::path::absolute(folder.join(path)).unwrap_or_else(|_| folder.join(path)),
    }
}

/// The settings in the environment, as dotted keys.
fn overrides(
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<Vec<(String, String)>> {
    let defaults = File::from_str(DEFAULTS, FileFormat::Toml)
        .collect()
        .map_err(|error| explain(error, None))?;
    let known: Vec<&str> = defaults.keys().map(String::as_str).chain(OPTIONAL).collect();
    let mut overrides = Vec::new();
    for (variable, value) in variables {
        let Some(name) = variable.to_str().and_then(|variable| variable.strip_prefix(PREFIX))
        else {
            continue;
        };
        let shown = printable(name);
        let mut key: Vec<String> = name.split("__").map(str::to_lowercase).collect();
        if !known.contains(&key[0].as_str()) {
            // Kubernetes and others use the prefix too, so only a likely typo is an error.
            let near = |known: &&&str| {
                strsim::levenshtein(known, &key[0]) <= 2
                    || (**known == "sandbox" && key[0].starts_with("sandbox_"))
            };
            let meant = match known.iter().find(near) {
                None => continue,
                Some(&"sandbox") => "SANDBOX__KEY, with two underscores".into(),
                Some(meant) => meant.to_uppercase(),
            };
            let text = format!("{PREFIX}{shown} is not a setting; did you mean {PREFIX}{meant}?");
            return Err(Error::settings(text));
        }
        if let ([.., table, last], Some((_, original))) =
            (key.as_mut_slice(), name.rsplit_once("__"))
            && table == "env"
        {
            original.clone_into(last);
        }
        let value = value
            .into_string()
            .map_err(|_| Error::settings(format!("{PREFIX}{shown} is not UTF-8")))?;
        // An empty variable is how shells and compose files leave one unset.
        if !value.trim().is_empty() {
            overrides.push((key.join("."), value.trim().to_owned()));
        }
    }
    Ok(overrides)
}

#[derive(serde::Deserialize)]
struct DefaultTemplate {
    #[serde(rename = "sandbox")]
    _template: super::Template,
}

fn build(text: &str, overrides: Vec<(String, String)>) -> Result<Settings, ConfigError> {
    let mut builder = Config::builder()
        .add_source(File::from_str(DEFAULTS, FileFormat::Toml))
        .add_source(File::from_str(text.trim_start_matches('\u{feff}'), FileFormat::Toml));
    for (key, value) in overrides {
        builder = builder.set_override(key, value)?;
    }
    let mut config = builder.build()?;
    // Checked alone first, so that its mistakes are not blamed on a template that inherits them.
    config.clone().try_deserialize::<DefaultTemplate>()?;
    let sandbox = config.get_table("sandbox")?;
    if let ValueKind::Table(root) = &mut config.cache.kind
        && let Some(Value { kind: ValueKind::Table(templates), .. }) = root.get_mut("templates")
    {
        templates.values_mut().for_each(|template| inherit(template, &sandbox));
    }
    let mut settings: Settings = config.try_deserialize()?;
    settings.token = settings.token.map(|token| Secret::new(token.expose().trim()));
    Ok(settings)
}

fn inherit(value: &mut Value, parent: &Map<String, Value>) {
    let ValueKind::Table(table) = &mut value.kind else { return };
    for (key, inherited) in parent {
        match (table.get_mut(key), &inherited.kind) {
            (Some(own), ValueKind::Table(keys)) if key == "env" || key == "pod" => {
                inherit(own, keys)
            }
            (Some(_), _) => {}
            (None, _) => drop(table.insert(key.clone(), inherited.clone())),
        }
    }
}

fn explain(error: ConfigError, file: Option<&Path>) -> Error {
    let text = error.to_string();
    let cause = if let ConfigError::FileParse { .. } = error {
        // The parser quotes the bad line, which may hold a token. Keep only the words around it.
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        let (place, why) =
            (lines.next().unwrap_or_default(), lines.next_back().unwrap_or_default());
        Cause::from(format!("{place}: {why}"))
    } else if let Some((_, rest)) =
        text.split_once("invalid type: string ").or(text.split_once("invalid type: integer "))
        && let Some((_, expected)) = rest.rsplit_once(", expected ")
        && ["token", "credentials", "env", "_url"].iter().any(|secret| expected.contains(secret))
    {
        // The value that was in the wrong place may be a secret.
        Cause::from(format!("a value has the wrong type: expected {expected}"))
    } else if let Some((unknown, rest)) = text.split_once(", expected one of ") {
        let (known, place) = rest
            .split_once(" for key ")
            .map_or((rest, String::new()), |(known, key)| (known, format!(" in {key}")));
        let name = unknown.split('`').nth(1).unwrap_or_default();
        let nearest = known
            .split('`')
            .skip(1)
            .step_by(2)
            .min_by_key(|known| strsim::levenshtein(known, name));
        let hint = match nearest.filter(|nearest| strsim::levenshtein(nearest, name) <= 3) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => "config/default.toml lists the keys".to_owned(),
        };
        let unknown = unknown.replace("unknown field", "unknown key");
        Cause::new(format!("{unknown}{place}; {hint}"), error)
    } else {
        Cause::new(text, error)
    };
    let source = file.map_or(String::new(), |file| format!(" in {file:?} or the environment"));
    Error::Settings(cause.reworded(|why| format!("bad settings{source}: {}", printable(why))))
}
