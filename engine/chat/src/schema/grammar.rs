//! A tool whose one argument is a text that must match a Lark grammar or a regular expression.

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use numaserve_protocol::TextGrammar;

use super::scalar::Scalar;
use super::shape::Shape;
use super::{Compiler, Object, Order, Schema};

/// An estimate of a compiled grammar's memory.
const BYTES_PER_BYTE_OF_GRAMMAR: usize = 256;

impl Compiler {
    /// Every member that `schema` declares is a plain string, and is held to the grammar.
    pub(crate) fn text_arguments(&self, schema: &Object, grammar: &TextGrammar) -> Result<Schema, String> {
        let (definition, grammar) = match grammar {
            TextGrammar::Lark(definition) => (definition, TopLevelGrammar::from_lark(definition.clone())),
            TextGrammar::Regex(definition) => (definition, TopLevelGrammar::from_regex(definition)),
        };
        let matcher = self.compile_grammar(grammar)?.and_then(check);
        let matcher = matcher.map_err(|reason| format!("cannot be enforced ({reason})"))?;
        let mut arguments = self.arguments(schema, true, Order::Any)?;
        let shapes = &arguments.shapes;
        for shape in shapes.of(shapes.root) {
            let Shape::Object(object) = shape else { continue };
            for shape in object.members.values().flat_map(|member| shapes.of(member.value)) {
                let &Shape::Scalar(id) = shape else { continue };
                arguments.scalars[id] = Scalar::Text(matcher.clone());
            }
        }
        arguments.bytes += BYTES_PER_BYTE_OF_GRAMMAR * definition.len();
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
