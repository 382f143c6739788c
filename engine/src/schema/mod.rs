//! A client's JSON schema, made ready to be enforced, or the reason why it cannot be.

mod endless;
mod limits;
mod narrow;
mod plain;
mod walk;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

pub(crate) use plain::{fill_in_items, flatten};
pub(crate) use walk::Object;
use walk::{each_schema, holds_schemas, list, referent, types_of};

/// For all of a request's schemas together.
const MOST_COMPILE_TIME: Duration = Duration::from_secs(5);
/// llguidance recurses along `$ref`s. Only the pages that it touches cost memory.
const COMPILE_STACK_BYTES: usize = 256 << 20;
/// What a call that names each argument in markup of its own has no way to keep to.
const ABOUT_ALL_MEMBERS: [&str; 8] =
    ["allOf", "anyOf", "oneOf", "$ref", "const", "enum", "minProperties", "maxProperties"];

/// Its tokens are the 256 bytes, so it serves any model.
static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
    let words = Vec::from_iter((0..=u8::MAX).map(|byte| vec![byte]).chain([b"\xff<end>".to_vec()]));
    let tokens: TokEnv =
        std::sync::Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(257, 256), &words)));
    let mut factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &[])
        .expect("there are no slices to fail");
    let limits = factory.quiet().limits_mut();
    (limits.precompute_large_lexemes, limits.verbose_errors) = (false, false);
    factory
});

/// The order that members must come in, which is the one that the model learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Declared,
    /// Each argument has markup of its own, and the required ones come first.
    Tagged,
    Alphabetical,
}

pub(crate) struct Parameter {
    pub name: String,
    pub types: Vec<&'static str>,
    pub is_required: bool,
}

pub(crate) struct Schema {
    pub matcher: Matcher,
    /// Only for [`Layout::Tagged`].
    pub parameters: Vec<Parameter>,
}

impl Schema {
    pub(crate) fn matches(&self, json: &str) -> bool {
        let (mut matcher, bytes) = (self.matcher.clone(), Vec::from_iter(json.trim().bytes().map(u32::from)));
        matcher.try_consume_tokens(&bytes).is_ok_and(|taken| taken == bytes.len())
            && matcher.is_accepting().unwrap_or(false)
    }
}

/// Every error completes a sentence about the schema.
pub(crate) struct Compiler {
    deadline: Instant,
}

