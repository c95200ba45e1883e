//! Tests of loading and checking settings.

use std::time::Duration;

use super::*;

fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("holdover.toml");
    std::fs::write(&path, file).unwrap();
    Settings::layered(
        Some(&path),
        variables.iter().map(|(name, value)| (name.into(), value.into())),
    )
}

#[track_caller]
fn assert_refused(file: &str, variables: &[(&str, &str)], names: &str) {
    let message = load(file, variables).unwrap_err().to_string();
    assert!(message.contains(names) && !message.contains('\n'), "{message}");
}

#[test]
fn the_environment_overrides_the_file_and_templates_inherit_from_both() {
    let file = "max_sandboxes = 3\n[sandbox]\nuser = 7\nenv = { A = '1' }\n[templates.Big]\nmemory = '8GiB'\nenv = { B = '2' }";
    let variables = [
        ("HOLDOVER_MAX_SANDBOXES", "9"),
        ("HOLDOVER_SANDBOX__MAX_DEFER", "0"),
        ("HOLDOVER_SANDBOX__ENV__Key", "007"),
        ("HOLDOVER_TOKEN", "007"),
    ];
    let settings = load(file, &variables).unwrap();
    let big = settings.template("Big").unwrap();
    assert_eq!(
        (settings.max_sandboxes, settings.sandbox.memory, big.memory),
        (9, 2 << 30, 8 << 30)
    );
    assert_eq!((big.max_defer, big.user.as_deref()), (Duration::ZERO, Some("7")));
    assert_eq!(
        big.env.iter().map(|(name, value)| (name.as_str(), value.expose())).collect::<Vec<_>>(),
        [("A", "1"), ("B", "2"), ("Key", "007")]
    );
    assert_eq!(settings.token.as_ref().unwrap().expose(), "007");
    assert!(!format!("{settings:?}").contains("007"));
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let settings =
        load("\u{feff}[sandbox] \r\n\tidle_timeout=\" 1m 30s \"\r\nmemory = \"1 GiB\"\r\n", &[])
            .unwrap();
    assert_eq!(
        (settings.sandbox.idle_timeout, settings.sandbox.memory),
        (Duration::from_secs(90), 1 << 30)
    );
    assert!(load(b"\xff\xfem\0", &[]).unwrap_err().to_string().contains("UTF-8"));
}

#[test]
fn relative_paths_start_at_the_file() {
    let settings =
        load("data_dir = 'data'\n[sandbox]\nseed = [{ from = 'data', to = '/workspace' }]", &[])
            .unwrap();
    assert!(settings.data_dir.starts_with(std::env::temp_dir()));
    assert_eq!(settings.sandbox.seed[0].from, settings.data_dir);
}

#[test]
fn a_mistake_is_named_on_one_line() {
    assert_refused("max_sandbox = 1", &[], "`max_sandbox`; did you mean `max_sandboxes`");
    assert_refused("[sandbox]\nimgae = 'x'", &[], "`imgae`");
    assert_refused("[templates.t]\nmemroy = '1GiB'", &[], "templates.t");
    assert_refused("[sandbox]\nmax_defer = 30", &[], "max_defer");
    assert_refused("[sandbox]\nmemory = 512", &[], "sandbox.memory");
    assert_refused("[sandbox]\nnetwork = 'host'", &[], "network");
    assert_refused("[sandbox]\nexclude = ['/']", &[], "sandbox.exclude");
    assert_refused("max_sandboxes = -1", &[], "max_sandboxes");
    assert_refused("[tenants.a]\ntoken = 't'\n[tenants.b]\ntoken = 't'", &[], "tenants.b.token");
    assert_refused("[tenants.a]\ntoken = 't'\ntemplates = ['gpu']", &[], "gpu");
    assert_refused("", &[("HOLDOVER_SANDBOX__MEMORY", "lots")], "memory");
    assert_refused("", &[("HOLDOVER_SANDBOX__COLOUR", "red")], "colour");
    assert_refused("", &[("HOLDOVER_SANDBOX_IMAGE", "x")], "two underscores");
    assert_refused("", &[("HOLDOVER_MAX_SANDBOX", "1")], "HOLDOVER_MAX_SANDBOXES");
}

#[test]
fn a_syntax_error_gives_its_line_but_does_not_quote_it() {
    let message = load("\ntoken = hunter2", &[]).unwrap_err().to_string();
    assert!(message.contains("line 2") && !message.contains("hunter2"), "{message}");
}

#[test]
fn other_programs_variables_are_left_alone() {
    let variables = [
        ("HOLDOVER_URL", "x"),
        ("HOLDOVER_PORT", "tcp://10.0.0.1:1"),
        ("HOLDOVER_SERVICE_HOST", "x"),
        ("HOLDOVER_SANDBOX__IMAGE", ""),
    ];
    assert_eq!(load("", &variables).unwrap().sandbox.image, None);
}

#[test]
fn an_error_leads_to_its_original_and_debug_shows_only_the_text() {
    let originals = |error: &dyn std::error::Error| {
        std::iter::successors(error.source(), |error| error.source())
            .skip(1)
            .map(|original| original.downcast_ref::<std::io::Error>().map(std::io::Error::kind))
            .collect::<Vec<_>>()
    };
    let folder = tempfile::tempdir().unwrap();
    let error = Settings::load_from(folder.path().join("missing.toml")).unwrap_err();
    assert_eq!(originals(&error), [Some(std::io::ErrorKind::NotFound)]);
    assert_eq!(format!("{error:?}"), format!("Settings({:?})", error.to_string()));

    // The parser's own error would quote the line.
    assert_eq!(originals(&Settings::from_toml("token = hunter2").unwrap_err()), []);
}

#[test]
fn a_setting_that_the_engine_cannot_apply_is_refused_by_name() {
    assert_refused("kubernetes.namespace = 'a'", &[], "`kubernetes.namespace` needs `engine");
    assert_refused("templates.big.pod.labels.a = 'b'", &[], "`templates.big.pod` needs `engine");
    if cfg!(not(feature = "kubernetes")) {
        return assert_refused("engine = 'kubernetes'", &[], "--features kubernetes");
    }
    assert_refused("engine = 'kubernetes'", &[], "`kubernetes.guest_image`");
    let pods = [("HOLDOVER_ENGINE", "kubernetes"), ("HOLDOVER_KUBERNETES__GUEST_IMAGE", "guest")];
    for (file, key) in [
        ("docker_host = 'unix:///s'", "`docker_host`"),
        ("kubernetes.namespace = 'a/../b'", "`kubernetes.namespace`"),
        ("sandbox.mounts = [{ from = '/a', to = '/a' }]", "`sandbox.mounts`"),
        ("sandbox.pod.memory_request = '1TiB'", "`sandbox.pod.memory_request`"),
        ("sandbox.cpus = 1\nsandbox.pod.cpu_request = 2", "`sandbox.pod.cpu_request`"),
        ("sandbox.pod.labels = { 'holdover.network' = 'open' }", "`sandbox.pod.labels`"),
        ("sandbox.pod.volume_claims = [{ claim = 'a', to = '/' }]", "`sandbox.pod.volume_claims`"),
    ] {
        assert_refused(file, &pods, key);
    }
    let secrets = [pods[0], pods[1], ("HOLDOVER_SANDBOX__POD__PULL_SECRETS", "a, b")];
    let settings = load("templates.gpu.pod.cpu_request = 2", &secrets).unwrap();
    assert_eq!(settings.templates["gpu"].pod.pull_secrets, ["a", "b"]);
}
