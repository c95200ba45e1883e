//! The containerd image store, whose ids and digests say little about an image.

use crate::beside_engine;
use crate::support::docker::TestImage;
use crate::support::*;

#[tokio::test]
async fn a_cached_build_with_a_new_id_moves_no_scope() {
    let image = TestImage::named();
    let build = async || {
        let dockerfile = format!("FROM {BUSYBOX}\nRUN touch /built");
        beside_engine(&format!(
            "echo '{dockerfile}' | docker buildx build --network none -t {} -",
            image.0
        ))
        .await;
        docker(&["image", "inspect", "--format", "{{.Id}}", &image.0]).await
    };
    let (first, rig) = (build().await, Rig::on(&image.0, "sandbox.on_image_change = 'move'").await);
    rig.cli(&["run", "a", "--", "sh", "-c", "echo mine > /etc/file"]).await;
    assert_ne!(build().await, first, "this engine no longer gives a cached build a new id");
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "/etc/file"]).await, "mine\n");
}
