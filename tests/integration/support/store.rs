//! The real local store, with a gate and a switch in front of each kind of request.

use std::fmt;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::sync::watch;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Put,
    /// The moment after a put has been made durable.
    AfterPut,
    Get,
    List,
    Delete,
}

#[derive(Debug, Default)]
struct Faults {
    failing: Option<Op>,
    gated: Vec<Op>,
    /// How many requests have come to the gate, and how many may pass it.
    arrived: usize,
    admitted: usize,
}

#[derive(Debug, Clone)]
pub struct FaultyStore {
    real: Arc<LocalFileSystem>,
    faults: watch::Sender<Faults>,
}

impl FaultyStore {
    pub fn at(folder: &std::path::Path) -> Self {
        Self {
            real: Arc::new(LocalFileSystem::new_with_prefix(folder).unwrap()),
            faults: Default::default(),
        }
    }

    pub fn fail(&self, op: Op) {
        self.faults.send_modify(|faults| faults.failing = Some(op));
    }

    pub fn gate(&self, ops: &[Op]) {
        self.faults.send_modify(|faults| faults.gated = ops.to_vec());
    }

    pub async fn until_gated(&self) {
        self.faults.subscribe().wait_for(|faults| faults.arrived > faults.admitted).await.unwrap();
    }

    pub fn let_one_pass(&self) {
        self.faults.send_modify(|faults| faults.admitted += 1);
    }

    pub fn heal(&self) {
        self.faults.send_modify(|faults| {
            *faults =
                Faults { arrived: faults.arrived, admitted: faults.arrived, ..Default::default() }
        });
    }

    async fn pass(&self, op: Op) -> Result<()> {
        let mut place = 0;
        self.faults.send_modify(|faults| {
            if faults.gated.contains(&op) {
                faults.arrived += 1;
                place = faults.arrived;
            }
        });
        let failing = self
            .faults
            .subscribe()
            .wait_for(|faults| faults.admitted >= place)
            .await
            .unwrap()
            .failing;
        if failing == Some(op) {
            Err(object_store::Error::Generic {
                store: "test",
                source: "no space left in the test".into(),
            })
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.real.fmt(formatter)
    }
}

#[async_trait::async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.pass(Op::Put).await?;
        let result = self.real.put_opts(location, payload, options).await?;
        self.pass(Op::AfterPut).await.map(|()| result)
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.real.put_multipart_opts(location, options).await
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.pass(Op::Get).await?;
        self.real.get_opts(location, options).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let admitted = locations.and_then(move |location| {
            let store = store.clone();
            async move { store.pass(Op::Delete).await.map(|()| location) }
        });
        self.real.delete_stream(admitted.boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned());
        let listing =
            async move { store.pass(Op::List).await.map(|()| store.real.list(prefix.as_ref())) };
        futures_util::stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.real.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.real.copy_opts(from, to, options).await
    }
}
