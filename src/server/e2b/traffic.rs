//! `get_host`: a preview of any port of a sandbox, whose name is the port and the sandbox's id.

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, web};

use super::failure::{Reply, failure, gone};
use super::gate::TRAFFIC_TOKEN;
use super::tokens::is_same;
use super::{Sandboxes, addressed, header};
use crate::server::previews::Visit;
use crate::server::sessions::{Resource, Sessions, keep_until_sent};

pub async fn serve(
    sessions: web::Data<Sessions>,
    all: web::Data<Sandboxes>,
    request: HttpRequest,
    payload: web::Payload,
) -> Reply {
    let (port, id) = addressed(&all.holdover, request.head()).ok_or_else(gone)?;
    let entry = all.known(&id).await?.filter(|entry| entry.terms.is_alive()).ok_or_else(gone)?;
    let has_token = is_same(header(request.headers(), TRAFFIC_TOKEN), &all.key.traffic_token(&id));
    if entry.terms.network.allow_public_traffic == Some(false) && !has_token {
        return Err(failure(
            StatusCode::FORBIDDEN,
            "permission_denied",
            format!("this sandbox needs the header {TRAFFIC_TOKEN}"),
        ));
    }
    let slot = sessions.into_inner().visitor(&entry.scope).take(Resource::Request, 1).await?;
    let connect = async {
        all.require_here(&entry.scope).await.map_err(|failure| failure.0)?;
        let session = all.enter(&id).await.map_err(|failure| failure.0)?;
        Ok(session.lease.connect(port).await?)
    };
    let visit = Visit {
        holdover: &all.holdover,
        scope: &entry.scope,
        port,
        name: &format!("{port}-{id}"),
        request: &request,
    };
    Ok(keep_until_sent(visit.pass_on(payload.into_inner(), connect, &[TRAFFIC_TOKEN]).await?, slot))
}
