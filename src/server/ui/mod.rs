//! The page at `/ui/`. It is only files: all that it shows comes from the public API, with its user's token.

use actix_web::dev::HttpServiceFactory;
use actix_web::http::header;
use actix_web::{HttpResponse, web};

/// Trusted Types make the browser refuse to turn any text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("files/", $name)))),*] };
}

const FILES: [(&str, &str); 13] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "app.js",
    "dom.js",
    "files.js",
    "history.js",
    "overview.js",
    "scopes.js",
    "screen.js",
    "terminal.js",
    "views.js"
];

pub fn service() -> impl HttpServiceFactory {
    let to_folder = async || {
        HttpResponse::TemporaryRedirect().insert_header((header::LOCATION, "ui/")).finish()
    };
    (web::resource("/ui").get(to_folder), web::resource("/ui/{name:[^/]*}").get(file))
}

async fn file(name: web::Path<String>) -> HttpResponse {
    let name = if name.is_empty() { "index.html" } else { &name };
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return HttpResponse::NotFound().finish();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript",
    };
    HttpResponse::Ok()
        .content_type(format!("{kind}; charset=utf-8"))
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(*text)
}
