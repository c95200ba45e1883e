//! A small image made from the host's own shell and core tools, for a machine with no registry.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;
use tar::EntryType;

use super::DockerEngine;
use crate::model::{Error, Result};

const TOOLS: &str = "sh bash awk base64 basename cat chgrp chmod chown cmp comm cp cut date dd df diff dirname du \
    echo env expr false find grep gzip head hostname id kill ln ls md5sum mkdir mkfifo mktemp mv nl nohup nproc od paste pgrep \
    pkill printenv printf ps pwd readlink realpath rm rmdir sed seq setsid sha1sum sha256sum sleep sort stat stty sync tac tail \
    tar tee test timeout touch tr true truncate tty uname uniq wc whoami xargs yes";

const SEARCHED: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

const FILES: [(&str, &str); 2] = [
    ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"),
    ("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
];

impl DockerEngine {
    /// Gives the image's name, which follows from its content.
    pub(super) async fn build_starter(&self) -> Result<String> {
        let archive = tokio::task::spawn_blocking(assemble).await?.map_err(|error| {
            Error::Image(format!("the default image cannot be pulled, and making one from this host's tools failed ({error}); set `sandbox.image` to an image that the engine has"))
        })?;
        let (repository, tag) =
            ("holdover-starter", blake3::hash(&archive).to_hex()[..16].to_owned());
        let name = format!("{repository}:{tag}");
        if self.find(&name).await?.is_none() {
            let options = CreateImageOptions {
                from_src: Some("-".into()),
                repo: Some(repository.into()),
                tag: Some(tag),
                ..Default::default()
            };
            let import = self.docker().await?.create_image(
                Some(options),
                Some(bollard::body_full(archive.into())),
                None,
            );
            self.ask("importing the starter image", import.try_for_each(async |_| Ok(()))).await?;
        }
        Ok(name)
    }
}

fn assemble() -> io::Result<Vec<u8>> {
    let locate = |tool: &str| {
        SEARCHED.iter().map(|folder| Path::new(folder).join(tool)).find(|path| path.is_file())
    };
    locate("sh").ok_or_else(|| io::Error::other("it has no /bin/sh"))?;
    let tools: Vec<(&str, PathBuf)> =
        TOOLS.split_whitespace().filter_map(|tool| Some((tool, locate(tool)?))).collect();

    let mut archive = tar::Builder::new(Vec::new());
    for (folder, mode) in [
        ("etc", 0o755),
        ("root", 0o700),
        ("tmp", 0o1777),
        ("usr", 0o755),
        ("usr/bin", 0o755),
        ("var", 0o755),
        ("var/tmp", 0o1777),
    ] {
        archive.append_data(&mut header(EntryType::Directory, mode, 0), folder, io::empty())?;
    }
    archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), "bin", "usr/bin")?;
    for (path, text) in FILES {
        archive.append_data(
            &mut header(EntryType::Regular, 0o644, text.len()),
            path,
            text.as_bytes(),
        )?;
    }
    // Many tools may be one program, as with busybox.
    let mut copied: Vec<(PathBuf, String)> = Vec::new();
    for (tool, path) in &tools {
        let (real, place) = (path.canonicalize()?, format!("usr/bin/{tool}"));
        match copied.iter().find(|(other, _)| *other == real) {
            Some((_, first)) => {
                archive.append_link(&mut header(EntryType::Link, 0o755, 0), &place, first)?
            }
            None => {
                copy(&mut archive, path, Path::new(&place))?;
                copied.push((real, place));
            }
        }
    }
    for library in libraries(tools.iter().map(|(_, path)| path))? {
        copy(&mut archive, &library, library.strip_prefix("/").unwrap_or(&library))?;
    }
    archive.into_inner()
}

fn copy(archive: &mut tar::Builder<Vec<u8>>, from: &Path, to: &Path) -> io::Result<()> {
    let content = std::fs::read(from)?;
    archive.append_data(
        &mut header(EntryType::Regular, 0o755, content.len()),
        to,
        content.as_slice(),
    )
}

fn header(kind: EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header
}

fn libraries<'a>(programs: impl Iterator<Item = &'a PathBuf>) -> io::Result<BTreeSet<PathBuf>> {
    let mut libraries = BTreeSet::new();
    for program in programs {
        // It fails for a script or a static program, neither of which needs a library.
        let listing = Command::new("ldd")
            .arg(program)
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("LD_PRELOAD")
            .output()?;
        let words = String::from_utf8_lossy(&listing.stdout).into_owned();
        libraries.extend(
            words
                .split_whitespace()
                .filter(|word| word.starts_with('/'))
                .map(PathBuf::from)
                .filter(|path| path.is_file()),
        );
    }
    Ok(libraries)
}
