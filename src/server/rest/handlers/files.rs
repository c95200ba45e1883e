use actix_web::body::SizedStream;
use actix_web::web;

use super::{download, no_content, ok};
use crate::api::{Sandbox, Search};
use crate::model::WriteOptions;
use crate::server::rest::extract::{Answer, Caller, invalid, upload};
use crate::server::rest::wire;

fn changing(caller: &Caller, ephemeral: bool) -> Answer<Sandbox> {
    caller.sandbox().map(|sandbox| if ephemeral { sandbox.ephemeral() } else { sandbox })
}

pub async fn read(caller: Caller) -> Answer {
    let wire::ReadQuery { path, offset, length } = caller.query()?;
    let file = caller.sandbox()?.open_range(path, offset, length).await?;
    Ok(download("application/octet-stream").body(SizedStream::new(file.len(), file)))
}

pub async fn write(caller: Caller, payload: web::Payload) -> Answer {
    let wire::WriteQuery { path, append, mode, ephemeral } = caller.query()?;
    let mut options =
        if append { WriteOptions::default().append() } else { WriteOptions::default() };
    if let Some(mode) = mode {
        let bits = u32::from_str_radix(&mode, 8)
            .ok()
            .filter(|_| mode.len() <= 4 && !mode.starts_with('+'));
        options = options
            .mode(bits.ok_or_else(|| invalid("`mode` is up to four octal digits, such as 755"))?);
    }
    no_content(changing(&caller, ephemeral)?.write_stream(path, upload(payload), options).await)
}

pub async fn remove(caller: Caller) -> Answer {
    let wire::RemoveQuery { path, recursive, ephemeral } = caller.query()?;
    let sandbox = changing(&caller, ephemeral)?;
    no_content(if recursive { sandbox.remove_all(path).await } else { sandbox.remove(path).await })
}

pub async fn stat(caller: Caller) -> Answer {
    let wire::PathQuery { path } = caller.query()?;
    ok(caller.sandbox()?.stat(path).await?)
}

pub async fn list(caller: Caller) -> Answer {
    let wire::FolderQuery { path } = caller.query()?;
    ok(caller.sandbox()?.list(path).await?)
}

pub async fn mkdir(caller: Caller) -> Answer {
    let wire::ChangeFolderQuery { path, ephemeral } = caller.query()?;
    no_content(changing(&caller, ephemeral)?.mkdir(path).await)
}

pub async fn rename(caller: Caller, payload: web::Payload) -> Answer {
    let wire::RenameRequest { from, to, ephemeral } = caller.json(payload).await?;
    no_content(changing(&caller, ephemeral == Some(true))?.rename(from, to).await)
}

pub async fn get_tar(caller: Caller) -> Answer {
    let wire::TarQuery { path, skip_unreadable } = caller.query()?;
    let sandbox = caller.sandbox()?;
    let tar = match skip_unreadable {
        true => sandbox.get_readable_tar(path).await?,
        false => sandbox.get_tar(path).await?,
    };
    Ok(download("application/x-tar").streaming(tar))
}

pub async fn put_tar(caller: Caller, payload: web::Payload) -> Answer {
    let wire::ChangeFolderQuery { path, ephemeral } = caller.query()?;
    no_content(changing(&caller, ephemeral)?.put_tar(path, upload(payload)).await)
}

pub async fn lines(caller: Caller) -> Answer {
    let wire::LinesQuery { path, first, count } = caller.query()?;
    ok(caller.sandbox()?.read_lines(path, first.unwrap_or(1), count.unwrap_or(2000)).await?)
}

pub async fn edit(caller: Caller, payload: web::Payload) -> Answer {
    let wire::EditRequest { path, old, new, ephemeral } = caller.json(payload).await?;
    no_content(changing(&caller, ephemeral == Some(true))?.edit(path, old, new).await)
}

pub async fn glob(caller: Caller) -> Answer {
    let wire::GlobQuery { pattern, limit } = caller.query()?;
    let found = caller.sandbox()?.glob(&pattern, limit.unwrap_or(1000)).await?;
    let paths = found.items.iter().map(|path| path.to_string_lossy().into_owned()).collect();
    ok(wire::Paths { paths, truncated: found.truncated })
}

pub async fn search(caller: Caller, payload: web::Payload) -> Answer {
    let wire::SearchRequest { pattern, literal, ignore_case, path, glob, limit } =
        caller.json(payload).await?;
    let search =
        if literal == Some(true) { Search::literal(&pattern) } else { Search::regex(pattern) };
    let search = search.path(path.unwrap_or_default()).ignore_case(ignore_case == Some(true));
    let search = limit.into_iter().fold(glob.into_iter().fold(search, Search::glob), Search::limit);
    let found = caller.sandbox()?.search(search).await?;
    ok(wire::Matches { matches: found.items, truncated: found.truncated })
}