impl Compiler {
    pub(crate) fn with<T: Send>(work: impl FnOnce(&Self) -> T + Send) -> T {
        let compiler = Self { deadline: Instant::now() + MOST_COMPILE_TIME };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILE_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || work(&compiler)).expect("a worker can start a thread");
            thread.join().expect("a panic ends the process")
        })
    }

    pub(crate) fn answer(&self, schema: &Object) -> Result<Schema, String> {
        let mut schema = schema.clone();
        limits::check(&mut schema)?;
        narrow::narrow(&mut schema);
        Ok(Schema { matcher: self.exactly(&mut schema)?, parameters: Vec::new() })
    }

    /// Unless it `is_strict`, what cannot be enforced is left out.
    pub(crate) fn arguments(
        &self,
        schema: &Object,
        is_strict: bool,
        layout: Layout,
    ) -> Result<Schema, String> {
        let mut schema = schema.clone();
        limits::check(&mut schema)?;
        narrow::inline_root(&mut schema);
        if !types_of(&schema, &schema, &mut 100).contains(&"object") {
            return Err("must be of `type` object".into());
        }
        schema.insert("type".into(), "object".into());
        if schema.get("properties") == Some(&json!({})) && list(&schema, "required").is_empty() {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        narrow::narrow(&mut schema);
        arrange(&mut schema, is_strict, layout)?;
        let matcher = if is_strict { self.exactly(&mut schema)? } else { self.nearly(&mut schema)? };
        let parameter = |(name, one): (&String, &Value)| Parameter {
            name: name.clone(),
            types: types_of(one.as_object().unwrap_or(&Object::new()), &schema, &mut 100),
            is_required: list(&schema, "required").iter().any(|required| required == name),
        };
        let properties =
            schema.get("properties").and_then(Value::as_object).filter(|_| layout == Layout::Tagged);
        Ok(Schema { matcher, parameters: properties.into_iter().flatten().map(parameter).collect() })
    }

    fn exactly(&self, schema: &mut Object) -> Result<Matcher, String> {
        if let Some(place) = endless::remove(schema, self.deadline) {
            return Err(format!(
                "has `$ref` at {place:.200}, which cannot be enforced (it leads back to itself with no way out)"
            ));
        }
        self.compile(schema, false)?.or_else(|reason| {
            Err(match self.remove_unenforceable(schema)?.into_iter().next() {
                Some(culprit) => culprit,
                None => format!("cannot be enforced ({reason})"),
            })
        })
    }

    fn nearly(&self, schema: &mut Object) -> Result<Matcher, String> {
        endless::remove(schema, self.deadline);
        if let Ok(matcher) = self.compile(schema, true)? {
            return Ok(matcher);
        }
        self.remove_unenforceable(schema)?;
        if let Ok(matcher) = self.compile(schema, true)? {
            return Ok(matcher);
        }
        // The fault is in how its parts combine, so only the arguments' names and types are kept.
        let root = schema.clone();
        let types = |one: &Value| types_of(one.as_object().unwrap_or(&Object::new()), &root, &mut 100);
        let properties = root.get("properties").and_then(Value::as_object).into_iter().flatten();
        let properties = properties.map(|(name, one)| (name.clone(), json!({"type": types(one)})));
        schema.retain(|keyword, _| keyword == "type" || keyword == "required");
        schema.insert("properties".into(), Object::from_iter(properties).into());
        self.compile(schema, true)?
            .map_err(|reason| format!("is not a schema that any arguments match ({reason})"))
    }

    /// Tries each keyword alone, and gives a complaint for each that it removes.
    fn remove_unenforceable(&self, schema: &mut Object) -> Result<Vec<String>, String> {
        let (mut complaints, mut in_time, root) = (Vec::new(), Ok(()), schema.clone());
        each_schema(schema, "#", &mut |one, place| {
            let mut complain = |keyword: &str, reason: &str| {
                complaints.push(format!(
                    "has `{keyword:.80}` at {place:.200}, which cannot be enforced ({reason})"
                ));
            };
            if one.contains_key("$ref") && referent(one, &root).is_none() {
                complain("$ref", "it must point at a schema within this one, as `#/$defs/name` does");
                one.shift_remove("$ref");
            }
            one.retain(|keyword, value| {
                let needs_others = holds_schemas(keyword)
                    || ["$ref", "$id", "description", "title"].contains(&keyword.as_str());
                let alone = || Object::from_iter([(keyword.clone(), value.clone())]);
                match (!needs_others).then(|| self.compile(&alone(), false)) {
                    Some(Ok(Err(reason))) => {
                        complain(keyword, &reason);
                        return false;
                    }
                    Some(Err(late)) => in_time = Err(late),
                    _ => {}
                }
                true
            });
            let options =
                one.get("oneOf").map(|options| Object::from_iter([("oneOf".into(), options.clone())]));
            if options.is_some_and(
                |alone| matches!(self.compile(&alone, false), Ok(Err(reason)) if reason.contains("oneOf")),
            ) {
                complain("oneOf", "its options may overlap; use `anyOf`");
            }
        });
        in_time.map(|()| complaints)
    }

    /// The outer error is for running out of time.
    fn compile(&self, schema: &Object, is_lenient: bool) -> Result<Result<Matcher, String>, String> {
        if Instant::now() > self.deadline {
            return Err(format!(
                "brings the time to compile the request's schemas over the limit of {MOST_COMPILE_TIME:?}"
            ));
        }
        let mut schema = schema.clone();
        schema.insert(
            "x-guidance".into(),
            json!({"lenient": is_lenient, "json_allow_general_unicode_escapes": true}),
        );
        let matcher = Matcher::new(FACTORY.create_parser(TopLevelGrammar::from_json_schema(schema.into())));
        let Some(error) = matcher.get_error() else { return Ok(Ok(matcher)) };
        let reason = error.lines().find_map(|line| line.strip_prefix("error: ")).or(error.lines().next());
        // What follows a first sentence is advice on llguidance's own options.
        Ok(Err(format!("{:.200}", reason.and_then(|reason| reason.split(". ").next()).unwrap_or_default())))
    }
}

fn arrange(schema: &mut Object, is_strict: bool, layout: Layout) -> Result<(), String> {
    match layout {
        Layout::Declared => {}
        Layout::Alphabetical => each_schema(schema, "#", &mut |one, _| {
            if let Some(Value::Object(properties)) = one.get_mut("properties") {
                properties.sort_keys();
            }
        }),
        Layout::Tagged => {
            let has_names =
                schema.get("properties").and_then(Value::as_object).is_some_and(|named| !named.is_empty());
            let unnamed = ["additionalProperties", "patternProperties"].into_iter();
            let unnamed = unnamed
                .filter(|&keyword| !has_names && schema.get(keyword).is_some_and(|value| *value != false));
            if let Some(keyword) = ABOUT_ALL_MEMBERS
                .into_iter()
                .chain(unnamed)
                .find(|&keyword| is_strict && schema.contains_key(keyword))
            {
                return Err(format!(
                    "has `{keyword}` at #, which this model's way of writing calls cannot keep to"
                ));
            }
            schema.retain(|keyword, _| !ABOUT_ALL_MEMBERS.contains(&keyword.as_str()));
            let required =
                Vec::from_iter(list(schema, "required").iter().filter_map(Value::as_str).map(String::from));
            if let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) {
                required.iter().for_each(|name| _ = properties.entry(name).or_insert(json!({})));
                let (first, rest): (Object, Object) =
                    std::mem::take(properties).into_iter().partition(|(name, _)| required.contains(name));
                properties.extend(first.into_iter().chain(rest));
            }
        }
    }
    Ok(())
}
