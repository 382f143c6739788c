//! A tool whose one argument is a text that must match a Lark grammar or a regular expression.

use std::sync::LazyLock;

use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use numaserve_protocol::TextGrammar;

use super::scalar::Scalar;
use super::shape::Shape;
use super::{Compiler, Object, Order, Schema, factory};

/// A few tokens that each double the last can fill any memory, so the steps that build them are limited.
const MOST_LEXER_STEPS: u64 = 200_000;
/// An estimate of memory.
const BYTES_PER_LEXER_STEP: usize = 80;

static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
    let mut factory = factory();
    factory.limits_mut().initial_lexer_fuel = MOST_LEXER_STEPS;
    factory
});

impl Compiler {
    /// Every member that `schema` declares is a plain string, and is held to the grammar.
    pub(crate) fn text_arguments(&self, schema: &Object, grammar: &TextGrammar) -> Result<Schema, String> {
        let grammar = match grammar {
            TextGrammar::Lark(rules) => TopLevelGrammar::from_lark(rules.clone()),
            TextGrammar::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
        };
        let mut steps = 0;
        let matcher = self.matcher(|| {
            let parser = FACTORY.create_parser(grammar);
            Matcher::new(parser.inspect(|parser| steps = parser.parser.grammar().lexer_spec().cost()))
        })?;
        let matcher = matcher.and_then(check).map_err(|reason| format!("cannot be enforced ({reason})"))?;
        let mut arguments = self.arguments(schema, true, Order::Any)?;
        let shapes = &arguments.shapes;
        for shape in shapes.of(shapes.root) {
            let Shape::Object(object) = shape else { continue };
            for shape in object.members.values().flat_map(|member| shapes.of(member.value)) {
                let &Shape::Scalar(id) = shape else { continue };
                arguments.scalars[id] = Scalar::Text(matcher.clone());
            }
        }
        arguments.bytes += BYTES_PER_LEXER_STEP * usize::try_from(steps).expect("they are limited");
        Ok(arguments)
    }
}

/// Our matcher tries a byte and takes it back, which llguidance cannot do in every grammar.
fn check(matcher: Matcher) -> Result<Matcher, String> {
    let mut trial = matcher.deep_clone();
    let first = (0..0xff).find(|&byte| trial.validate_tokens(&[byte]).is_ok_and(|taken| taken == 1));
    let first = first.ok_or("it allows no text")?;
    let undone = trial.consume_token(first).and_then(|()| trial.rollback(1));
    undone.map(|()| matcher).map_err(|_| "a rule has `stop` or `max_tokens`".into())
}
