//! Files' owners, links and extended attributes, and what the sandbox uses of its machine.

use std::collections::BTreeMap;
use std::path::Path;

use holdover_guest::protocol::{self, FileRequest, Output, Reply, Request};

use super::Sandbox;
use crate::guest::Incoming;
use crate::model::{Error, FileDetails, Resources, Result, bytes_of};

/// Of the paths and attributes that one call gathers.
const MAX_DESCRIBED_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 256;
/// What ext4 has room for.
const MAX_ATTRIBUTE_BYTES: usize = 4000;

impl Sandbox {
    /// Describes a path in full, without following a final symlink. With a `depth` above 0, it
    /// describes instead what is in that folder, down to that many levels, in order of path.
    pub async fn describe(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<FileDetails>> {
        let request = FileRequest::Describe { path: bytes_of(path)?, depth };
        self.call(async {
            let (mut call, mut all, mut bytes) = (self.client.file(request).await?, Vec::new(), 0);
            while let Incoming::Output(output) = call.next().await? {
                let Output::Details { files } = output else { return Err(Error::unexpected_answer()) };
                bytes += files.iter().map(|file| file.weight() + BYTES_PER_ENTRY).sum::<usize>();
                if bytes > MAX_DESCRIBED_BYTES {
                    return Err(Error::InvalidRequest(
                        "the description has over 64 MiB; ask for fewer levels, or a smaller folder".into(),
                    ));
                }
                all.extend(files.into_iter().map(FileDetails::from));
            }
            Ok(all)
        })
        .await
    }

    /// The same sandbox, whose writes also give their files these extended attributes, each named
    /// `user.`, `prefix` and its key. A file's others under that prefix are removed.
    pub fn with_attributes(&self, prefix: &str, values: BTreeMap<String, String>) -> Result<Self> {
        let size = |(key, value): (&String, &String)| prefix.len() + key.len() + value.len() + 32;
        let is_name = |key: &String| {
            !key.is_empty() && !key.contains('\0') && prefix.len() + key.len() <= 250
        };
        if values.iter().map(size).sum::<usize>() > MAX_ATTRIBUTE_BYTES
            || !values.keys().all(is_name)
        {
            return Err(Error::InvalidRequest(format!(
                "a file's attributes have names of 1 to 250 bytes, and under {MAX_ATTRIBUTE_BYTES} bytes in all"
            )));
        }
        let attributes =
            protocol::Attributes { prefix: prefix.into(), values: values.into_iter().collect() };
        Ok(Self { client: self.client.with_attributes(attributes), ..self.clone() })
    }

    /// What the sandbox uses now.
    pub async fn resources(&self) -> Result<Resources> {
        match self.call(async { self.client.open(Request::Measure).await?.reply().await }).await? {
            Reply::Used { used: protocol::Used { cpus, cpu_ms, memory, cache, disk } } => {
                Ok(Resources {
                    cpus,
                    cpu_ms,
                    memory_bytes: memory,
                    cache_bytes: cache,
                    disk_bytes: disk,
                })
            }
            _ => Err(Error::unexpected_answer()),
        }
    }
}
