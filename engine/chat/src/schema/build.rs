//! Makes [`Shapes`] of a schema that is known to be enforceable.

use std::collections::{BTreeMap, HashMap, VecDeque};

use llguidance::Matcher;
use referencing::{Draft, Registry};
use serde_json::{Value, json};

use super::conditions::{Condition, Conditions, Conjunction, Demand, Options, SCALAR_KEYWORDS};
use super::narrow::UNIQUE_SCALARS;
use super::scalar::{Scalar, ScalarMatcher};
use super::shape::{ArrayShape, Count, Member, ObjectShape, ScalarId, Shape, ShapeId, Shapes, ValueId};
use super::walk::{Object, into_object, list, type_names};
use super::{Order, Schema};

static NOTHING: Value = Value::Bool(false);

/// Estimates of memory. llguidance has a parser for each scalar, which grows with an `enum` or a `pattern`.
const BYTES_PER_SCALAR: usize = 32 << 10;
const BYTES_PER_BYTE_OF_SCALAR: usize = 16;
const BYTES_PER_STEP: usize = 32;

/// Gives the matcher of a schema of scalars, or `None` if no value matches it.
pub(super) type CompileScalar<'a> = &'a dyn Fn(Object) -> Result<Option<Matcher>, String>;

pub(super) fn schema(schema: &Object, order: Order, compile: CompileScalar) -> Result<Schema, String> {
    const BASE: &str = "json-schema:///";
    let schema = Value::Object(schema.clone());
    let draft = Draft::default().detect(&schema).unwrap_or_default();
    let registry =
        Registry::try_new(BASE, draft.create_resource(schema)).map_err(|error| error.to_string())?;
    let root = registry.try_resolver(BASE).and_then(|resolver| resolver.lookup("#"));
    let root = root.map_err(|error| error.to_string())?;
    let mut builder = Builder {
        conditions: Conditions::new(root.contents(), root.resolver().clone()),
        order,
        compile,
        shapes: Shapes { all: Vec::new(), values: Vec::new(), root: 0 },
        scalars: Vec::new(),
        known_values: HashMap::new(),
        known_shapes: HashMap::new(),
        known_scalars: HashMap::new(),
        unbuilt: VecDeque::new(),
    };
    builder.value([Demand::Matches(&NOTHING)])?;
    builder.shapes.root = builder.value([Demand::Matches(root.contents())])?;
    while let Some((value, options)) = builder.unbuilt.pop_front() {
        for conjunction in options {
            let shapes = builder.shapes_of(conjunction)?;
            builder.shapes.values[value].extend(shapes);
        }
    }
    builder.shapes.prune();
    if !builder.shapes.is_possible(builder.shapes.root) {
        return Err("no value matches it".into());
    }
    let scalar_bytes = |text: &String| BYTES_PER_SCALAR + BYTES_PER_BYTE_OF_SCALAR * text.len();
    let bytes = builder.known_scalars.keys().map(scalar_bytes).sum::<usize>();
    let bytes = bytes + BYTES_PER_STEP * builder.conditions.steps;
    Ok(Schema { shapes: builder.shapes.into(), scalars: builder.scalars, bytes })
}

struct Builder<'a> {
    conditions: Conditions<'a>,
    order: Order,
    compile: CompileScalar<'a>,
    shapes: Shapes,
    scalars: Vec<Scalar>,
    known_values: HashMap<Options, ValueId>,
    known_shapes: HashMap<Conjunction, Vec<ShapeId>>,
    /// By the schema's text.
    known_scalars: HashMap<String, Option<ScalarId>>,
    /// A value gets its place at once and its shapes later, because it can contain itself.
    unbuilt: VecDeque<(ValueId, Options)>,
}

impl<'a> Builder<'a> {
    fn value(&mut self, demands: impl IntoIterator<Item = Demand<'a>>) -> Result<ValueId, String> {
        self.conditions.spend(1)?;
        let options = self.conditions.options(demands)?;
        Ok(*self.known_values.entry(options).or_insert_with_key(|options| {
            self.shapes.values.push(Vec::new());
            self.unbuilt.push_back((self.shapes.values.len() - 1, options.clone()));
            self.shapes.values.len() - 1
        }))
    }

