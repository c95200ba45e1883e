//! Describes each route, with schemas derived from the types that its handler uses.

use actix_web::Route;
use actix_web::http::{Method, StatusCode};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};

use super::routes;
use crate::server::problem::Problem;
use crate::server::sessions::Resource;

/// The one binary type that client generators know. Routes ignore the type of what they are sent.
const BYTES: &str = "application/octet-stream";

fn binary() -> Value {
    json!({"type": "string", "format": "binary"})
}

pub struct Operation {
    pub method: Method,
    pub path: String,
    pub route: fn() -> Route,
    pub resource: Option<Resource>,
    description: Value,
    schemas: Map<String, Value>,
}

impl Operation {
    pub fn new(
        method: Method,
        path: impl Into<String>,
        group: &str,
        handler: &str,
        summary: &str,
        route: fn() -> Route,
    ) -> Self {
        let path = path.into();
        let names =
            path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameters: Vec<Value> = names.map(|name| json!({"name": name, "in": "path", "required": true, "description": explain(name), "schema": {"type": "string", "minLength": 1}})).collect();
        let through_hold = if path.starts_with("/v1/holds/{hold}/") { "_through_hold" } else { "" };
        let description = json!({"operationId": format!("{group}_{handler}{through_hold}"), "tags": [group], "summary": summary, "parameters": parameters});
        let mut operation =
            Self { method, path, route, resource: None, description, schemas: Map::new() };
        let problem =
            json!({"application/problem+json": {"schema": operation.refer_to::<Problem>()}});
        for (class, meaning) in
            [("4XX", "The request was refused."), ("5XX", "Holdover, Docker or the store failed.")]
        {
            operation.description["responses"][class] =
                json!({"description": meaning, "content": problem});
        }
        operation
    }

    fn refer_to<T: ToSchema>(&mut self) -> Value {
        let mut all = vec![(T::name().into_owned(), T::schema())];
        T::schemas(&mut all);
        self.schemas.extend(all.into_iter().map(|(name, schema)| (name, json!(schema))));
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }

    fn add_parameters(mut self, more: impl IntoIterator<Item = Value>) -> Self {
        if let Value::Array(parameters) = &mut self.description["parameters"] {
            parameters.extend(more);
        }
        self
    }

    fn takes(mut self, content_type: &str, schema: Value, required: bool) -> Self {
        self.description["requestBody"] =
            json!({"required": required, "content": {content_type: {"schema": schema}}});
        self
    }

    fn answers(mut self, status: u16, content: Option<(&str, Value)>) -> Self {
        let response = &mut self.description["responses"][status.to_string()];
        response["description"] =
            json!(StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason()));
        if let Some((content_type, media)) = content {
            response["content"][content_type] = media;
        }
        self
    }

    pub fn unauthenticated(mut self) -> Self {
        self.description["security"] = json!([]);
        self
    }

    /// Each request needs one of the caller's slots of this kind.
    pub fn limited(self, kind: Resource) -> Self {
        Self { resource: Some(kind), ..self }
    }

    pub fn idempotent(self) -> Self {
        let description = "Makes a retry safe: within ten minutes, the same request gets the first answer and has no further effect.";
        self.add_parameters([json!({"name": "Idempotency-Key", "in": "header", "description": description, "schema": {"type": "string", "minLength": 1, "maxLength": 255}})])
    }

    pub fn query<T: IntoParams>(self) -> Self {
        self.add_parameters(T::into_params(|| None).into_iter().map(|parameter| json!(parameter)))
    }

    pub fn body<T: ToSchema>(mut self) -> Self {
        let schema = self.refer_to::<T>();
        self.takes("application/json", schema, true)
    }

    pub fn optional_body<T: ToSchema>(mut self) -> Self {
        let schema = self.refer_to::<T>();
        self.takes("application/json", schema, false)
    }

    pub fn raw_body(self) -> Self {
        self.takes(BYTES, binary(), false)
    }

    pub fn gives<T: ToSchema>(mut self, status: u16) -> Self {
        let schema = self.refer_to::<T>();
        self.answers(status, Some(("application/json", json!({"schema": schema}))))
    }

    pub fn gives_list<T: ToSchema>(mut self) -> Self {
        let schema = json!({"type": "array", "items": self.refer_to::<T>()});
        self.answers(200, Some(("application/json", json!({"schema": schema}))))
    }

    pub fn gives_any_json(self) -> Self {
        self.answers(200, Some(("application/json", json!({"schema": {"type": "object"}}))))
    }

    pub fn gives_bytes(self) -> Self {
        self.answers(200, Some((BYTES, json!({"schema": binary()}))))
    }

    pub fn gives_tar(self) -> Self {
        self.gives_bytes().answers(200, Some(("application/x-tar", json!({"schema": binary()}))))
    }

    /// Plain text is listed too, for generators that do not know the exact type.
    pub fn gives_text(self, content_type: &str) -> Self {
        let text = json!({"schema": {"type": "string"}});
        self.answers(200, Some(("text/plain", text.clone())))
            .answers(200, Some((content_type, text)))
    }

    pub fn upgrades(self) -> Self {
        self.answers(101, None)
    }

    #[cfg(feature = "mcp")]
    pub fn any_json_body(self) -> Self {
        self.takes("application/json", json!({"type": "object"}), false)
    }

    pub fn gives_nothing(self) -> Self {
        self.answers(204, None)
    }

    /// It can answer with server-sent events, whose data is mostly `T`.
    pub fn streams<T: ToSchema>(mut self) -> Self {
        let data = self.refer_to::<T>();
        self.answers(200, Some(("text/event-stream", json!({"x-event-data": data}))))
    }
}

