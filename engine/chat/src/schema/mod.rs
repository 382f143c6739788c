//! A client's JSON schema, made ready to be enforced, or the reason why it cannot be.

mod build;
mod conditions;
mod endless;
mod grammar;
mod limits;
mod matcher;
mod narrow;
mod parameters;
mod plain;
mod quoting;
mod scalar;
mod sets;
mod shape;
#[cfg(test)]
mod tests;
mod walk;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

pub(crate) use matcher::{JsonMatcher, Prefix};
pub(crate) use parameters::{Parameter, Parameters, Types};
pub(crate) use plain::{fill_in_items, flatten};
use scalar::Scalar;
use shape::Shapes;
pub(crate) use walk::{Object, into_object};
use walk::{each_schema, holds_schemas, referent, types_of};

/// For all of a request's schemas together.
const MOST_COMPILE_TIME: Duration = Duration::from_secs(5);
/// llguidance recurses along `$ref`s. Only the pages that it touches cost memory.
const COMPILE_STACK_BYTES: usize = 256 << 20;

static FACTORY: LazyLock<ParserFactory> = LazyLock::new(factory);

/// Its tokens are the 256 bytes, so it serves any model.
fn factory() -> ParserFactory {
    let words = Vec::from_iter((0..=u8::MAX).map(|byte| vec![byte]).chain([b"\xff<end>".to_vec()]));
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(257, 256), &words)));
    let mut factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &[])
        .expect("there are no slices to fail");
    let limits = factory.quiet().limits_mut();
    (limits.precompute_large_lexemes, limits.verbose_errors) = (false, false);
    factory
}

/// Whether an object whose members are all required must have them in the order of its `properties`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Any,
    Declared,
}

pub(crate) struct Schema {
    shapes: Arc<Shapes>,
    scalars: Vec<Scalar>,
    /// An estimate of the memory that it takes.
    pub bytes: usize,
}

impl Schema {
    pub(crate) fn matcher(&self) -> JsonMatcher {
        JsonMatcher::new(Arc::clone(&self.shapes), &self.scalars)
    }

    pub(crate) fn matches(&self, json: &str) -> bool {
        let mut matcher = self.matcher();
        matcher.extend(&Prefix::default(), json.as_bytes()).is_some_and(|whole| matcher.is_whole(&whole))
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

    pub(crate) fn answer(&self, schema: &Object, order: Order) -> Result<Schema, String> {
        let mut schema = schema.clone();
        limits::check(&mut schema)?;
        narrow::narrow(&mut schema);
        self.enforce_fully(&mut schema, order)
    }

    /// Unless it `is_strict`, what cannot be enforced is left out.
    pub(crate) fn arguments(&self, schema: &Object, is_strict: bool, order: Order) -> Result<Schema, String> {
        let mut schema = schema.clone();
        limits::check(&mut schema)?;
        narrow::inline_root(&mut schema);
        if !types_of(&schema, &schema, &mut 100).contains(&"object") {
            return Err("must be of `type` object".into());
        }
        schema.insert("type".into(), "object".into());
        narrow::narrow(&mut schema);
        if is_strict { self.enforce_fully(&mut schema, order) } else { self.enforce_partly(&mut schema) }
    }

    fn enforce_fully(&self, schema: &mut Object, order: Order) -> Result<Schema, String> {
        if let Some(place) = endless::remove(schema, self.deadline) {
            return Err(format!(
                "has `$ref` at {place:.200}, which cannot be enforced (it leads back to itself with no way out)"
            ));
        }
        self.build(schema, false, order)?.or_else(|reason| {
            Err(match self.remove_unenforceable(schema)?.into_iter().next() {
                Some(culprit) => culprit,
                None => format!("cannot be enforced ({reason})"),
            })
        })
    }

    fn enforce_partly(&self, schema: &mut Object) -> Result<Schema, String> {
        endless::remove(schema, self.deadline);
        if let Ok(built) = self.build(schema, true, Order::Any)? {
            return Ok(built);
        }
        self.remove_unenforceable(schema)?;
        if let Ok(built) = self.build(schema, true, Order::Any)? {
            return Ok(built);
        }
        // The fault is in how its parts combine, so only the arguments' names and types are kept.
        let root = schema.clone();
        let types = |one: &Value| types_of(one.as_object().unwrap_or(&Object::new()), &root, &mut 100);
        let properties = root.get("properties").and_then(Value::as_object).into_iter().flatten();
        let properties = properties.map(|(name, one)| (name.clone(), json!({"type": types(one)})));
        schema.retain(|keyword, _| keyword == "type" || keyword == "required");
        schema.insert("properties".into(), Object::from_iter(properties).into());
        self.build(schema, true, Order::Any)?
            .map_err(|reason| format!("is not a schema that any arguments match ({reason})"))
    }

    /// llguidance judges the whole schema, but matches only its scalars, because it gives members a fixed order.
    /// The outer error is for running out of time.
    fn build(
        &self,
        schema: &Object,
        is_lenient: bool,
        order: Order,
    ) -> Result<Result<Schema, String>, String> {
        let scalar = |schema: Object| match self.compile(&schema, is_lenient)? {
            Err(reason) if reason.starts_with("Unsatisfiable") => Ok(None),
            compiled => compiled.map(Some),
        };
        Ok(self.compile(schema, is_lenient)?.and_then(|_| build::schema(schema, order, &scalar)))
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
        let mut schema = schema.clone();
        schema.insert(
            "x-guidance".into(),
            json!({"lenient": is_lenient, "whitespace_flexible": false, "json_allow_general_unicode_escapes": true}),
        );
        self.matcher(|| Matcher::new(FACTORY.create_parser(TopLevelGrammar::from_json_schema(schema.into()))))
    }

    /// The outer error is for running out of time.
    fn matcher(&self, make: impl FnOnce() -> Matcher) -> Result<Result<Matcher, String>, String> {
        if Instant::now() > self.deadline {
            return Err(format!(
                "brings the time to compile the request's schemas over the limit of {MOST_COMPILE_TIME:?}"
            ));
        }
        let matcher = make();
        let Some(error) = matcher.get_error() else { return Ok(Ok(matcher)) };
        let reason = error.lines().find_map(|line| line.strip_prefix("error: ")).or(error.lines().next());
        // What follows a first sentence is advice on llguidance's own options.
        Ok(Err(format!("{:.200}", reason.and_then(|reason| reason.split(". ").next()).unwrap_or_default())))
    }
}
