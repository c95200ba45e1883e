//! Spans for an OpenTelemetry collector. Without the feature `otlp` or an endpoint, they cost nothing.

use std::time::SystemTime;

#[cfg(feature = "otlp")]
use opentelemetry::trace::{Status, TraceContextExt, Tracer as _, TracerProvider};
#[cfg(feature = "otlp")]
use opentelemetry::{Context, KeyValue};
#[cfg(feature = "otlp")]
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use crate::model::Result;

#[derive(Clone, Default)]
pub struct Tracer {
    #[cfg(feature = "otlp")]
    provider: Option<SdkTracerProvider>,
}

/// It ends when its last clone is dropped, unless it is ended sooner.
#[derive(Clone, Default)]
pub struct Span {
    #[cfg(feature = "otlp")]
    live: Option<(SdkTracer, Context)>,
}

#[cfg(feature = "otlp")]
impl Tracer {
    /// Follows the standard `OTEL_` variables.
    pub fn from_environment() -> Result<Self> {
        use super::environment::variable;
        let endpoints = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
        if endpoints.iter().all(|name| variable(name).is_none()) {
            return Ok(Self::default());
        }
        super::tls::prepare();
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build().map_err(|error| {
            crate::model::Error::settings(format!(
                "cannot send traces: {error}; set OTEL_EXPORTER_OTLP_ENDPOINT to a URL such as http://localhost:4318"
            ))
        })?;
        let name = variable("OTEL_SERVICE_NAME")
            .map_or("holdover".into(), |name| name.to_string_lossy().into_owned());
        let resource = opentelemetry_sdk::Resource::builder().with_service_name(name).build();
        let provider =
            SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource);
        Ok(Self { provider: Some(provider.build()) })
    }

    /// A `traceparent` that is malformed begins a new trace, as its standard says.
    pub fn root(&self, name: &'static str, traceparent: Option<&str>) -> Span {
        use opentelemetry::propagation::TextMapPropagator;
        let Some(provider) = &self.provider else { return Span::default() };
        let header = traceparent.map(|value| ("traceparent".to_owned(), value.to_owned()));
        let headers: std::collections::HashMap<_, _> = header.into_iter().collect();
        let propagator = opentelemetry_sdk::propagation::TraceContextPropagator::new();
        let parent = propagator.extract_with_context(&Context::new(), &headers);
        Span { live: Some((provider.tracer("holdover"), parent)) }.child(name, SystemTime::now())
    }

    /// Sends what is left. It blocks.
    pub fn close(&self) {
        let patience = std::time::Duration::from_secs(2);
        if let Some(Err(error)) =
            self.provider.as_ref().map(|it| it.shutdown_with_timeout(patience))
        {
            tracing::warn!(%error, "the last traces could not be sent");
        }
    }
}

#[cfg(feature = "otlp")]
impl Span {
    pub fn child(&self, name: &'static str, began: SystemTime) -> Self {
        let live = self.live.as_ref().map(|(tracer, parent)| {
            let span =
                tracer.span_builder(name).with_start_time(began).start_with_context(tracer, parent);
            (tracer.clone(), Context::new().with_span(span))
        });
        Self { live }
    }

    pub fn set(&self, key: &'static str, value: impl ToString) {
        self.live
            .iter()
            .for_each(|(_, it)| it.span().set_attribute(KeyValue::new(key, value.to_string())));
    }

    pub fn fail(&self, why: &str) {
        self.live.iter().for_each(|(_, it)| it.span().set_status(Status::error(why.to_owned())));
    }

    pub fn end(&self, at: SystemTime) {
        self.live.iter().for_each(|(_, it)| it.span().end_with_timestamp(at));
    }
}

#[cfg(not(feature = "otlp"))]
impl Tracer {
    pub fn from_environment() -> Result<Self> {
        Ok(Self::default())
    }

    pub fn root(&self, _: &'static str, _: Option<&str>) -> Span {
        Span::default()
    }

    pub fn close(&self) {}
}

#[cfg(not(feature = "otlp"))]
impl Span {
    pub fn child(&self, _: &'static str, _: SystemTime) -> Self {
        Self::default()
    }

    pub fn set(&self, _: &'static str, _: impl ToString) {}

    pub fn fail(&self, _: &str) {}

    pub fn end(&self, _: SystemTime) {}
}
