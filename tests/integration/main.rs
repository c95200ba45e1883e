//! Tests against a real Docker engine, in one binary so that it is linked once.

/// Runs each of these cases, which take an image, on Docker and on the fake.
macro_rules! on_both {
    ($($case:ident),* $(,)?) => {
        on_both!(on_docker, BUSYBOX; $($case),*);
        on_both!(on_the_fake, FAKE; $($case),*);
    };
    ($module:ident, $image:ident; $($case:ident),*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $case() {
                super::$case(crate::support::$image).await;
            }
        )*}
    };
}

mod access;
mod backups;
mod chaos;
mod children;
mod cleanup;
mod cli;
mod commands;
mod damage;
mod discards;
mod documented;
mod embedding;
mod engines;
mod examples;
mod failures;
mod fake;
mod fidelity;
mod files;
mod filesystem;
mod history;
mod holds;
mod http;
mod http_refusals;
mod machine;
mod mcp;
mod narrowing;
mod network;
mod outside;
mod own_container;
mod patches;
mod permissions;
mod recovery;
mod restarts;
mod services;
mod shares;
mod shutdown;
mod soak;
mod support;
mod templates;
mod terminals;
mod tools;
mod turns;
mod upgrades;
