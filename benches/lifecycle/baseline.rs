//! The usual lifecycle, through Docker's own API.

use std::collections::HashMap;
use std::path::Path;

use bollard::Docker;
use bollard::exec::{CreateExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::{
    DownloadFromContainerOptions, RemoveContainerOptions, UploadToContainerOptions,
};
use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;

use crate::support::{DEBIAN, Rig};

pub struct Container {
    docker: Docker,
    id: String,
}

pub async fn connect() -> Docker {
    Docker::connect_with_defaults().unwrap().negotiate_version().await.unwrap()
}

impl Container {
    /// Its workspace is a volume, as Holdover's is. It carries the label of `rig`, which removes it
    /// if the run fails.
    pub async fn start(docker: &Docker, rig: &Rig) -> Self {
        let body = ContainerCreateBody {
            image: Some(DEBIAN.into()),
            cmd: Some(vec!["sleep".into(), "infinity".into()]),
            volumes: Some(vec!["/workspace".into()]),
            working_dir: Some("/workspace".into()),
            labels: Some(HashMap::from([("holdover.store".into(), rig.store_id.clone())])),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let id = docker.create_container(None, body).await.unwrap().id;
        docker.start_container(&id, None).await.unwrap();
        Self { docker: docker.clone(), id }
    }

    pub async fn exec(&self, argv: &[&str]) {
        let options = CreateExecOptions {
            cmd: Some(argv.to_vec()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.docker.create_exec(&self.id, options).await.unwrap().id;
        let StartExecResults::Attached { output, .. } =
            self.docker.start_exec(&exec, None).await.unwrap()
        else {
            unreachable!()
        };
        output.try_for_each(async |_| Ok(())).await.unwrap();
        assert_eq!(self.docker.inspect_exec(&exec).await.unwrap().exit_code, Some(0));
    }

    pub async fn archive(&self, to: &Path) {
        let mut file = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::create(to).await.unwrap(),
        );
        let mut tar = self.docker.download_from_container(
            &self.id,
            Some(DownloadFromContainerOptions { path: "/workspace/.".into() }),
        );
        while let Some(chunk) = tar.try_next().await.unwrap() {
            file.write_all(&chunk).await.unwrap();
        }
        file.flush().await.unwrap();
        file.into_inner().sync_all().await.unwrap();
    }

    pub async fn unpack(&self, from: &Path) {
        let tar = tokio_util::io::ReaderStream::with_capacity(
            tokio::fs::File::open(from).await.unwrap(),
            1 << 20,
        );
        let options = UploadToContainerOptions { path: "/workspace".into(), ..Default::default() };
        self.docker
            .upload_to_container(&self.id, Some(options), bollard::body_try_stream(tar))
            .await
            .unwrap();
    }

    pub async fn remove(self) {
        self.docker
            .remove_container(
                &self.id,
                Some(RemoveContainerOptions { force: true, v: true, link: false }),
            )
            .await
            .unwrap();
    }
}

/// The least that finding changes by stat and saving them durably could cost on one thread.
pub fn stat_walk_and_three_fsyncs(folder: &Path, scratch: &Path) {
    fn walk(folder: &Path) {
        for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            if entry.metadata().unwrap().is_dir() {
                walk(&entry.path());
            }
        }
    }
    walk(folder);
    let mut file = std::fs::OpenOptions::new().create(true).append(true).open(scratch).unwrap();
    for _ in 0..3 {
        std::io::Write::write_all(&mut file, &[1; 4096]).and_then(|()| file.sync_all()).unwrap();
    }
}
