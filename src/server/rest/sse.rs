//! Writes server-sent events, and encodes streamed output for them.

use std::convert::Infallible;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::http::header;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use super::wire::Encoding;
use crate::server::problem::Problem;

/// Regular writes detect a client that has gone, and keep proxies from closing a quiet stream.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// JSON has no raw line breaks, so no data can end an event early.
pub fn event(name: &str, data: &impl Serialize) -> Bytes {
    match serde_json::to_string(data) {
        Ok(json) => format!("event: {name}\ndata: {json}\n\n").into(),
        Err(error) => failure(crate::model::Error::Internal(error.to_string()).into()),
    }
}

pub fn event_or_failure(name: &str, data: Result<impl Serialize, impl Into<Problem>>) -> Bytes {
    data.map_or_else(|error| failure(error.into()), |data| event(name, &data))
}

pub fn failure(problem: Problem) -> Bytes {
    event("error", &problem)
}

pub fn respond(events: impl Stream<Item = Bytes> + 'static) -> HttpResponse {
    const COMMENT: Bytes = Bytes::from_static(b":\n\n");
    // An empty chunk would end the response.
    let events = Box::pin(events.filter(|event| std::future::ready(!event.is_empty())));
    let beating = stream::unfold(events, async |mut events| {
        let next = tokio::time::timeout(HEARTBEAT, events.next()).await;
        Some((next.unwrap_or(Some(COMMENT))?, events))
    });
    HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .insert_header(("x-accel-buffering", "no"))
        // Keeps a host app's compression from holding events back.
        .insert_header(header::ContentEncoding::Identity)
        .streaming(beating.map(Ok::<_, Infallible>))
}

/// Encodes a stream of bytes piece by piece, without splitting a character.
#[derive(Default)]
pub struct Transcoder {
    unfinished: Vec<u8>,
}

impl Transcoder {
    pub fn push(&mut self, encoding: Encoding, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let whole = encoding.whole_length(&self.unfinished);
        encoding.encode(self.unfinished.drain(..whole).as_slice())
    }

    /// How many bytes are being held back.
    pub fn pending(&self) -> usize {
        self.unfinished.len()
    }

    pub fn finish(&mut self, encoding: Encoding) -> String {
        encoding.encode(&std::mem::take(&mut self.unfinished))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_wherever_the_stream_is_cut() {
        let bytes = b"\xff\0\xc3\xa9 \xf0\x9f\x98\x80 \xe2\x82 end\xc3";
        for cut in 0..bytes.len() {
            let mut transcoder = Transcoder::default();
            let pieces = [
                transcoder.push(Encoding::Utf8, &bytes[..cut]),
                transcoder.push(Encoding::Utf8, &bytes[cut..]),
                transcoder.finish(Encoding::Utf8),
            ];
            assert_eq!(pieces.concat(), String::from_utf8_lossy(bytes), "cut at {cut}");
        }
    }
}
