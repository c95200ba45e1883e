//! Tests against a real Docker engine, in one binary so that it is linked once.

mod chaos;
mod cleanup;
mod cli;
mod commands;
mod damage;
mod documented;
mod embedding;
mod failures;
mod files;
mod filesystem;
mod history;
mod http;
mod http_refusals;
mod network;
mod own_container;
mod recovery;
mod services;
mod shutdown;
mod soak;
mod support;
mod templates;
mod terminals;
mod tools;
mod turns;