    fn shapes_of(&mut self, conjunction: Conjunction) -> Result<Vec<ShapeId>, String> {
        if let Some(known) = self.known_shapes.get(&conjunction) {
            return Ok(known.clone());
        }
        let conditions = Vec::from_iter(conjunction.iter().map(|&at| self.conditions.all[at]));
        let allows = |kind| conditions.iter().all(|condition| condition.allows(kind));
        let shapes = [
            scalar_schema(&conditions)
                .map(|schema| self.scalar(schema))
                .transpose()?
                .flatten()
                .map(Shape::Scalar),
            allows("array").then(|| self.array(&conditions)).transpose()?.map(Shape::Array),
            allows("object").then(|| self.object(&conditions)).transpose()?.map(Shape::Object),
        ];
        let first = self.shapes.all.len();
        self.shapes.all.extend(shapes.into_iter().flatten());
        Ok(self.known_shapes.entry(conjunction).or_insert((first..self.shapes.all.len()).collect()).clone())
    }

    fn scalar(&mut self, schema: Value) -> Result<Option<ScalarId>, String> {
        const TEXT_BYTES_PER_STEP: usize = 64;
        let text = schema.to_string();
        self.conditions.spend(text.len() / TEXT_BYTES_PER_STEP)?;
        if let Some(&known) = self.known_scalars.get(&text) {
            return Ok(known);
        }
        let matcher = (self.compile)(into_object(schema))?;
        let id = matcher.is_some().then_some(self.scalars.len());
        self.scalars.extend(matcher.map(Scalar::Json));
        self.known_scalars.insert(text, id);
        Ok(id)
    }

