//! Checks that every import follows the order of layers in docs/architecture.md.

use std::path::Path;

use regex::Regex;

/// Each line may import only from itself and from the lines before it.
const LAYERS: [&[&str]; 13] = [
    &["model"],
    &["settings", "support"],
    &["store"],
    &["guest"],
    &["engine"],
    &["network"],
    &["scope"],
    &["instance"],
    &["api"],
    &["server"],
    &["web"],
    &["cli"],
    &["simulation", "layers"],
];

/// Further rules: the files under a path, what they may not name, and the exception to that path.
const FORBIDDEN: [(&str, &str, Option<&str>); 8] = [
    ("", r"\bbollard\b", Some("engine/docker")),
    ("", r"\b(kube|k8s_openapi)::", Some("engine/kubernetes")),
    ("", r"\bsqlx::", Some("store/catalog")),
    ("", r"\bactix_(web|ws)\b", Some("(server|web|cli)/")),
    ("(network|scope|api|server|web|cli)/", r"engine::(docker|simulated)", None),
    ("store/(snapshot|archive)", r"\b(catalog|records)::", None),
    ("server/sessions", r"(server|super::super)::(rest|mcp|e2b)", None),
    ("", r"super::super::super", None),
];

fn rank(module: &str) -> Option<usize> {
    LAYERS.iter().position(|line| line.contains(&module))
}

/// What is wrong with the imports of the file at `path`, which is relative to `src`.
fn violations(path: &str, source: &str) -> Vec<String> {
    let matches = |pattern: &str, text: &str| Regex::new(pattern).unwrap().is_match(text);
    let code: Vec<&str> = source.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.join("\n");
    let module = path.split(['/', '.']).next().unwrap();
    let Some(own) = rank(module) else { return vec![format!("{path} is in no layer")] };

    // From a layer's own top, `super` is the crate's root too.
    let depth = path.trim_end_matches("/mod.rs").matches('/').count() + 1;
    let unindented = format!(r"(?m)^(?:pub\S* )?use (?:super::){{{depth}}}");
    let roots = Regex::new(&format!(r"(?:\bcrate::|{unindented})(\w+|\{{)")).unwrap();
    let mut found = Vec::new();
    for name in roots.captures_iter(&code).map(|captures| captures[1].to_owned()) {
        match rank(&name) {
            None => found.push(format!("{path} imports `{name}` through lib.rs")),
            Some(theirs) if theirs > own => found.push(format!("{path} imports from `{name}`")),
            Some(_) => {}
        }
    }
    for (under, pattern, exception) in FORBIDDEN {
        let is_under = |prefix| matches(&format!("^{prefix}"), path);
        if is_under(under) && !exception.is_some_and(is_under) && matches(pattern, &code) {
            found.push(format!("{path} may not name {pattern}"));
        }
    }
    found
}

fn check_folder(root: &Path, folder: &Path, found: &mut Vec<String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let relative = path.strip_prefix(root).unwrap().to_str().unwrap();
        if path.is_dir() {
            check_folder(root, &path, found);
        } else if relative.ends_with(".rs")
            && !["lib.rs", "main.rs", "layers.rs"].contains(&relative)
        {
            let source = std::fs::read_to_string(&path).unwrap();
            found.extend(violations(relative, &source));
            if !source.starts_with("//! ") {
                found.push(format!("{relative} does not open with what it is for"));
            }
        }
    }
}

#[test]
fn every_import_follows_the_layers() {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    check_folder(&root, &root, &mut found);
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn each_way_of_importing_against_them_is_found() {
    for (path, source) in [
        ("store/mod.rs", "use crate::scope::Core;"),
        ("store/mod.rs", "use super::scope::Core;"),
        ("store/a.rs", "use super::super::scope::Core;"),
        ("store/a.rs", "fn f() { crate::engine::connect() }"),
        ("scope/a.rs", "use crate::Error;"),
        ("scope/a.rs", "use crate::{model, api};"),
        ("scope/a.rs", "use crate::engine::docker::Docker;"),
        ("engine/mod.rs", "use bollard::Docker;"),
        ("store/snapshot/a.rs", "use crate::store::catalog::Catalog;"),
        ("new.rs", ""),
    ] {
        assert_eq!(violations(path, source).len(), 1, "{path}: {source}");
    }
    assert!(violations("scope/a.rs", "use super::Core;\nuse crate::model::Error;").is_empty());
}
