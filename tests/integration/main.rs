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
mod cancelling;
mod chaos;
mod children;
mod cleanup;
mod cli;
mod commands;
mod credentials;
mod damage;
mod discards;
mod documented;
mod e2b;
mod embedding;
mod engines;
mod examples;
mod failures;
mod fake;
mod fidelity;
mod files;
mod filesystem;
mod forks;
mod history;
mod holds;
mod http;
mod http_refusals;
mod journal;
mod long_leases;
mod machine;
mod mcp;
mod narrowing;
mod network;
mod notebooks;
mod outside;
mod oversight;
mod own_container;
mod parking;
mod patches;
mod permissions;
mod previews;
mod recovery;
mod reloads;
mod restarts;
mod rollbacks;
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
mod watching;
