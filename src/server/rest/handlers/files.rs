//! The file calls of a lease or a hold.

use actix_web::body::SizedStream;
use actix_web::web;
use futures_util::StreamExt;

use super::{download, no_content, ok};
use crate::api::{FileEventKind, Sandbox, Search};
use crate::model::WriteOptions;
use crate::server::rest::extract::upload;
use crate::server::rest::{sse, wire};
use crate::server::sessions::{Answer, Request, invalid, parse_json};

fn changing(request: &Request, ephemeral: bool) -> Answer<Sandbox> {
    request.sandbox().map(|sandbox| if ephemeral { sandbox.ephemeral() } else { sandbox })
}

fn acting_as(sandbox: Sandbox, user: Option<String>) -> Sandbox {
    user.map(|user| sandbox.as_user(user)).unwrap_or(sandbox)
}

pub async fn read(request: Request) -> Answer {
    let wire::ReadQuery { path, offset, length, user } = request.query()?;
    let file = acting_as(request.sandbox()?, user).open_range(path, offset, length).await?;
    Ok(download("application/octet-stream").body(SizedStream::new(file.len(), file)))
}

pub async fn write(request: Request, payload: web::Payload) -> Answer {
    let wire::WriteQuery { path, append, mode, attributes, user, ephemeral } = request.query()?;
    let mut options =
        if append { WriteOptions::default().append() } else { WriteOptions::default() };
    if let Some(mode) = mode {
        let bits = u32::from_str_radix(&mode, 8).ok();
        let bits = bits.filter(|_| mode.len() <= 4 && !mode.starts_with('+'));
        let bad = || invalid("`mode` is up to four octal digits, such as 755");
        options = options.mode(bits.ok_or_else(bad)?);
    }
    let mut sandbox = acting_as(changing(&request, ephemeral)?, user);
    if let Some(attributes) = attributes {
        sandbox = sandbox.with_attributes("", parse_json(attributes.as_bytes())?)?;
    }
    no_content(sandbox.write_stream(path, upload(payload), options).await)
}

pub async fn remove(request: Request) -> Answer {
    let wire::RemoveQuery { path, recursive, ephemeral } = request.query()?;
    let sandbox = changing(&request, ephemeral)?;
    no_content(if recursive { sandbox.remove_all(path).await } else { sandbox.remove(path).await })
}

pub async fn stat(request: Request) -> Answer {
    let wire::PathQuery { path } = request.query()?;
    ok(request.sandbox()?.stat(path).await?)
}

pub async fn describe(request: Request) -> Answer {
    let wire::DescribeQuery { path, depth } = request.query()?;
    ok(request.sandbox()?.describe(path, depth.unwrap_or(0).into()).await?)
}

pub async fn list(request: Request) -> Answer {
    let wire::FolderQuery { path } = request.query()?;
    ok(request.sandbox()?.list(path).await?)
}

pub async fn mkdir(request: Request) -> Answer {
    let wire::ChangeFolderQuery { path, ephemeral } = request.query()?;
    no_content(changing(&request, ephemeral)?.mkdir(path).await)
}

pub async fn rename(request: Request, payload: web::Payload) -> Answer {
    let wire::RenameRequest { from, to, ephemeral } = request.json(payload).await?;
    no_content(changing(&request, ephemeral == Some(true))?.rename(from, to).await)
}

pub async fn get_tar(request: Request) -> Answer {
    let wire::TarQuery { path, skip_unreadable } = request.query()?;
    let sandbox = request.sandbox()?;
    let tar = match skip_unreadable {
        true => sandbox.get_readable_tar(path).await?,
        false => sandbox.get_tar(path).await?,
    };
    Ok(download("application/x-tar").streaming(tar))
}

pub async fn put_tar(request: Request, payload: web::Payload) -> Answer {
    let wire::ChangeFolderQuery { path, ephemeral } = request.query()?;
    no_content(changing(&request, ephemeral)?.put_tar(path, upload(payload)).await)
}

pub async fn lines(request: Request) -> Answer {
    let wire::LinesQuery { path, first, count } = request.query()?;
    ok(request.sandbox()?.read_lines(path, first.unwrap_or(1), count.unwrap_or(2000)).await?)
}

pub async fn edit(request: Request, payload: web::Payload) -> Answer {
    let wire::EditRequest { path, old, new, ephemeral } = request.json(payload).await?;
    no_content(changing(&request, ephemeral == Some(true))?.edit(path, old, new).await)
}

pub async fn glob(request: Request) -> Answer {
    let wire::GlobQuery { pattern, limit } = request.query()?;
    let found = request.sandbox()?.glob(&pattern, limit.unwrap_or(1000)).await?;
    let paths = found.items.iter().map(|path| path.to_string_lossy().into_owned()).collect();
    ok(wire::Paths { paths, truncated: found.truncated })
}

pub async fn search(request: Request, payload: web::Payload) -> Answer {
    let wire::SearchRequest { pattern, literal, ignore_case, path, glob, limit } =
        request.json(payload).await?;
    let search =
        if literal == Some(true) { Search::literal(&pattern) } else { Search::regex(pattern) };
    let search = search.path(path.unwrap_or_default()).ignore_case(ignore_case == Some(true));
    let search = limit.into_iter().fold(glob.into_iter().fold(search, Search::glob), Search::limit);
    let found = request.sandbox()?.search(search).await?;
    ok(wire::Matches { matches: found.items, truncated: found.truncated })
}

pub async fn watch(request: Request) -> Answer {
    let wire::WatchQuery { path, recursive } = request.query()?;
    let watch = request.sandbox()?.watch(path);
    let events = if recursive == Some(false) { watch.shallow() } else { watch }.await?;
    Ok(sse::respond(events.map(|event| match event {
        Ok(event) if event.kind == FileEventKind::Overflow => sse::event("overflow", &event),
        event => sse::event_or_failure("change", event),
    })))
}