fn explain(parameter: &str) -> &'static str {
    match parameter {
        "lease" => "A lease's id.",
        "hold" => "A hold's id.",
        "command" => "The id in a streamed command's `started` event.",
        "preview" => "A preview's id.",
        "scope" => "A scope's name, percent-encoded.",
        "snapshot" => "A snapshot's number, its name, or `latest`.",
        _ => "A name, percent-encoded.",
    }
}

/// The same schema with no `allOf`, which is how flattened fields are derived. Generators fail on
/// one that meets a `oneOf`.
fn merged(schema: &Value, all: &Map<String, Value>) -> Value {
    if schema["allOf"].is_null() && schema["oneOf"].is_null() {
        return schema.clone();
    }
    let mut merged = match <[Value; 1]>::try_from(variants(schema, all)) {
        Ok([only]) => only,
        Err(several) => json!({"oneOf": several}),
    };
    if let Some(description) = schema.get("description") {
        merged["description"] = description.clone();
    }
    merged
}

/// The plain schemas, one of which a value of `schema` fits.
fn variants(schema: &Value, all: &Map<String, Value>) -> Vec<Value> {
    if let Some(named) = schema["$ref"].as_str().and_then(|to| all.get(to.rsplit('/').next()?)) {
        return variants(named, all);
    } else if let Some(choices) = schema["oneOf"].as_array() {
        return choices.iter().flat_map(|choice| variants(choice, all)).collect();
    }
    let Some(parts) = schema["allOf"].as_array() else { return vec![schema.clone()] };
    let join = |objects: [&Value; 2]| {
        let properties = objects.iter().filter_map(|object| object["properties"].as_object());
        let required = objects.iter().filter_map(|object| object["required"].as_array());
        json!({
            "type": "object",
            "properties": properties.flat_map(Map::clone).collect::<Map<_, _>>(),
            "required": required.flatten().collect::<Vec<_>>(),
        })
    };
    parts.iter().fold(vec![json!({})], |so_far, part| {
        let more = variants(part, all);
        so_far.iter().flat_map(|one| more.iter().map(move |other| join([one, other]))).collect()
    })
}

/// The document of an API that is mounted at `base`.
pub fn document(base: &str) -> Value {
    let (mut paths, mut schemas) = (json!({}), Map::new());
    for operation in routes::all().into_iter().chain([routes::health()]) {
        paths[&operation.path][operation.method.as_str().to_lowercase()] = operation.description;
        schemas.extend(operation.schemas);
    }
    let schemas: Map<_, _> =
        schemas.iter().map(|(name, schema)| (name.clone(), merged(schema, &schemas))).collect();
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Holdover", "description": env!("CARGO_PKG_DESCRIPTION"), "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": if base == "/" { base } else { base.trim_end_matches('/') }}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}