    fn array(&mut self, conditions: &[Condition<'a>]) -> Result<ArrayShape, String> {
        let listed = conditions.iter().map(|condition| condition.listed_items().len()).max().unwrap_or(0);
        let mut item = |index| self.value(conditions.iter().filter_map(|condition| condition.item(index)));
        Ok(ArrayShape {
            first: (0..listed).map(&mut item).collect::<Result<_, _>>()?,
            rest: item(listed)?,
            count: count(conditions, ["minItems", "maxItems"]),
            is_set: conditions.iter().any(|condition| matches!(condition, Condition::Keywords(schema) if schema.contains_key(UNIQUE_SCALARS))),
        })
    }

    fn object(&mut self, conditions: &[Condition<'a>]) -> Result<ObjectShape, String> {
        let mut patterns = Vec::new();
        for pattern in conditions.iter().flat_map(|condition| condition.named("patternProperties")) {
            let matcher = self.scalar(json!({"type": "string", "pattern": pattern}))?;
            patterns.extend(matcher.map(|matcher| (pattern, matcher)));
        }
        let mut members = BTreeMap::new();
        let declared =
            conditions.iter().flat_map(|condition| condition.named("properties")).map(|name| (name, false));
        let required = conditions.iter().flat_map(|condition| condition.required()).map(|name| (name, true));
        for (name, is_required) in declared.chain(required) {
            let spelling = json!(name).to_string().into_bytes();
            if !members.contains_key(&spelling) {
                self.conditions.spend(patterns.len())?;
                let matching = patterns.iter().filter(|(_, matcher)| {
                    ScalarMatcher::new(&self.scalars[*matcher]).takes_whole(&spelling)
                });
                let matching = Vec::from_iter(matching.map(|(pattern, _)| *pattern));
                let value = self
                    .value(conditions.iter().flat_map(|condition| condition.member(Some(name), &matching)))?;
                members.insert(
                    spelling.clone(),
                    Member { name: name.into(), place: members.len(), value, is_required },
                );
            }
            members.entry(spelling).and_modify(|member| member.is_required |= is_required);
        }
        let any_name = self.scalar(json!({"type": "string"}))?.expect("there are strings");
        let mut unnamed = Vec::new();
        let by_pattern = patterns.iter().map(|&(pattern, matcher)| (vec![pattern], matcher));
        for (matching, matcher) in by_pattern.chain([(Vec::new(), any_name)]) {
            let value =
                self.value(conditions.iter().flat_map(|condition| condition.member(None, &matching)))?;
            unnamed.push((matcher, value));
        }
        let required = members.values().filter(|member| member.is_required).count();
        let is_constant = conditions.iter().any(|condition| matches!(condition, Condition::Object(_)));
        let is_ordered = self.order == Order::Declared && required == members.len() && !is_constant;
        let speaks_of_others = |condition: &Condition| matches!(condition, Condition::Keywords(schema) if schema.contains_key("additionalProperties"));
        Ok(ObjectShape {
            has_others_last: patterns.is_empty() && !conditions.iter().any(speaks_of_others),
            members,
            unnamed,
            required,
            count: count(conditions, ["minProperties", "maxProperties"]),
            is_ordered,
        })
    }
}

/// `None` if the conditions allow only arrays and objects.
fn scalar_schema(conditions: &[Condition]) -> Option<Value> {
    let kinds = ["string", "number", "integer", "boolean", "null"];
    let mut parts = vec![json!({"type": kinds})];
    for condition in conditions {
        parts.push(match *condition {
            Condition::Keywords(schema) if kinds.iter().any(|kind| condition.allows(kind)) => {
                let own = schema.iter().filter(|(keyword, _)| SCALAR_KEYWORDS.contains(&keyword.as_str()));
                Value::from_iter(own.map(|(keyword, value)| (keyword.clone(), value.clone())))
            }
            Condition::ScalarIn(values) => json!({"enum": values}),
            _ => return None,
        });
    }
    Some(json!({"allOf": parts}))
}

fn count(conditions: &[Condition], keywords: [&str; 2]) -> Count {
    conditions.iter().fold(Count { min: 0, max: usize::MAX }, |count, condition| {
        let [min, max] = match condition {
            Condition::Keywords(schema) => {
                keywords.map(|keyword| schema.get(keyword)?.as_u64().and_then(|bound| bound.try_into().ok()))
            }
            Condition::Array(items) => [Some(items.len()); 2],
            Condition::Object(_) | Condition::ScalarIn(_) => [None; 2],
        };
        Count { min: count.min.max(min.unwrap_or(0)), max: count.max.min(max.unwrap_or(usize::MAX)) }
    })
}

/// What one condition asks of the parts of an array or an object.
impl<'a> Condition<'a> {
    fn allows(self, kind: &str) -> bool {
        match self {
            Self::Keywords(schema) => {
                type_names(schema).is_none_or(|mut names| names.any(|name| name == kind))
            }
            Self::ScalarIn(_) => false,
            Self::Array(_) => kind == "array",
            Self::Object(_) => kind == "object",
        }
    }

    /// Older drafts list them in `items`.
    fn listed_items(self) -> &'a [Value] {
        match self {
            Self::Keywords(schema) if schema.contains_key("prefixItems") => list(schema, "prefixItems"),
            Self::Keywords(schema) => list(schema, "items"),
            Self::Array(items) => items,
            _ => &[],
        }
    }

    fn item(self, index: usize) -> Option<Demand<'a>> {
        let listed = self.listed_items().get(index);
        let Self::Keywords(schema) = self else { return listed.map(Demand::Equals) };
        let rest = schema
            .get("items")
            .and_then(|items| if items.is_array() { schema.get("additionalItems") } else { Some(items) });
        listed.or(rest).map(Demand::Matches)
    }

    fn named(self, keyword: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let members = if let Self::Keywords(schema) = self { schema.get(keyword) } else { None };
        members.and_then(Value::as_object).into_iter().flat_map(Object::keys).map(String::as_str)
    }

    fn required(self) -> Vec<&'a str> {
        match self {
            Self::Keywords(schema) => list(schema, "required").iter().filter_map(Value::as_str).collect(),
            Self::Object(members) => members.keys().map(String::as_str).collect(),
            _ => Vec::new(),
        }
    }

    /// Of a member whose name matches these patterns, and has been declared somewhere if it is given.
    fn member(self, name: Option<&str>, patterns: &[&str]) -> Vec<Demand<'a>> {
        match self {
            Self::Keywords(schema) => {
                let declared = name.and_then(|name| schema.get("properties")?.get(name));
                let matched =
                    patterns.iter().filter_map(|pattern| schema.get("patternProperties")?.get(pattern));
                let own = Vec::from_iter(declared.into_iter().chain(matched));
                let otherwise = schema.get("additionalProperties").filter(|_| own.is_empty());
                own.into_iter().chain(otherwise).map(Demand::Matches).collect()
            }
            Self::Object(members) => {
                vec![
                    name.and_then(|name| members.get(name)).map_or(Demand::Matches(&NOTHING), Demand::Equals),
                ]
            }
            _ => Vec::new(),
        }
    }
}
